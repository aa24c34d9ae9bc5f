"""A stack's gradients. One member is traced, and stands for all whose Python state is alike.

Every tensor's and array's first axis is the member.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.support.seeds import Purpose, seed_torch
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.batch import Meeting, joined_gradients
from parallel_trainer.training.gradients.runner import ShardRunner
from parallel_trainer.training.gradients.trace.program import (
    NotTraceable,
    Program,
    View,
    compile_trace,
    run_alone,
    same_bits,
    views_in,
)
from parallel_trainer.training.gradients.trace.python_state import PythonState
from parallel_trainer.training.gradients.trace.shard_trace import (
    Results,
    ShardTrace,
    described,
    roots_of,
    trace_shard,
)
from parallel_trainer.training.gradients.trace.traced import Checks
from parallel_trainer.training.gradients.trace.tracer import memory_of
from parallel_trainer.training.loop.train import Member
from parallel_trainer.training.passes.forward import Given
from parallel_trainer.training.passes.shard import joins_batch_norm
from parallel_trainer.training.stacks.batching import batched, lying_as, parts_of
from parallel_trainer.training.types.exchange import Request, Steps, Turn, result_of
from parallel_trainer.training.types.reduction import Moments, Vectors
from parallel_trainer.training.types.shards import Batch, Clock, Subset

_MOST_BYTES = 2**21  # that a member's shard makes. Past that, arithmetic outweighs dispatch
_CHECK_EVERY = 32  # chunks
_MOST_FAILURES = 8


class Chunk(NamedTuple):
    """The next batches of some members, all of one size."""

    members: list[Member]
    weights: Tensor  # flat, and stepped in place
    batches: int
    cuts: list[int]  # of a batch into shards


@dataclass(slots=True)
class Node:
    """The sum over shards `start` to `stop - 1` of each member's batch."""

    start: int
    stop: int
    gradients: list[Tensor]  # of the parameters in `mask`
    mask: int
    totals: dict[str, tuple[Any, Any]]  # in float64; a weight that all members share is a number
    divisor: str  # the term by whose weight the gradient is divided
    moments: list[Moments]


Leaves = Callable[[int, Iterable[Sequence[Tensor]]], Iterable[Node]]
"""Computes the shards of a chunk's batch of this number, from their rows' tensors."""


class CannotStack(Exception):
    """The members' own engines must compute these batches. With a reason, they must compute all from now on."""


class _Shape:
    """What is known of shards of one number of rows."""

    def __init__(self, recorded: ShardTrace, state: PythonState) -> None:
        self.recorded, self.parts = recorded, parts_of(recorded)
        self.noise, self.constants = compile_trace(self.parts.noise), run_alone(compile_trace(self.parts.constants)())
        self.programs: dict[int, tuple[Program, list[View]]] = {}  # by the number of members, each with its inputs
        places = {memory_of(tensor): at for at, tensor in enumerate(state.tensors)}
        self._places = {block: places.get(memory_of(tensor)) for block, tensor in recorded.trace.outside.items()}

    def spans_of(self, state: PythonState) -> list[Tensor]:
        """Return a member's own buffers and constants."""
        outside = self.recorded.trace.outside
        own = {block: outside[block] if at is None else state.tensors[at] for block, at in self._places.items()}
        return [span.onto(own[span.block]) for span in self.parts.spans]


class StackGradients:
    """Raises `CannotStack`, with the reason."""

    def __init__(self, first: Member) -> None:
        self._shapes: dict[tuple[int, bool], _Shape] = {}  # by the rows, and by whether the batch is cut
        self._checks: dict[tuple[int, ...], Checks] = {}
        self._failures = 0
        self._runner_of = functools.cache(_eager_runner)
        if hasattr(first.state.flat_model.module, "set_epoch"):
            raise CannotStack("it has set_epoch")
        self._states: dict[Member, PythonState] = {}
        self._leader = first
        self._shape(first, 0)
        self._first_values = [tensor.detach().clone() for tensor in self._states[first].tensors]

    def tensors(self, fold: Fold, pair: tuple[Any, Any]) -> list[Tensor]:
        """Return what a leaf needs of `(inputs, target)` for all rows, with the row as the first axis."""
        weights = fold.row_weights(Subset.TRAINING, np.arange(fold.trial.source.description.rows))
        return described(Given(*pair, None if weights is None else torch.tensor(weights, dtype=fold.trial.dtype), 0))[1]

    def fits(self, member: Member) -> bool:
        """Models that lie side by side share their module's variables, which each of them alone would have set."""
        leader = self._states[self._leader]
        try:
            now = PythonState(roots_of(self._leader.fold.trial, self._leader.state.flat_model), leader)
            if now.description != leader.description or not same_bits(now.tensors, self._first_values):
                raise CannotStack("building a model changes a variable that it reads")
            return self._state(member).description == leader.description
        except NotTraceable as refusal:
            raise CannotStack(str(refusal)) from None

    def still_fits(self, member: Member) -> bool:
        _set_up(member)
        return self._states[member].is_unchanged()

    def leaves(self, chunk: Chunk) -> Leaves:
        members, count = chunk.members, len(chunk.members)
        sizes = [(stop - start, len(chunk.cuts) > 2) for start, stop in itertools.pairwise(chunk.cuts)]
        for position, size in enumerate(sizes):
            if size not in self._shapes:
                self._shape(members[0], position)
        shapes, fixed = [self._shapes[size] for size in sizes], {}
        for shape in set(shapes):
            spans = zip(*(shape.spans_of(self._states[member]) for member in members), strict=True)
            fixed[shape] = [*(own.expand(count, *own.shape) for own in shape.constants), *map(torch.stack, spans)]
        addresses = [(m.fold.config.seed, *m.fold.id, m.epochs_run, m.state.progress.batch) for m in members]
        distinct = list(dict.fromkeys(addresses))  # trials that share a seed draw the same numbers
        own_draw = torch.tensor(list(map(distinct.index, addresses)))

        def leaf(batch: int, position: int, tensors: Sequence[Tensor]) -> Steps[Node]:
            shape, draws = shapes[position], []
            for seed, *indices, first in distinct if shape.parts.noise.outputs else ():
                seed_torch(seed, Purpose.TRAINING, *indices, first + batch, position)
                draws.append(run_alone(shape.noise()))
            noise = [torch.stack(own) for own in zip(*draws, strict=True)]
            noise = noise if len(distinct) == count else [own.index_select(0, own_draw) for own in noise]
            try:
                outputs = yield from self._run(shape, chunk.weights, [*tensors, *noise], fixed[shape])
            except (RuntimeError, IndexError, TypeError, ValueError):
                self._failures += 1
                if self._failures > _MOST_FAILURES:
                    raise CannotStack("too many of its shards fail") from None
                raise CannotStack from None
            return _node(position, shape.recorded, shape.recorded.form.with_tensors(outputs))

        exchanges = any(shape.recorded.exchanges for shape in fixed)
        first_batch = _next_batch(members[0]) if exchanges else []

        def leaves(batch: int, tensors: Iterable[Sequence[Tensor]]) -> Iterable[Node]:
            shards = (leaf(batch, position, own) for position, own in enumerate(tensors))
            if not exchanges:
                return (cast(Node, result_of(steps)) for steps in shards)
            return _in_turns(list(shards), Meeting(members[0].fold, members[0].state.flat_model, first_batch))

        return leaves

    def check(self, chunk: Chunk, first_batch: Node) -> None:
        """Now and then, compute a member's batch by its own code. At a chunk's first, its weights are the stack's."""
        checks = self._checks.setdefault((len(chunk.members), *chunk.cuts), Checks(_CHECK_EVERY))
        at = -checks.uses % len(chunk.members) - 1
        if not checks.is_due():
            return
        if not all(np.isfinite(total[at]) for total, _ in first_batch.totals.values()):
            raise CannotStack  # there is nothing to compare; next time it is another member's turn
        member, count = chunk.members[at], len(chunk.members)
        shards = _next_batch(member)
        with closing(self._runner_of(member)) as runner:
            (eager,) = joined_gradients(member.fold, member.state.flat_model, runner.gradients, [shards], [])
        totals = {
            name: (float(total[at]), float(np.broadcast_to(weight, count)[at]))
            for name, (total, weight) in first_batch.totals.items()
        }
        dtype = member.state.flat_model.weights.numpy().dtype
        moments = [
            own._replace(mean_and_variance=np.frombuffer(own[-1], dtype).reshape(2, count, -1)[:, at].tobytes())
            for own in first_batch.moments
        ]
        layout = member.state.flat_model.layout
        expected = [
            vector.views[number] for vector, mask in eager.gradients.values() for number in layout.members(mask)
        ]
        if (totals, moments) == (eager.totals, eager.moments) and same_bits(
            [own[at] for own in first_batch.gradients], expected
        ):
            checks.passed()
        else:
            checks.failed(shards[0])
            raise CannotStack("its stack does not give the eager bits")

    def _run(self, shape: _Shape, weights: Tensor, tensors: list[Tensor], fixed: list[Tensor]) -> Steps[list[Tensor]]:
        count, main = len(weights), shape.parts.main
        if count not in shape.programs:
            views = [replace(own, shape=(count, *own.shape), strides=(own.extent, *own.strides)) for own in main.inputs]
            outside = {} if shape.recorded.weights is None else {shape.recorded.weights: weights}
            record = batched(replace(main, outside=outside), list(map(lying_as, views, [*tensors, *fixed])))
            shape.programs[count] = compile_trace(record), views
        program, views = shape.programs[count]
        fixed[:] = map(lying_as, views[len(tensors) :], fixed)
        return program(*map(lying_as, views, tensors), *fixed)

    def _shape(self, member: Member, position: int) -> None:
        """Trace a shard of the member's next batch."""
        flat_model, shard = member.state.flat_model, _next_batch(member)[position]
        if joins_batch_norm(member.fold, flat_model):
            shard = shard.in_turn(Turn(0, 0, None))
        try:
            state = self._state(member)
            known = len(state.code.entered)
            recorded = trace_shard(member.fold, flat_model, state, shard, self._runner_of(member).given(shard))
            if self._shapes and len(state.code.entered) > known:  # the members were not compared on what that reads
                raise NotTraceable("it runs other code for a shorter shard")
            _check_stackable(recorded, member)
            self._shapes[len(shard.rows), shard.shards_in_batch > 1] = _Shape(recorded, state)
        except NotTraceable as refusal:
            raise CannotStack(str(refusal)) from None

    def _state(self, member: Member) -> PythonState:
        if member not in self._states:
            _set_up(member)
            roots = roots_of(member.fold.trial, member.state.flat_model)
            self._states[member] = PythonState(roots, self._states.get(self._leader))
        return self._states[member]


def _check_stackable(recorded: ShardTrace, member: Member) -> None:
    record, layers = recorded.trace, member.state.flat_model.batch_norms.layers
    if (
        sum(view.extent * view.dtype.itemsize for view in views_in([step.results for step in record.steps]))
        > _MOST_BYTES
    ):
        raise NotTraceable("its shards are too large to gain from it")
    if len(recorded.masks) != 1 or not any(recorded.masks.values()):
        raise NotTraceable("its loss has terms with weights of their own")
    running = [buffer for layer in layers if layer.training for buffer in layer.buffers()]
    for view in (view for step in record.steps for view in step.reads if view.block in record.outside):
        start = view.onto(record.outside[view.block]).data_ptr()
        if any(0 <= start - buffer.data_ptr() < buffer.nbytes for buffer in running):
            raise NotTraceable("it reads BatchNorm's running statistics while they change")


def _node(position: int, recorded: ShardTrace, results: Results) -> Node:
    totals: dict[str, tuple[Any, Any]] = {}
    for name, total, weight, *_ in results.terms:
        sums, own = (
            total.numpy().astype(np.float64),
            weight.numpy().astype(np.float64) if isinstance(weight, Tensor) else float(weight),
        )
        totals[name] = np.where(own > 0, sums, np.nan), own  # the member's own engine knows what a weight of 0 means
    ((group, mask),) = recorded.masks.items()
    moments = [Moments(*call[:3], call.moments.numpy().swapaxes(0, 1).tobytes()) for call in results.norms]
    return Node(position, position + 1, list(results.gradients[group].values()), mask, totals, group[0], moments)


def _in_turns(shards: list[Steps[Node]], meeting: Meeting) -> Iterator[Node]:
    """As `batch_gradients` does, for shards that are all in this process."""
    answers: list[Any] = [None] * len(shards)
    while True:
        requests, nodes = [], []
        for steps, answer in zip(shards, answers, strict=True):
            try:
                request = steps.send(answer and list(map(torch.from_numpy, answer)))
                requests.append(Request(*request[:3], [value.numpy() for value in request.values]))
            except StopIteration as end:
                nodes.append(end.value)
        if not requests:
            nodes[0].moments += meeting.moments
            return iter(nodes)
        if nodes or len({repr(request[:3] if request.kind == "terms" else request[:2]) for request in requests}) > 1:
            raise CannotStack("shards of different sizes call different layers")
        answers = meeting.answers(requests)


def _set_up(member: Member) -> None:
    member.state.flat_model.buffers.reset()
    member.state.flat_model.set_mode(True)


def _eager_runner(member: Member) -> ShardRunner:
    flat_model, fold = member.state.flat_model, replace(member.fold, tracing="never")
    return ShardRunner(fold, flat_model, Vectors(flat_model.layout), lambda shard: None, Clock())


def _next_batch(member: Member) -> Batch:
    """Return a member's next batch or, at the end of an epoch, the first of that epoch."""
    progress, fold = member.state.progress, member.fold
    return next(fold.rounds(progress.epoch + 1, progress.batch % fold.batches_per_epoch, member.epochs_run))[0]

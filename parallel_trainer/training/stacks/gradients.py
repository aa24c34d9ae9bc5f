"""A stack's gradients, from its members' traces. Every tensor's and array's first axis is the member."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.support.environment import return_free_memory
from parallel_trainer.support.errors import Stopped
from parallel_trainer.support.seeds import Purpose, seed_torch
from parallel_trainer.training.gradients.batch import Meeting, joined_gradients
from parallel_trainer.training.gradients.trace.memory import optimised
from parallel_trainer.training.gradients.trace.program import NotTraceable, Program, compile_trace, run_alone, same_bits
from parallel_trainer.training.gradients.trace.shard_trace import Results, ShardTrace
from parallel_trainer.training.gradients.trace.threads import on_threads
from parallel_trainer.training.gradients.trace.traced import Checks
from parallel_trainer.training.loop.train import Member
from parallel_trainer.training.stacks.batching import batched, with_numbers
from parallel_trainer.training.stacks.feed import Feed, ShardInputs
from parallel_trainer.training.stacks.variants import Shape, Variants, next_batch
from parallel_trainer.training.types.exchange import Request, Steps, result_of
from parallel_trainer.training.types.reduction import Moments

_CHECK_EVERY = 32  # chunks
_MOST_FAILURES = 8
_MOST_PROGRAMS = 64
_ERRORS = RuntimeError, IndexError, TypeError, ValueError


class Chunk(NamedTuple):
    """The next batches of some members, all of one size."""

    members: list[Member]
    weights: Tensor  # flat, and stepped in place
    batches: int
    cuts: list[int]  # of a batch into shards
    cores: int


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


Leaves = Callable[[int], Iterable[Node]]
"""Computes the shards of a chunk's batch of this number."""


class CannotStack(Exception):
    """The members' own engines must compute these batches. With a reason, they must compute all from now on."""


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except NotTraceable as refusal:
        raise CannotStack(str(refusal)) from None


class StackGradients:
    """Raises `CannotStack`."""

    def __init__(self, variants: Variants, feed: Feed) -> None:
        self._variants, self._feed = variants, feed
        self._programs: dict[Hashable, Program] = {}
        self._checks: dict[Hashable, Checks] = {}
        self._failures = 0
        self.threads = 1
        """The most that its products have been found to gain from."""

    def leaves(self, chunk: Chunk) -> Leaves:
        members = chunk.members
        with refusing(), self._failing():
            shapes = [self._variants.shapes(members, chunk.cuts, position) for position in range(len(chunk.cuts) - 1)]
            if any(len({shape.form for shape in own}) > 1 for own in shapes):
                raise CannotStack("its folds differ in more than their weights")
            inputs = self._feed.inputs(members, chunk.batches, chunk.cuts, [own[0] for own in shapes])
        shards = [self._leaf(chunk, *each) for each in zip(itertools.count(), shapes, inputs)]
        if not any(own[0].traced.exchanges for own in shapes):
            return lambda batch: (cast(Node, result_of(leaf(batch))) for leaf in shards)
        meeting = functools.partial(Meeting, members[0].fold, members[0].state.flat_model, next_batch(members[0]))
        return lambda batch: _in_turns([leaf(batch) for leaf in shards], meeting())

    def _leaf(
        self, chunk: Chunk, position: int, shapes: list[Shape], inputs: ShardInputs
    ) -> Callable[[int], Steps[Node]]:
        members, traced, states = chunk.members, shapes[0].traced, self._variants.states
        fixed_of = (shape.fixed_inputs(states[member]) for member, shape in zip(members, shapes, strict=True))
        fixed, noise = list(map(torch.stack, zip(*fixed_of, strict=True))), _noise(members, shapes, position)
        key = _program_key(shapes), chunk.cores

        def leaf(batch: int) -> Steps[Node]:
            try:
                tensors = [*inputs(batch), *noise(batch), *fixed]
                outputs = yield from (self._programs.get(key) or self._compile(key, chunk, shapes, tensors))(*tensors)
            except _ERRORS:
                raise self._failure() from None
            return _node(position, traced, traced.form.with_tensors(outputs))

        return leaf

    def _compile(self, key: Hashable, chunk: Chunk, shapes: list[Shape], tensors: list[Tensor]) -> Program:
        main, block = shapes[0].parts.main, shapes[0].traced.weights
        steps = with_numbers(main.steps, [shape.numbers for shape in shapes])
        with refusing():
            trace = replace(main, steps=steps, outside={} if block is None else {block: chunk.weights})
            trace = batched(trace, tensors, len(shapes))
        if len(self._programs) >= _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        trace, threads = on_threads(optimised(trace, self._variants.scratch), chunk.cores)
        self._programs[key], self.threads = compile_trace(trace), max(self.threads, threads)
        return_free_memory()  # the probes have held every step's result at once
        return self._programs[key]

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """The members' own engines give the right error, if it comes again."""
        try:
            yield
        except (CannotStack, Stopped):
            raise
        except Exception:
            raise self._failure() from None

    def _failure(self) -> CannotStack:
        self._failures += 1
        return CannotStack("too many of its shards fail") if self._failures > _MOST_FAILURES else CannotStack()

    def check(self, chunk: Chunk, first_batch: Node) -> None:
        """Now and then, compute a member's batch by its own code. At a chunk's first, its weights are the stack's."""
        key = _program_key(self._variants.shapes(chunk.members, chunk.cuts, 0)), chunk.cores, *chunk.cuts
        checks = self._checks.setdefault(key, Checks(_CHECK_EVERY))
        at = -checks.uses % len(chunk.members) - 1
        if not checks.is_due():
            return
        if not all(np.isfinite(total[at]) for total, _ in first_batch.totals.values()):
            raise CannotStack  # there is nothing to compare; next time it is another member's turn
        member, count = chunk.members[at], len(chunk.members)
        shards = next_batch(member)
        with closing(self._variants.runner_of(member)) as runner:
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


def _program_key(shapes: Sequence[Shape]) -> Hashable:
    numbers = tuple(shape.numbers for shape in shapes)
    return shapes[0].form, numbers


def _noise(members: Sequence[Member], shapes: Sequence[Shape], position: int) -> ShardInputs:
    """Trials that share a seed and a variant draw the same numbers, and do so once."""
    if not shapes[0].parts.noise.outputs:
        return lambda batch: []
    own = [
        (shape, member.fold.address(Purpose.PASS, member.epochs_run), member.state.progress.batch)
        for member, shape in zip(members, shapes, strict=True)
    ]
    distinct = list(dict.fromkeys(own))
    places = list(map(distinct.index, own))

    def draw(batch: int) -> list[Tensor]:
        draws = []
        for shape, address, first in distinct:
            seed_torch(*address, first + batch, position, 0)
            draws.append(run_alone(shape.noise()))
        if len(places) == 1:
            return draws[0]
        return [torch.cat([each[at] for at in places]) for each in zip(*draws, strict=True)]

    return draw


def _node(position: int, traced: ShardTrace, results: Results) -> Node:
    totals: dict[str, tuple[Any, Any]] = {}
    for name, total, weight, *_ in results.terms:
        sums = total.numpy().astype(np.float64)
        own = weight.numpy().astype(np.float64) if isinstance(weight, Tensor) else float(weight)
        # The member's own engine knows what a weight of 0 means.
        totals[name] = sums if isinstance(own, float) and own > 0 else np.where(own > 0, sums, np.nan), own
    ((group, mask),) = traced.masks.items()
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

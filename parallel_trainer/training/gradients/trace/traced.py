"""The traced way to a gradient: computes training shards from traces where it can, and holds those to the eager bits.

Timing decides only when a shape is traced. That changes no result.
"""

import functools
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from parallel_trainer.support import private_api
from parallel_trainer.support.environment import EAGER
from parallel_trainer.support.errors import TrainingError
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.eager import Eager, Nodes
from parallel_trainer.training.gradients.trace.memory import new_scratch, optimised, writing_to
from parallel_trainer.training.gradients.trace.program import (
    NotTraceable,
    Program,
    Trace,
    compile_trace,
    same_bits,
    with_exact_steps,
)
from parallel_trainer.training.gradients.trace.python_state import PythonState
from parallel_trainer.training.gradients.trace.shard_trace import ShardTrace, described, roots_of, trace_shard
from parallel_trainer.training.model.batch_norm import captured
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.lightning_trainer import uses_batch_index
from parallel_trainer.training.passes.forward import Given, Pass
from parallel_trainer.training.passes.results import Captured
from parallel_trainer.training.types import hooks
from parallel_trainer.training.types.exchange import Answer, Request, Steps, answered, result_of
from parallel_trainer.training.types.reduction import Gradient, GradientSum
from parallel_trainer.training.types.shards import Shard

_MOST_WEIGHTS = 2**22  # past that, arithmetic outweighs Python
_CHECK_EVERY = 1024  # shards
_MOST_TRACES = 32
_MOST_SHAPES = 4096

# A shape is traced if, used as often as so far, that will save what a trace and its first checks cost.
_SAVED_SECONDS, _SAVED_SHARE, _SAVED_IF_PORTABLE = 0.00025, 0.05, 0.25
_TRACE_SECONDS, _TRACE_PASSES = 0.01, 7
_FEWEST_USES = 4  # which are enough for a shard that exchanges, since eager code is slow to stop and go on


def why_not_traced(fold: Fold, flat_model: FlatModel) -> str | None:
    if fold.tracing == "never" or hooks.active is not None:
        return "eager code was asked for"
    if not flat_model.weights.is_cpu:
        return "traces are for CPUs"
    if fold.config.sequences:
        return "sequences is set"
    if fold.config.model.lightning and uses_batch_index(flat_model.module):
        return "its step uses the batch's index"
    return f"it has more than {_MOST_WEIGHTS:,} weights" if len(flat_model.all_weights) > _MOST_WEIGHTS else None


class Checks:
    """When a trace's use is compared with an eager pass: the first, then ever more rarely."""

    def __init__(self, every: int) -> None:
        self.uses, self._every = 0, every
        self._next = 1

    def is_due(self) -> bool:
        """Count a use."""
        self.uses += 1
        return self.uses >= self._next

    def passed(self) -> None:
        self._next = self.uses + min(3 * self.uses, self._every)

    def failed(self, where: object) -> None:
        """Raise if uses have gone unchecked, since their bits may be wrong too."""
        if self._next > 1:
            raise TrainingError(
                f"A trace of the model and the loss gave other bits than their own code in {where}, though earlier "
                f"ones agreed. Run `verify` to see whether the code repeats its own bits. To train without traces, "
                f"set {EAGER}=1 and add --fresh."
            )


@dataclass
class _Compiled:
    traced: ShardTrace
    program: Program
    direct: list[int]  # the parameters whose gradient is computed straight into the vector
    checks: Checks
    failures: int = 0


class Traced:
    def __init__(self, eager: Eager) -> None:
        self._eager, self._passes, self._vectors = eager, eager.passes, eager.vectors
        self._fold, self._flat_model = eager.passes.fold, eager.passes.flat_model
        data, train = self._fold.config.data, self._fold.config.train
        self._runs_only_the_model = not (data.dataset or data.collate or data.transform or train.metrics)
        self._is_untouched = False  # no code of the user's has run since a trace, so nothing needs a reset or a look
        self._scratch = functools.cache(new_scratch)  # the members of a stack never need their own
        self._start_over()

    def _start_over(self) -> None:
        self.refusal: str | None = None
        """Why shards are computed eagerly from now on."""
        self._trainable = self._passes.trainable
        self._state: PythonState | None = None
        self._compiled: dict[Hashable, _Compiled] = {}
        self._uses: Counter[Hashable] = Counter()
        self._due: set[Hashable] = set()

    def sums(self, shards: Sequence[Shard]) -> Nodes:
        self._is_untouched = False
        nodes = self._eager.add_leaves(shards, lambda shard: cast(GradientSum, result_of(self.steps(shard))))
        self._is_untouched = False
        return nodes

    def steps(self, shard: Shard) -> Steps[GradientSum]:
        was_untouched, self._is_untouched = self._is_untouched and shard.epoch == self._passes.epoch, False
        if was_untouched:
            given = self._passes.given_after_trace(shard)
            eagerly = functools.partial(self._eager.steps, shard)  # which begins the shard properly
        else:
            given = self._passes.given(shard)
            eagerly = functools.partial(self._eager.steps, shard, given)
            if self._trainable != self._passes.trainable:
                self._start_over()
            if self.refusal:
                return (yield from eagerly())
        try:
            form, tensors = described(given)
            signature = form, shard.phase, shard.exchanges
            if self._state is not None and not was_untouched and not self._state.is_unchanged():
                raise NotTraceable("its attributes or variables change between shards")
            compiled = self._compiled.get(signature) or self._trace_if_due(signature, shard, given)
        except NotTraceable as refusal:
            self._give_up(str(refusal))
            return (yield from eagerly())
        if compiled is None:
            return (yield from self._timed(signature, shard, eagerly()))
        traced = self._run(compiled, shard, given, tensors)
        if compiled.checks.is_due():
            return (yield from self._checked(compiled, shard, traced, eagerly()))
        drawn, answers = torch.get_rng_state() if compiled.traced.draws else None, list[Answer]()
        node = yield from answered(traced, answers, []) if shard.exchanges else traced
        if node is not None:
            self._is_untouched = self._runs_only_the_model and shard.turn is None
            return node
        self._count_failure(compiled)
        if drawn is not None:
            torch.set_rng_state(drawn)
        return (yield from answered(eagerly(), answers, []))

    def _checked(
        self, compiled: _Compiled, shard: Shard, traced: Steps[GradientSum | None], eagerly: Steps[GradientSum]
    ) -> Steps[GradientSum]:
        """Eager code goes first, so that the other shards get nothing from a trace that proves wrong."""
        drawn, answers, ours, theirs = torch.get_rng_state(), list[Answer](), list[Request](), list[Request]()
        eager = yield from answered(eagerly, answers, theirs)
        left = torch.get_rng_state()
        torch.set_rng_state(drawn)
        node = result_of(answered(traced, answers, ours))
        if node is None:
            self._count_failure(compiled)
            return eager
        if self._agree(node, eager) and _are_equal(ours, theirs) and left.equal(torch.get_rng_state()):
            compiled.checks.passed()
        else:
            compiled.checks.failed(shard)
            self._give_up("its trace does not give the eager bits")
        self._vectors.release_gradients(node.gradients)
        return eager

    def _give_up(self, reason: str) -> None:
        self.refusal, self._compiled, self._state = reason, {}, None

    def _count_failure(self, compiled: _Compiled) -> None:
        compiled.failures += 1
        if compiled.failures >= 8 + compiled.checks.uses // 8:
            self._give_up("too many of its shards have no valid target, or an output that the loss does not use")

    def _timed(self, signature: Hashable, shard: Shard, eagerly: Steps[GradientSum]) -> Steps[GradientSum]:
        started, requests = time.perf_counter(), list[Request]()
        node = yield from answered(eagerly, [], requests)
        seconds, fold = time.perf_counter() - started, self._fold
        if signature in self._uses or len(self._uses) < _MOST_SHAPES:
            self._uses[signature] += 1
        done = (shard.epoch - 1 + (shard.batch + 1) / fold.batches_per_epoch) / fold.config.train.epochs
        share = _SAVED_IF_PORTABLE if fold.config.train.portable else _SAVED_SHARE
        saved = self._uses[signature] * (1 / done - 1) * (_SAVED_SECONDS + share * seconds)
        pays = bool(requests) or saved > _TRACE_SECONDS + _TRACE_PASSES * seconds
        is_wanted = (pays and self._uses[signature] >= _FEWEST_USES) or fold.tracing == "at once"
        if is_wanted and signature not in self._compiled and len(self._compiled) + len(self._due) < _MOST_TRACES:
            self._due.add(signature)
        return node

    def _trace_if_due(self, signature: Hashable, shard: Shard, given: Given) -> _Compiled | None:
        if signature not in self._due:
            return None
        self._due.remove(signature)
        self._state = self._state or PythonState(roots_of(self._fold.trial, self._flat_model))
        traced = trace_shard(self._fold, self._flat_model, self._state, shard, given)
        trace, direct = _writing_into_vector(traced, self._flat_model.parameters)
        self._compiled[signature] = _Compiled(
            traced, compile_trace(optimised(trace, self._scratch())), direct, Checks(_CHECK_EVERY)
        )
        return self._compiled[signature]

    def _run(self, compiled: _Compiled, shard: Shard, given: Given, tensors: list[Tensor]) -> Steps[GradientSum | None]:
        """Return None for a shard that only its own code can compute, or can give the right error for."""
        masks, direct = compiled.traced.masks, compiled.direct
        gradients = {group: Gradient(self._vectors.take(), mask) for group, mask in masks.items()} if direct else {}
        program = compiled.program(*tensors, *(one.views[at] for one, _ in gradients.values() for at in direct))
        try:
            outputs = yield from _keeping_generator(program) if compiled.traced.draws and shard.exchanges else program
        except (RuntimeError, IndexError, TypeError, ValueError):
            self._vectors.release_gradients(gradients)
            return None
        results = compiled.traced.form.with_tensors(outputs)
        gradients = gradients or {group: Gradient(self._vectors.take(), mask) for group, mask in masks.items()}
        for (vector, _), own in zip(gradients.values(), results.gradients.values(), strict=True):
            numbers = [number for number in own if number not in direct]
            if numbers:
                private_api.foreach_copy([vector.views[n] for n in numbers], [own[n] for n in numbers])
        passes = [Pass(results.output, given.target, results.terms)]
        node = self._eager.results.read(Captured(shard, passes, captured(results.norms), dict))
        if not all(weight for _, weight in node.totals.values()):
            self._vectors.release_gradients(gradients)
            return None
        node.gradients = gradients
        return node

    def _agree(self, ours: GradientSum, theirs: GradientSum) -> bool:
        def rest(node: GradientSum) -> str:
            masks = {group: mask for group, (_, mask) in node.gradients.items()}
            return repr((node.totals, masks, node.moments, node.buffers))

        def parts(node: GradientSum) -> list[Tensor]:
            layout = self._flat_model.layout
            return [vector.views[at] for vector, mask in node.gradients.values() for at in layout.members(mask)]

        return rest(ours) == rest(theirs) and same_bits(parts(ours), parts(theirs))


def _are_equal(ours: list[Request], theirs: list[Request]) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return len(ours) == len(theirs) and all(a[:3] == b[:3] and same_bits(a.values, b.values) for a, b in pairs)


def _keeping_generator(program: Steps[list[Tensor]]) -> Steps[list[Tensor]]:
    """Other shards draw while this one waits."""
    try:
        request = next(program)
        while True:
            state = torch.get_rng_state()
            answer = yield request
            torch.set_rng_state(state)
            request = program.send(answer)
    except StopIteration as end:
        outputs: list[Tensor] = end.value
        return outputs


def _writing_into_vector(traced: ShardTrace, parameters: Sequence[Tensor]) -> tuple[Trace, list[int]]:
    """Have each result that is just a gradient written to its place, which becomes an input."""
    trace = with_exact_steps(traced.trace)
    direct: list[int] = []
    if len(traced.masks) != 1 or traced.exchanges:  # each waiting shard would hold a vector
        return trace, direct
    steps, inputs = [[step] for step in trace.steps], list(trace.inputs)
    makers = {step.results: at for at, step in enumerate(trace.steps)}
    uses = Counter(view.block for view in [*trace.outputs, *(view for step in trace.steps for view in step.reads)])
    for number, view in traced.gradient_views.items():
        is_alone = view in makers and uses[view.block] == 1 and view.strides == parameters[number].stride()
        if is_alone and (writing := writing_to(trace.steps[makers[view]], view)):
            steps[makers[view]] = writing
            inputs.append(view)
            direct.append(number)
    return replace(trace, inputs=inputs, steps=[step for own in steps for step in own]), direct

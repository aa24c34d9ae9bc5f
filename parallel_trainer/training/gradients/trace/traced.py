"""The traced way to a gradient: computes training shards from traces where it can, and holds those to the eager bits.

Timing decides only when a shape is traced. That changes no result.
"""

import functools
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from parallel_trainer.support import private_api
from parallel_trainer.support.environment import EAGER
from parallel_trainer.support.errors import TrainingError
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.eager import Eager, Nodes
from parallel_trainer.training.gradients.trace.program import (
    NotTraceable,
    Program,
    Trace,
    compile_trace,
    name_of,
    same_bits,
)
from parallel_trainer.training.gradients.trace.python_state import PythonState
from parallel_trainer.training.gradients.trace.shard_trace import ShardTrace, described, roots_of, trace_shard
from parallel_trainer.training.model.batch_norm import captured
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.passes.forward import Given, Pass
from parallel_trainer.training.passes.results import Captured
from parallel_trainer.training.types import hooks
from parallel_trainer.training.types.reduction import Gradient, GradientSum
from parallel_trainer.training.types.shards import Shard

_MOST_WEIGHTS = 2**22  # past that, arithmetic outweighs Python
_CHECK_EVERY = 1024  # shards
_MOST_TRACES = 32
_MOST_SHAPES = 4096

# A shape is traced once that would have saved what a trace and its first checks cost.
_SAVED_SECONDS = 0.00025
_TRACE_SECONDS, _TRACE_PASSES = 0.01, 7


def why_not_traced(fold: Fold, flat_model: FlatModel) -> str | None:
    if fold.tracing == "never" or hooks.active is not None:
        return "eager code was asked for"
    if not flat_model.weights.is_cpu:
        return "traces are for CPUs"
    if fold.config.sequences:
        return "sequences is set"
    if fold.config.joins_shards or fold.config.has_own_steps:
        return "its loss is of the whole batch" if fold.config.joins_shards else "its loss calls the model itself"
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
        return self._eager.add_leaves(shards, self._leaf)

    def _leaf(self, shard: Shard) -> GradientSum:
        was_untouched, self._is_untouched = self._is_untouched and shard.epoch == self._passes.epoch, False
        if was_untouched:
            given = self._passes.given_after_trace(shard)
            eagerly = functools.partial(self._eager.leaf, shard)  # which begins the shard properly
        else:
            given = self._passes.given(shard)
            eagerly = functools.partial(self._eager.leaf, shard, given)
            if self._trainable != self._passes.trainable:
                self._start_over()
            if self.refusal:
                return eagerly()
        try:
            signature, tensors = described(given)
            if self._state is not None and not was_untouched and not self._state.is_unchanged():
                raise NotTraceable("its attributes or variables change between shards")
            compiled = self._compiled.get(signature) or self._trace_if_due(signature, given)
        except NotTraceable as refusal:
            self._give_up(str(refusal))
            return eagerly()
        if compiled is None:
            return self._timed(signature, eagerly)
        drawn = torch.get_rng_state() if compiled.traced.draws else None
        node = self._run(compiled, shard, given, tensors)
        if node is not None and not compiled.checks.is_due():
            self._is_untouched = self._runs_only_the_model
            return node
        left = torch.get_rng_state()
        if drawn is not None:
            torch.set_rng_state(drawn)
        eager = eagerly()
        if node is None:
            self._count_failure(compiled)
            return eager
        if self._agree(node, eager) and left.equal(torch.get_rng_state()):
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
            self._give_up("too many of its shards have no valid target")

    def _timed(self, signature: Hashable, eagerly: Callable[[], GradientSum]) -> GradientSum:
        started = time.perf_counter()
        node = eagerly()
        cost_seconds = _TRACE_SECONDS + _TRACE_PASSES * (time.perf_counter() - started)
        if signature in self._uses or len(self._uses) < _MOST_SHAPES:
            self._uses[signature] += 1
        is_wanted = self._uses[signature] * _SAVED_SECONDS > cost_seconds or self._fold.tracing == "at once"
        if is_wanted and len(self._compiled) + len(self._due) < _MOST_TRACES:
            self._due.add(signature)
        return node

    def _trace_if_due(self, signature: Hashable, given: Given) -> _Compiled | None:
        if signature not in self._due:
            return None
        self._due.remove(signature)
        self._state = self._state or PythonState(roots_of(self._fold.trial, self._flat_model))
        traced = trace_shard(self._fold.trial, self._flat_model, self._state, given)
        trace, direct = _writing_into_vector(traced, self._flat_model.parameters)
        self._compiled[signature] = _Compiled(traced, compile_trace(trace), direct, Checks(_CHECK_EVERY))
        return self._compiled[signature]

    def _run(self, compiled: _Compiled, shard: Shard, given: Given, tensors: list[Tensor]) -> GradientSum | None:
        """Return None for a shard that only its own code can compute, or can give the right error for."""
        gradients = {group: Gradient(self._vectors.take(), mask) for group, mask in compiled.traced.masks.items()}
        into = [vector.views[number] for vector, _ in gradients.values() for number in compiled.direct]
        try:
            results = compiled.traced.form.with_tensors(compiled.program(*tensors, *into))
        except (RuntimeError, IndexError, ValueError):
            self._vectors.release_gradients(gradients)
            return None
        for (vector, _), own in zip(gradients.values(), results.gradients.values(), strict=True):
            numbers = [number for number in own if number not in compiled.direct]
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


def _writing_into_vector(traced: ShardTrace, parameters: Sequence[Tensor]) -> tuple[Trace, list[int]]:
    """Have each matrix product that is just a gradient written to its place, which becomes an input."""
    trace = traced.trace
    direct: list[int] = []
    if len(traced.masks) != 1:
        return trace, direct
    steps, inputs = list(trace.steps), list(trace.inputs)
    products = {step.results: at for at, step in enumerate(steps) if name_of(step.function) == "mm"}
    uses = Counter(view.block for view in [*trace.outputs, *(view for step in steps for view in step.reads)])
    for number, view in traced.gradient_views.items():
        if view in products and uses[view.block] == 1 and view.strides == parameters[number].stride():
            steps[products[view]] = replace(steps[products[view]], kwargs={"out": view}, results=None)
            inputs.append(view)
            direct.append(number)
    return replace(trace, inputs=inputs, steps=steps), direct

"""Computes a fold's training shards from records where it can, and holds those to the eager bits."""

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
from parallel_trainer.training.gradients.trace.program import NotTraceable, Trace, compile_trace, name_of, same_bits
from parallel_trainer.training.gradients.trace.python_state import PythonState
from parallel_trainer.training.gradients.trace.shard_trace import ShardTrace, described, roots_of, trace_shard
from parallel_trainer.training.model.batch_norm import captured
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.passes.forward import Given, Pass
from parallel_trainer.training.passes.results import Captured, Figures
from parallel_trainer.training.types import hooks
from parallel_trainer.training.types.reduction import Gradient, GradientSum, Vectors
from parallel_trainer.training.types.shards import Shard

_MOST_WEIGHTS = 2**22  # past that, arithmetic outweighs Python
_CHECK_EVERY = 1024  # shards
_MOST_RECORDS = 32
_MOST_SHAPES = 4096

# A shape is recorded once replays would have saved what a record and its first checks cost.
_SAVED_SECONDS = 0.00025
_RECORD_SECONDS, _RECORD_PASSES = 0.01, 7


def why_not_traced(fold: Fold, flat_model: FlatModel) -> str | None:
    if fold.tracing == "never" or hooks.active is not None:
        return "eager code was asked for"
    if not flat_model.weights.is_cpu:
        return "records are for CPUs"
    if fold.config.sequences:
        return "sequences is set"
    if fold.config.joins_shards or fold.config.has_own_steps:
        return "its loss is of the whole batch" if fold.config.joins_shards else "its loss calls the model itself"
    return f"it has more than {_MOST_WEIGHTS:,} weights" if len(flat_model.all_weights) > _MOST_WEIGHTS else None


class Checks:
    """When a record's use is compared with an eager pass: the first, then ever more rarely."""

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
                f"A replay of the model and the loss gave other bits than their own code in {where}, though earlier "
                f"ones agreed. Run `verify` to see whether the code repeats its own bits. To train without replays, "
                f"set {EAGER}=1 and add --fresh."
            )


@dataclass
class _Replay:
    recorded: ShardTrace
    program: Callable[..., list[Tensor]]
    direct: list[int]  # the parameters whose gradient is computed straight into the vector
    checks: Checks
    failures: int = 0


class Replayer:
    def __init__(self, fold: Fold, flat_model: FlatModel, vectors: Vectors, figures: Figures) -> None:
        self.refusal: str | None = None
        """Why shards are computed eagerly from now on."""
        self.is_sure = False
        """Whether the last shard was replayed. Whoever lets the user's code run after that must reset it."""
        self._fold, self._flat_model, self._vectors, self._figures = fold, flat_model, vectors, figures
        self._state: PythonState | None = None
        self._replays: dict[Hashable, _Replay] = {}
        self._uses: Counter[Hashable] = Counter()
        self._due: set[Hashable] = set()

    def leaf(self, shard: Shard, given: Given, eagerly: Callable[[], GradientSum]) -> GradientSum:
        was_sure, self.is_sure = self.is_sure, False
        try:
            signature, tensors = described(given)
            if self._state is not None and not was_sure and not self._state.is_unchanged():
                raise NotTraceable("its attributes or variables change between shards")
            replay = self._replays.get(signature) or self._record(signature, given)
        except NotTraceable as refusal:
            return self._give_up(str(refusal), eagerly)
        if replay is None:
            return self._timed(signature, eagerly)
        drawn = torch.get_rng_state() if replay.recorded.draws else None
        node = self._replayed(replay, shard, given, tensors)
        if node is not None and not replay.checks.is_due():
            self.is_sure = True
            return node
        left = torch.get_rng_state()
        if drawn is not None:
            torch.set_rng_state(drawn)
        if node is None:
            replay.failures += 1
            is_rare = replay.failures < 8 + replay.checks.uses // 8
            return eagerly() if is_rare else self._give_up("too many of its shards have no valid target", eagerly)
        eager = eagerly()
        if self._agree(node, eager) and left.equal(torch.get_rng_state()):
            replay.checks.passed()
        else:
            replay.checks.failed(shard)
            self.refusal = "its record does not give the eager bits"
        self._release(node.gradients)
        return eager

    def _give_up(self, reason: str, eagerly: Callable[[], GradientSum]) -> GradientSum:
        self.refusal, self._replays, self._state = reason, {}, None
        return eagerly()

    def _timed(self, signature: Hashable, eagerly: Callable[[], GradientSum]) -> GradientSum:
        started, node = time.perf_counter(), eagerly()
        if signature in self._uses or len(self._uses) < _MOST_SHAPES:
            self._uses[signature] += 1
        pays = self._uses[signature] * _SAVED_SECONDS > _RECORD_SECONDS + _RECORD_PASSES * (
            time.perf_counter() - started
        )
        if (pays or self._fold.tracing == "at once") and len(self._replays) + len(self._due) < _MOST_RECORDS:
            self._due.add(signature)
        return node

    def _record(self, signature: Hashable, given: Given) -> _Replay | None:
        if signature not in self._due:
            return None
        self._due.remove(signature)
        self._state = self._state or PythonState(roots_of(self._fold.trial, self._flat_model))
        recorded = trace_shard(self._fold.trial, self._flat_model, self._state, given)
        record, direct = _writing_into_vector(recorded, self._flat_model.parameters)
        self._replays[signature] = _Replay(recorded, compile_trace(record), direct, Checks(_CHECK_EVERY))
        return self._replays[signature]

    def _replayed(self, replay: _Replay, shard: Shard, given: Given, tensors: list[Tensor]) -> GradientSum | None:
        """Return None for a shard that only its own code can compute, or can give the right error for."""
        form = replay.recorded.form
        gradients = {group: Gradient(self._vectors.take(), mask) for group, mask in replay.recorded.masks.items()}
        into = [vector.views[number] for vector, _ in gradients.values() for number in replay.direct]
        try:
            results = form.with_tensors(replay.program(*tensors, *into))
        except (RuntimeError, IndexError, ValueError):
            self._release(gradients)
            return None
        for (vector, _), own in zip(gradients.values(), results.gradients.values(), strict=True):
            if numbers := [number for number in own if number not in replay.direct]:
                private_api.foreach_copy([vector.views[n] for n in numbers], [own[n] for n in numbers])
        passes = [Pass(results.output, given.target, results.terms)]
        node = self._figures.read(Captured(shard, passes, captured(results.norms), dict))
        if not all(weight for _, weight in node.totals.values()):
            self._release(gradients)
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

    def _release(self, gradients: dict[tuple[str, ...], Gradient]) -> None:
        for vector, _ in gradients.values():
            self._vectors.release(vector)


def _writing_into_vector(recorded: ShardTrace, parameters: Sequence[Tensor]) -> tuple[Trace, list[int]]:
    """Have each matrix product that is just a gradient written to its place, which becomes an input."""
    record, direct = recorded.record, []
    steps, inputs = list(record.steps), list(record.inputs)
    products = {step.results: at for at, step in enumerate(steps) if name_of(step.function) == "mm"}
    uses = Counter(view.block for view in [*record.outputs, *(view for step in steps for view in step.reads)])
    for number, view in recorded.gradient_views.items() if len(recorded.masks) == 1 else ():
        if view in products and uses[view.block] == 1 and view.strides == parameters[number].stride():
            steps[products[view]] = replace(steps[products[view]], kwargs={"out": view}, results=None)
            inputs.append(view)
            direct.append(number)
    return replace(record, inputs=inputs, steps=steps), direct

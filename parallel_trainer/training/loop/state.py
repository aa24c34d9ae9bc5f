"""All that a fold needs to go on from a round's boundary, and the step that changes it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from parallel_trainer.interface.results import HistoryLine, MetricValues
from parallel_trainer.objectives.terms import Totals, add_totals
from parallel_trainer.optim.average import Average
from parallel_trainer.optim.method import Closure, LossAndGradient, Rates
from parallel_trainer.optim.optimizer import Optimizer
from parallel_trainer.support.nested import group_of, prefixed
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.loop.phases import Phase, phases_of
from parallel_trainer.training.model.batch_norm import normed_biases
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.passes.bptt import RecurrentState

Tensors = dict[str, Tensor]


@dataclass
class Progress:
    """The part of the state that is not tensors. It is stored as JSON, which keeps floats exactly."""

    initial_fingerprint: str = ""
    frozen_digest: str = ""  # of the weights that checkpoints leave out
    epoch: int = 0  # epochs finished
    batch: int = 0  # batches finished in the epoch after that
    phase: int = 0  # phases that lie behind the batch after that
    batch_values: MetricValues = field(default_factory=dict)  # and their values, if that batch is to be logged
    steps: int = 0  # as the optimizer and the schedule count them
    announced_epoch: int = 0  # the last epoch whose `set_epoch` has had its effect on the buffers
    lr: float = 0.0  # of the last step
    totals: Totals = field(default_factory=dict)  # this epoch's training loss so far
    scores: Totals = field(default_factory=dict)  # its training-pass metrics
    seconds: dict[str, float] = field(default_factory=dict)  # and its time
    best_epoch: int | None = None
    best_value: float | None = None
    best_steps: int = 0
    regime: int = 0  # later regimes taken
    backing_off: bool = False  # the next epoch begins with the next regime
    rejected_epochs: int = 0  # that regimes have rolled back
    stopped_early: bool = False
    history: list[HistoryLine] = field(default_factory=list)

    def count_batch(self, totals: Totals) -> None:
        add_totals(self.totals, totals)
        self.steps += 1
        self.batch += 1
        self.phase = 0

    def count_batches(self, terms: Mapping[str, np.ndarray]) -> None:
        """As `count_batch` for each of several. A term has a row for each, with its sum and its weight."""
        for name, rows in terms.items():
            total, weight = np.vstack([self.totals.get(name, (0.0, 0.0)), rows]).cumsum(axis=0)[-1].tolist()
            self.totals[name] = total, weight
        self.steps += len(rows)
        self.batch += len(rows)

    def batches_run(self, per_epoch: int) -> int:
        """Count those of epochs that were rolled back too."""
        return (self.epoch + self.rejected_epochs) * per_epoch + self.batch

    def is_trained(self, epochs: int) -> bool:
        return not self.backing_off and (self.epoch >= epochs or self.stopped_early)


class Stepper:
    """Steps flat weights: one fold's or, in a stack, those of several folds that step alike, side by side."""

    def __init__(self, phases: list[Phase], average: Average, progress: Progress) -> None:
        self.phases = phases
        self.average = average
        self.progress = progress

    def rates(self, phase: Phase) -> Rates:
        """Return the rates of the next step."""
        progress = self.progress
        return phase.schedule.rates(progress.steps, progress.epoch + 1, progress.regime)

    def step(self, phase: Phase, gradient: LossAndGradient, again: Closure) -> None:
        """`again` computes the batch once more, for an optimizer that asks."""
        rates = self.rates(phase)
        self.average.before_step()
        if gradient.mask:
            phase.optimizer.step(gradient, rates, again)
        if not phase.number:
            self.progress.lr = rates.lr

    def end_batch(self, totals: Totals) -> None:
        self.average.after_step(self.progress.epoch + 1, self.progress.batch)
        for phase in self.phases:
            phase.schedule.after("step")
        self.progress.count_batch(totals)


class FoldState(Stepper):
    def __init__(self, fold: Fold, flat_model: FlatModel) -> None:
        config = fold.config
        average = Average(config, flat_model.layout, flat_model.weights)
        super().__init__(phases_of(fold, flat_model), average, Progress())
        for phase in self.phases:
            phase.optimizer.normed_biases = normed_biases(flat_model.module, flat_model.parameters)
        self.flat_model = flat_model
        self.carried = RecurrentState()
        self.best: Tensors = {}  # the best epoch's weights and buffers, as they were evaluated
        self._rollback: Tensors = {}  # and all that training needs to go on from there
        self._stopping = config.early_stopping

    @property
    def optimizer(self) -> Optimizer:
        """Of a fold without phases."""
        (phase,) = self.phases
        return phase.optimizer

    def load_optimizers(self, tensors: Mapping[str, Tensor]) -> None:
        for phase in self.phases:
            phase.optimizer.load_state_dict(group_of(tensors, phase.titled("optimizer")))

    @contextmanager
    def reported_weights(self) -> Iterator[None]:
        """Within it, the model has the weights that are evaluated and saved: an average, if there is one."""
        with ExitStack() as stack:
            for phase in self.phases:
                stack.enter_context(phase.optimizer.evaluating())
            stack.enter_context(self.average.swapped_in())
            yield

    def remember_best(self, epoch: int, value: float) -> None:
        progress = self.progress
        progress.best_epoch, progress.best_value, progress.best_steps = epoch, value, progress.steps
        self.best = {}  # first, or a large model would be held three times
        with self.reported_weights():
            self.best = _copied(self.flat_model.tensors())
        if self.has_regime_left:
            self._rollback = {}
            self._rollback = _copied(self._tensors())

    @property
    def has_regime_left(self) -> bool:
        return self._stopping is not None and self.progress.regime < len(self._stopping.regimes)

    def take_next_regime(self) -> None:
        """Go back to the end of the best epoch."""
        progress = self.progress
        assert progress.best_epoch is not None and self._stopping is not None
        keeps_optimizer = self._stopping.optimizer == "kept"
        self._load(self._rollback, optimizer=not keeps_optimizer)
        progress.steps = progress.steps if keeps_optimizer else progress.best_steps
        progress.rejected_epochs += progress.epoch - progress.best_epoch
        progress.epoch = progress.announced_epoch = progress.best_epoch
        progress.regime, progress.backing_off = progress.regime + 1, False

    def export(self) -> tuple[Tensors, dict[str, Any]]:
        """Return views of the tensors, and of the rest as plain data."""
        rest = prefixed(best=self.best, rollback=self._rollback, carried=self.carried.state_dict())
        return self._tensors() | rest, vars(self.progress)

    def restore(self, tensors: Mapping[str, Tensor], progress: Mapping[str, Any]) -> None:
        self._load(tensors, optimizer=True)
        self.best, self._rollback = _copied(group_of(tensors, "best")), _copied(group_of(tensors, "rollback"))
        self.carried.load_state_dict(_copied(group_of(tensors, "carried")))
        self.progress = Progress(**progress)

    def _tensors(self) -> Tensors:
        return prefixed(
            model=self.flat_model.tensors(),
            **{phase.titled("optimizer"): phase.optimizer.state_dict() for phase in self.phases},
            **{phase.titled("schedule"): phase.schedule.state_dict() for phase in self.phases},
            average=self.average.state_dict(),
        )

    def _load(self, tensors: Mapping[str, Tensor], *, optimizer: bool) -> None:
        self.flat_model.load(group_of(tensors, "model"))
        self.average.load_state_dict(group_of(tensors, "average"))
        if optimizer:
            self.load_optimizers(tensors)
            for phase in self.phases:
                phase.schedule.load_state_dict(group_of(tensors, phase.titled("schedule")))


def _copied(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}

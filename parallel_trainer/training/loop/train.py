"""The training loop, for any number of folds at once. It yields at each boundary, where its caller may save or stop.

A fold's state changes only after its engine has returned, so it is also whole if the engine raises.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from parallel_trainer.interface.results import StepLine
from parallel_trainer.objectives.terms import add_totals, loss_values
from parallel_trainer.optim.method import LossAndGradient
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.batch import batch_gradients
from parallel_trainer.training.loop.engine import Engine
from parallel_trainer.training.loop.epochs import EpochEnd, begin_epoch, end_epoch, validate
from parallel_trainer.training.loop.phases import Phase
from parallel_trainer.training.loop.state import FoldState
from parallel_trainer.training.loop.timing import Timer
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.types.reduction import GradientSum, mean_gradient
from parallel_trainer.training.types.shards import Batch, Round, diverged

Boundary = list[StepLine] | EpochEnd | Exception
"""After a round, the lines that it logs. After an epoch, its end. Or the error that ends a fold's training."""


@dataclass(eq=False)
class Member:
    """A fold in the loop. Its caller may clear `is_active` at a boundary, to take it out."""

    fold: Fold
    state: FoldState
    engine: Engine
    most_steps: float = math.inf  # after which it pauses, counting those of epochs that were rolled back
    is_active: bool = True

    def __post_init__(self) -> None:
        self.timer = Timer(self.engine.clock)

    def failed(self, error: Exception) -> tuple["Member", Boundary]:
        self.is_active = False
        return self, error

    @property
    def is_trained(self) -> bool:
        return self.state.progress.is_trained(self.fold.epochs)

    @property
    def steps_allowed(self) -> float:
        progress = self.state.progress
        taken = len(progress.history) * self.fold.batches_per_epoch + progress.batch
        return self.most_steps - taken if self.is_active else 0

    @property
    def epochs_run(self) -> int:
        """The number of the epoch that it is in, counting those that were rolled back. It is part of the address."""
        return self.state.progress.epoch + 1 + self.state.progress.rejected_epochs


class Stacked(Protocol):
    def take_steps(self, members: Sequence[Member]) -> Iterator[tuple[list[Member], int]]:
        """Take what it can of the members' epoch. Yields those that have gone on together, and by how many steps."""


def train(members: Sequence[Member], stack: Stacked | None = None) -> Iterator[tuple[Member, Boundary]]:
    """Train each member from wherever its state is. A `stack` only saves time: their own engines do what it leaves."""
    while members := [member for member in members if member.steps_allowed > 0 and not member.is_trained]:
        for member in members:
            try:
                begin_epoch(member.fold, member.state)
            except Exception as error:
                yield member.failed(error)
            member.timer.start()
        if stack is not None:
            for advanced, steps in stack.take_steps(members):
                for member in advanced:
                    member.timer.lap(member.state.progress.seconds, steps)
                    yield member, []
        for member in members:
            try:
                for boundary in _finish_epoch(member):
                    yield member, boundary
            except Exception as error:
                yield member.failed(error)


def _finish_epoch(member: Member) -> Iterator[Boundary]:
    fold, state, engine, timer = member.fold, member.state, member.engine, member.timer
    progress, epoch = state.progress, state.progress.epoch + 1
    timer.start()
    rounds = fold.rounds(epoch, progress.batch, member.epochs_run)
    for round_, upcoming in itertools.pairwise(itertools.chain(rounds, [[]])):
        if member.steps_allowed <= 0:
            return
        lines = _train_round(fold, state, engine, state.carried.attach_to(round_), upcoming)
        timer.lap(progress.seconds, len(round_))
        yield lines
    if not member.is_active:
        return
    evaluation = validate(fold, state, engine, epoch)
    timer.end_epoch(progress.seconds, fold.epochs - epoch)
    yield end_epoch(fold, state, epoch, evaluation)


def _train_round(fold: Fold, state: FoldState, engine: Engine, round_: Round, upcoming: Round) -> list[StepLine]:
    """Each phase that is due has its own barrier, and then one optimizer step for each batch, in batch order."""
    flat_model, progress, lines = state.flat_model, state.progress, []
    due = [phase for phase in state.phases[progress.phase :] if (progress.steps + 1) % phase.every == 0]
    for phase in due:
        if phase.number:
            round_ = [[shard._replace(phase=phase.number) for shard in shards] for shards in round_]
        batches = batch_gradients(fold, flat_model, engine.gradients, round_, upcoming)
        for shards, batch in zip(round_, batches, strict=True):
            if batch.diverged is not None:
                raise diverged(shards[batch.diverged])
        for shards, batch in zip(round_, batches, strict=True):
            _step(fold, state, engine, phase, shards, batch)  # first: a closure must meet the buffers as they were
            if batch is batches[0]:
                for later in reversed(batches):  # so that the round's first batch to change a buffer wins
                    flat_model.buffers.publish(later.buffers)
            flat_model.batch_norms.advance(batch.moments, flat_model.buffers.published_array)
            if phase.constraint is not None:
                fold.seed(Purpose.CONSTRAINT, shards[0].epochs_run, progress.batch)
                flat_model.edit(phase.constraint)
            if phase is due[-1]:
                lines += _end_batch(fold, state, batch)
            else:
                add_totals(progress.totals, batch.totals)
                progress.phase = phase.number + 1
    return lines


def _step(fold: Fold, state: FoldState, engine: Engine, phase: Phase, shards: Batch, batch: GradientSum) -> None:
    progress, flat_model, every = state.progress, state.flat_model, fold.config.logging.every_steps
    gradient, logged = _loss_and_gradient(batch, flat_model), {}
    if every and (progress.batches_run(fold.batches_per_epoch) + 1) % every == 0:
        logged, norm = loss_values(batch.totals), phase.optimizer.gradient_norm(gradient)
        logged[phase.titled("loss")] = logged.pop("loss")
        logged[phase.titled("lr")] = state.rates(phase).lr
        logged[phase.titled("gradient_norm")] = norm if math.isfinite(norm) else None

    def again() -> LossAndGradient:
        return _loss_and_gradient(batch_gradients(fold, flat_model, engine.gradients, [shards], [])[0], flat_model)

    if fold.trial.runs_code_on_weights:
        fold.seed(Purpose.STEP, shards[0].epochs_run, progress.batch, phase.number)
    state.step(phase, gradient, again)
    progress.batch_values |= logged


def _end_batch(fold: Fold, state: FoldState, batch: GradientSum) -> list[StepLine]:
    progress = state.progress
    state.carried.collect(batch.extras)
    for extra in batch.extras:
        add_totals(progress.scores, extra.scores)
    state.end_batch(batch.totals)
    if not progress.batch_values:
        return []
    logged, progress.batch_values = progress.batch_values, {}
    return [{"step": progress.batches_run(fold.batches_per_epoch), "epoch": progress.epoch + 1, **logged}]


def _loss_and_gradient(batch: GradientSum, flat_model: FlatModel) -> LossAndGradient:
    loss, gradient = loss_values(batch.totals)["loss"] or 0.0, mean_gradient(batch, flat_model.layout)
    return (
        LossAndGradient(loss, gradient.vector.flat, gradient.mask)
        if gradient
        else LossAndGradient(loss, flat_model.weights[:0], 0)
    )

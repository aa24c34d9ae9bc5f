"""The training loop. It yields at each round's boundary, where its caller may save, report or stop.

The state changes only after the engine has returned, so it is also whole if the engine raises.
"""

import itertools
import math
from collections.abc import Generator

from parallel_trainer.interface.results import StepLine
from parallel_trainer.objectives.terms import add_totals, loss_values
from parallel_trainer.optim.method import LossAndGradient
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.two_pass import batch_gradients
from parallel_trainer.training.loop.engine import Engine
from parallel_trainer.training.loop.epochs import EpochEnd, begin_epoch, end_epoch, validate
from parallel_trainer.training.loop.phases import Phase
from parallel_trainer.training.loop.state import FoldState, Timer
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.types.reduction import GradientSum, mean_gradient
from parallel_trainer.training.types.shards import Batch, Round, diverged

Boundaries = Generator[EpochEnd | list[StepLine], None, None]
"""After a round, the lines that it logs. After an epoch, its end."""


def train(fold: Fold, state: FoldState, engine: Engine) -> Boundaries:
    """Train from wherever `state` is."""
    epochs = fold.config.train.epochs
    timer = Timer(state.progress, engine.clock, epochs)
    while not state.progress.is_trained(epochs):
        yield from train_epoch(fold, state, engine, timer)


def train_epoch(fold: Fold, state: FoldState, engine: Engine, timer: Timer) -> Boundaries:
    progress, epoch = state.progress, begin_epoch(fold, state)
    with timer.epoch():
        rounds = fold.rounds(epoch, progress.batch, epoch + progress.rejected_epochs)
        for bare, upcoming in itertools.pairwise(itertools.chain(rounds, [[]])):
            lines = _train_round(fold, state, engine, state.carried.attach_to(bare), upcoming)
            timer.count(len(bare))
            yield lines
        timer.end_steps()
        evaluation = validate(fold, state, engine, epoch)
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
                for later in reversed(batches):  # so that the round's first shard to change a buffer wins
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
    rates, result, figures = state.rates(phase=phase.number), _loss_and_gradient(batch, flat_model), {}
    if every and (progress.batches_run(fold.batches_per_epoch) + 1) % every == 0:
        norm, figures = phase.optimizer.gradient_norm(result), loss_values(batch.totals)
        figures[phase.titled("loss")] = figures.pop("loss")
        figures |= {phase.titled("lr"): rates.lr, phase.titled("gradient_norm"): norm if math.isfinite(norm) else None}

    def again() -> LossAndGradient:
        return _loss_and_gradient(batch_gradients(fold, flat_model, engine.gradients, [shards], [])[0], flat_model)

    state.average.before_step()
    if result.mask:
        if fold.trial.runs_code_on_weights:
            fold.seed(Purpose.STEP, shards[0].epochs_run, progress.batch, *[phase.number] * bool(phase.name))
        phase.optimizer.step(result, rates, again)
    progress.batch_figures |= figures
    if not phase.number:
        progress.lr = rates.lr


def _end_batch(fold: Fold, state: FoldState, batch: GradientSum) -> list[StepLine]:
    progress = state.progress
    state.average.after_step(progress.epoch + 1, progress.batch)
    for phase in state.phases:
        phase.schedule.after("step")
    state.carried.collect(batch.extras)
    for extra in batch.extras:
        add_totals(progress.scores, extra.scores)
    progress.count_batch(batch.totals)
    if not progress.batch_figures:
        return []
    figures, progress.batch_figures = progress.batch_figures, {}
    return [{"step": progress.batches_run(fold.batches_per_epoch), "epoch": progress.epoch + 1, **figures}]


def _loss_and_gradient(batch: GradientSum, flat_model: FlatModel) -> LossAndGradient:
    loss, gradient = loss_values(batch.totals)["loss"] or 0.0, mean_gradient(batch, flat_model.layout)
    return (
        LossAndGradient(loss, gradient.vector.flat, gradient.mask)
        if gradient
        else LossAndGradient(loss, flat_model.weights[:0], 0)
    )

"""The training loop. It yields at each round's boundary, where its caller may save, report or stop.

The state changes only after the engine has returned, so it is also whole if the engine raises.
"""

import itertools
from collections.abc import Generator

from parallel_trainer.objectives.terms import add_totals, loss_figures
from parallel_trainer.optim.method import LossAndGradient
from parallel_trainer.seeds import Purpose
from parallel_trainer.training.epochs import EpochEnd, begin_epoch, end_epoch, validate
from parallel_trainer.training.evaluation.evaluate import diverged
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.protocol import Batch, Engine, Round
from parallel_trainer.training.reduction.gradient_sum import GradientSum, mean_gradient
from parallel_trainer.training.state import FoldState
from parallel_trainer.training.timing import Timer


def train(fold: Fold, state: FoldState, engine: Engine) -> Generator[EpochEnd | None, None, None]:
    """Train from wherever `state` is. Yields None after a round, and an `EpochEnd` after an epoch."""
    epochs = fold.config.train.epochs
    timer = Timer(state.progress, engine.clock, epochs)
    while not state.progress.is_trained(epochs):
        yield from train_epoch(fold, state, engine, timer)


def train_epoch(fold: Fold, state: FoldState, engine: Engine, timer: Timer) -> Generator[EpochEnd | None, None, None]:
    progress, epoch = state.progress, begin_epoch(fold, state)
    with timer.epoch():
        rounds = fold.rounds(epoch, progress.batch, epoch + progress.rejected_epochs)
        for bare, upcoming in itertools.pairwise(itertools.chain(rounds, [[]])):
            round_ = state.carried.attach_to(bare)
            _apply(fold, state, engine, round_, engine.gradients(round_, upcoming))
            timer.count(len(round_))
            yield None
        timer.end_steps()
        evaluation = validate(fold, state, engine, epoch)
    yield end_epoch(fold, state, epoch, evaluation)


def _apply(fold: Fold, state: FoldState, engine: Engine, round_: Round, batches: list[GradientSum]) -> None:
    """Apply a round: one optimizer step for each batch, in batch order."""
    flat_model, progress = state.flat_model, state.progress
    for shards, batch in zip(round_, batches, strict=True):
        if batch.diverged is not None:
            raise diverged(shards[batch.diverged])
    for shards, batch in zip(round_, batches, strict=True):
        state.average.before_step()
        _step(fold, state, engine, shards, batch)  # first: a line search must meet the buffers as they were
        if batch is batches[0]:
            for later in reversed(batches):  # so that the round's first shard to change a buffer wins
                flat_model.buffers.publish(later.buffers)
        flat_model.batch_norms.advance(batch.moments, flat_model.buffers.published_array)
        if fold.trial.constraint is not None:
            fold.seed(Purpose.CONSTRAINT, shards[0].epochs_run, progress.batch)
            flat_model.edit(fold.trial.constraint)
        state.average.after_step(progress.epoch + 1, progress.batch)
        state.rate_schedule.after("step")
        state.carried.collect(batch.extras)
        for extra in batch.extras:
            add_totals(progress.scores, extra.scores)
        progress.count_batch(batch.totals)


def _step(fold: Fold, state: FoldState, engine: Engine, shards: Batch, batch: GradientSum) -> None:
    progress, flat_model = state.progress, state.flat_model
    rates = state.rates()
    if (result := _loss_and_gradient(batch, flat_model)).mask:
        if fold.trial.optimizer is not None:
            fold.seed(Purpose.STEP, shards[0].epochs_run, progress.batch)
        state.optimizer.step(result, rates, lambda: _loss_and_gradient(engine.gradients([shards], [])[0], flat_model))
    progress.lr = rates.lr


def _loss_and_gradient(batch: GradientSum, flat_model: FlatModel) -> LossAndGradient:
    loss, gradient = loss_figures(batch.totals)["loss"] or 0.0, mean_gradient(batch, flat_model.layout)
    return (
        LossAndGradient(loss, gradient.vector.flat, gradient.mask)
        if gradient
        else LossAndGradient(loss, flat_model.weights[:0], 0)
    )

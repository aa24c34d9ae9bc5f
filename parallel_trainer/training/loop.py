"""The training loop. It yields at each round's boundary, where its caller may save, report or stop.

The state changes only after the engine has returned, so it is also whole if the engine raises.
"""

import itertools
from collections.abc import Generator

from parallel_trainer.objectives.terms import add_totals, loss_figures
from parallel_trainer.optim.method import Slope
from parallel_trainer.seeds import Purpose
from parallel_trainer.training.epochs import EpochEnd, EpochStart, begin_epoch, end_epoch, validate
from parallel_trainer.training.evaluation import diverged
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.network import Network
from parallel_trainer.training.partial import Partial, mean_gradient
from parallel_trainer.training.state import FoldState
from parallel_trainer.training.timing import Timer
from parallel_trainer.training.work import Batch, Engine, Round


def train(
    fold: Fold, state: FoldState, engine: Engine, *, stacked: bool = False
) -> Generator[EpochEnd | EpochStart | None, None, None]:
    """Train from wherever `state` is. Yields None after a round, and an `EpochEnd` after an epoch.

    If `stacked`, it also yields an `EpochStart`, at which a stack may take any of the epoch's rounds in its place.
    """
    progress, epochs = state.progress, fold.config.train.epochs
    timer = Timer(progress, engine.clock, epochs)
    while progress.backing_off or (progress.epoch < epochs and not progress.stopped_early):
        epoch = begin_epoch(fold, state)
        with timer.epoch():
            if stacked and progress.batch < fold.batches_per_epoch:
                yield EpochStart()
            rounds = fold.rounds(epoch, progress.batch, epoch + progress.rejected_epochs)
            for bare, upcoming in itertools.pairwise(itertools.chain(rounds, [[]])):
                round_ = state.carried.handed_out(bare)
                _apply(fold, state, engine, round_, engine.gradients(round_, upcoming))
                timer.count(len(round_))
                yield None
            timer.end_steps()
            evaluation = validate(fold, state, engine, epoch)
        yield end_epoch(fold, state, epoch, evaluation)


def _apply(fold: Fold, state: FoldState, engine: Engine, round_: Round, batches: list[Partial]) -> None:
    """Apply a round: one optimizer step for each batch, in batch order."""
    network, progress = state.network, state.progress
    for shards, batch in zip(round_, batches, strict=True):
        if batch.diverged is not None:
            raise diverged(shards[batch.diverged])
    for shards, batch in zip(round_, batches, strict=True):
        state.average.before_step()
        _step(fold, state, engine, shards, batch)  # first: a line search must meet the buffers as they were
        if batch is batches[0]:
            for later in reversed(batches):  # so that the round's first shard to change a buffer has the last word
                network.buffers.publish(later.buffers)
        network.batch_norms.advance(batch.moments, network.buffers.published_array)
        if fold.trial.constraint is not None:
            fold.seed(Purpose.CONSTRAINT, shards[0].epochs_run, progress.batch)
            network.edit(fold.trial.constraint)
        state.average.after_step(progress.epoch + 1, progress.batch)
        state.pace.after("step")
        add_totals(progress.totals, batch.totals)
        state.carried.take_back(batch.notes)
        for note in batch.notes:
            add_totals(progress.scores, note.scores)
        progress.steps += 1
        progress.batch += 1


def _step(fold: Fold, state: FoldState, engine: Engine, shards: Batch, batch: Partial) -> None:
    progress, network = state.progress, state.network
    rates = state.pace.rates(progress.steps, progress.epoch + 1, progress.regime)
    if (slope := _slope(batch, network)).mask:
        if fold.trial.optimizer is not None:
            fold.seed(Purpose.STEP, shards[0].epochs_run, progress.batch)
        state.optimizer.step(slope, rates, lambda: _slope(engine.gradients([shards], [])[0], network))
    progress.lr = rates.lr


def _slope(batch: Partial, network: Network) -> Slope:
    loss, gradient = loss_figures(batch.totals)["loss"] or 0.0, mean_gradient(batch, network.layout)
    return Slope(loss, gradient.vector.flat, gradient.mask) if gradient else Slope(loss, network.weights[:0], 0)

"""The training loop. It yields at each round's boundary, where its caller may save, report or stop.

The state changes only after the engine has returned, so it is also whole if the engine raises.
"""

import itertools
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from parallel_trainer.errors import TrainingError
from parallel_trainer.objectives.terms import add_totals, loss_figures
from parallel_trainer.optim.schedules import lr_factor
from parallel_trainer.seeds import Purpose
from parallel_trainer.training.evaluation import Evaluation, diverged, evaluate
from parallel_trainer.training.fingerprint import fingerprint
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.partial import Partial, mean_gradient
from parallel_trainer.training.shard import announce_epoch
from parallel_trainer.training.state import FoldState
from parallel_trainer.training.work import Engine, Round, Subset


@dataclass(frozen=True)
class EpochEnd:
    line: dict[str, Any]  # of the history
    evaluation: Evaluation | None


def train(fold: Fold, state: FoldState, engine: Engine) -> Generator[EpochEnd | None, None, None]:
    """Train from wherever `state` is. Yields None after a round, and an `EpochEnd` after an epoch."""
    progress = state.progress
    while progress.epoch < fold.config.train.epochs and not progress.stopped_early:
        epoch = progress.epoch + 1
        _begin_epoch(fold, state, epoch)
        with _timed(state, engine):
            for round_, upcoming in itertools.pairwise(itertools.chain(fold.rounds(epoch, progress.batch), [[]])):
                _apply(fold, state, round_, engine.gradients(round_, upcoming))
                yield None
            evaluation = _validate(fold, engine, epoch)
        yield _end_epoch(fold, state, epoch, evaluation)


def _begin_epoch(fold: Fold, state: FoldState, epoch: int) -> None:
    network = state.network
    network.buffers.reset()
    announce_epoch(fold, network, epoch)
    if state.progress.announced_epoch != epoch:
        network.buffers.publish(network.buffers.changes())
        state.progress.announced_epoch = epoch


def _apply(fold: Fold, state: FoldState, round_: Round, batches: list[Partial]) -> None:
    """Apply a round: one optimizer step for each batch, in batch order."""
    network, progress, config = state.network, state.progress, fold.config
    for shards, batch in zip(round_, batches, strict=True):
        if batch.diverged is not None:
            raise diverged(shards[batch.diverged])
    for batch in reversed(batches):  # so that the round's first shard to change a buffer has the last word
        network.buffers.publish(batch.buffers)
    for batch in batches:
        network.batch_norms.advance(batch.moments, network.buffers.published_array)
        factor = lr_factor(config.schedule, progress.steps, config.train.epochs * fold.batches_per_epoch)
        progress.lr = state.optimizer.lr * factor
        if gradient := mean_gradient(batch, network.layout):
            state.optimizer.step(gradient.vector.flat, gradient.mask, progress.lr)
        if fold.trial.constraint is not None:
            fold.seed(Purpose.CONSTRAINT, progress.steps)
            network.edit(fold.trial.constraint)
        add_totals(progress.totals, batch.totals)
        progress.steps += 1
        progress.batch += 1


def _validate(fold: Fold, engine: Engine, epoch: int) -> Evaluation | None:
    """Score the rows that may steer training: the inner split if there is one, or else the held-out fold."""
    subset, rows = (Subset.INNER, fold.rows.inner) if len(fold.rows.inner) else (Subset.HELD_OUT, fold.rows.held_out)
    if epoch % fold.config.evaluation.every or not len(rows):
        return None
    return evaluate(fold, engine, subset, rows, epoch)


def _end_epoch(fold: Fold, state: FoldState, epoch: int, evaluation: Evaluation | None) -> EpochEnd:
    progress = state.progress
    if evaluation is not None:
        _track_best(fold, state, epoch, evaluation)
    line = {
        "epoch": epoch,
        "steps": progress.steps,
        "lr": progress.lr,
        "train": loss_figures(progress.totals),
        "validation": evaluation and evaluation.figures,
        "best": progress.best_epoch == epoch,
        "fingerprint": fingerprint(state.network.state_dict(), evaluation and evaluation.outputs),
        "seconds": {name: round(seconds, 6) for name, seconds in progress.seconds.items()},
    }
    progress.history.append(line)
    progress.epoch, progress.batch, progress.totals, progress.seconds = epoch, 0, {}, {}
    return EpochEnd(line, evaluation)


def _track_best(fold: Fold, state: FoldState, epoch: int, evaluation: Evaluation) -> None:
    config, progress = fold.config, state.progress
    monitor, stopping = config.evaluation.monitor, config.early_stopping
    value = evaluation.figures.get(monitor)
    if value is None:
        if config.chooses_epoch:
            raise TrainingError(
                f"{monitor} is undefined on this fold's validation rows, so it cannot choose an epoch. "
                "Set evaluation.monitor to another figure, or use fewer folds."
            )
        return
    if progress.best_value is None or progress.best_epoch is None:
        state.remember_best(epoch, value)
        return
    gain = value - progress.best_value if config.higher_is_better(monitor) else progress.best_value - value
    if gain > (stopping.min_delta if stopping else 0):
        state.remember_best(epoch, value)
    elif stopping and epoch - progress.best_epoch >= stopping.patience:
        progress.stopped_early = True


@contextmanager
def _timed(state: FoldState, engine: Engine) -> Iterator[None]:
    """Add the time that passes to the epoch's, split as the average worker spent it."""
    started, reading, waiting = time.perf_counter(), engine.clock.reading, engine.clock.waiting
    try:
        yield
    finally:
        total = time.perf_counter() - started
        reading, waiting = engine.clock.reading - reading, engine.clock.waiting - waiting
        spent = {"total": total, "reading": reading, "computing": total - reading - waiting, "waiting": waiting}
        state.progress.seconds = {name: state.progress.seconds.get(name, 0) + spent[name] for name in spent}

"""What happens between epochs: validation, the best epoch, backing off, and the line of history."""

from dataclasses import dataclass

from parallel_trainer.config.schema import Config
from parallel_trainer.interface.results import HistoryLine
from parallel_trainer.objectives.terms import loss_values
from parallel_trainer.support.errors import TrainingError
from parallel_trainer.training.fold.fold import Fold, set_epoch_hooks
from parallel_trainer.training.loop.engine import Engine
from parallel_trainer.training.loop.evaluate import Evaluation, evaluate
from parallel_trainer.training.loop.state import FoldState
from parallel_trainer.training.passes.metrics import mean_scores
from parallel_trainer.training.types.fingerprint import fingerprint
from parallel_trainer.training.types.shards import Subset


@dataclass(frozen=True)
class EpochEnd:
    line: HistoryLine
    evaluation: Evaluation | None


def begin_epoch(fold: Fold, state: FoldState) -> None:
    """Begin the next epoch, or take it up again."""
    flat_model, progress = state.flat_model, state.progress
    if progress.backing_off:
        state.take_next_regime()
    epoch = progress.epoch + 1
    flat_model.buffers.reset()
    set_epoch_hooks(fold, flat_model, epoch)
    if progress.announced_epoch != epoch:
        flat_model.buffers.publish(flat_model.buffers.changes())
        for phase in state.phases:
            if phase.schedule.empties_momentum(epoch):
                phase.optimizer.forget_momentum()
        progress.announced_epoch = epoch


def validate(fold: Fold, state: FoldState, engine: Engine, epoch: int) -> Evaluation | None:
    if epoch % fold.config.evaluation.every:
        return None
    with state.reported_weights():
        return _score_validation_rows(fold, engine, epoch)


def load_reported(fold: Fold, state: FoldState, engine: Engine) -> int:
    """Give the model the weights of the epoch that is its result, and return that. Call it on the reported weights."""
    progress = state.progress
    _consider_last_epoch(fold, state, engine)
    if fold.config.evaluation.report != "best" or progress.best_epoch in (None, progress.epoch):
        return progress.epoch
    state.flat_model.load(state.best)
    return progress.best_epoch or progress.epoch


def _consider_last_epoch(fold: Fold, state: FoldState, engine: Engine) -> None:
    """Let the last epoch be the best, also if `evaluation.every` passed over it.

    It comes after the last checkpoint, so that a fold which gets more epochs goes on as if it had always had them.
    """
    progress, config = state.progress, fold.config
    if progress.best_value is None or not progress.epoch % config.evaluation.every:
        return
    evaluation = _score_validation_rows(fold, engine, progress.epoch)
    value = evaluation.metrics.get(config.evaluation.monitor) if evaluation else None
    if value is not None and _improves(config, value, progress.best_value):
        progress.best_epoch, progress.best_value = progress.epoch, value


def steers_by_scores(fold: Fold, state: FoldState) -> bool:
    """Whether scores on rows outside the training set decide which model is reported."""
    return fold.config.chooses_epoch or any(phase.schedule.follows_scores for phase in state.phases)


def _score_validation_rows(fold: Fold, engine: Engine, epoch: int) -> Evaluation | None:
    """Score the rows that may steer training: the inner split if there is one, or else the held-out fold."""
    subset, rows = (Subset.INNER, fold.rows.inner) if len(fold.rows.inner) else (Subset.HELD_OUT, fold.rows.held_out)
    return evaluate(fold, engine, subset, rows, epoch, fold.config.evaluation.max_shards) if len(rows) else None


def _improves(config: Config, value: float, best: float) -> bool:
    gain = value - best if config.higher_is_better(config.evaluation.monitor) else best - value
    return gain > (config.early_stopping.min_delta if config.early_stopping else 0)


def end_epoch(fold: Fold, state: FoldState, epoch: int, evaluation: Evaluation | None) -> EpochEnd:
    progress, value = state.progress, evaluation.metrics.get(fold.config.evaluation.monitor) if evaluation else None
    trained = loss_values(progress.totals) | mean_scores(progress.scores)
    for phase in state.phases:
        phase.schedule.after("epoch", evaluation.metrics if evaluation else None, trained)
    if evaluation is not None:
        _track_best(fold, state, epoch, value)
    with state.reported_weights():
        digest = fingerprint(state.flat_model.state_dict(), evaluation and evaluation.outputs)
    line: HistoryLine = {
        "epoch": epoch,
        "regime": progress.regime + 1,
        "steps": progress.steps,
        "lr": progress.lr,
        "train": trained,
        "validation": evaluation.metrics if evaluation else None,
        "best": progress.best_epoch == epoch,
        "fingerprint": digest,
        "seconds": {name: round(seconds, 6) for name, seconds in progress.seconds.items()},
    }
    progress.history.append(line)
    progress.epoch, progress.batch, progress.totals, progress.scores, progress.seconds = epoch, 0, {}, {}, {}
    return EpochEnd(line, evaluation)


def _track_best(fold: Fold, state: FoldState, epoch: int, value: float | None) -> None:
    config, progress = fold.config, state.progress
    monitor, stopping = config.evaluation.monitor, config.early_stopping
    if value is None:
        if config.chooses_epoch or (steers_by_scores(fold, state) and not config.model.lightning):
            raise TrainingError(
                f"{monitor} is undefined on this fold's validation rows, so it cannot choose an epoch. "
                "Set evaluation.monitor to another metric, or use fewer folds."
            )
        return
    if progress.best_value is None or progress.best_epoch is None:
        state.remember_best(epoch, value)
        return
    if _improves(config, value, progress.best_value):
        state.remember_best(epoch, value)
    elif stopping and epoch - progress.best_epoch >= stopping.patience:
        progress.backing_off, progress.stopped_early = state.has_regime_left, not state.has_regime_left

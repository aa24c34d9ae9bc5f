"""A fold at a rung of a search. All is read from its history, so it holds however far the fold has gone since."""

from collections.abc import Sequence
from dataclasses import replace

from parallel_trainer.data.splitting.folds import FoldId
from parallel_trainer.interface.results import FoldResult, HistoryLine
from parallel_trainer.storage.fold_result import blank_result
from parallel_trainer.storage.folder import RunFolder


def up_to(history: Sequence[HistoryLine], rung: int) -> Sequence[HistoryLine] | None:
    """Return the lines until the rung was first reached, since a regime may repeat epochs; None if it has not been."""
    reached = (at for at, line in enumerate(history, 1) if line["epoch"] >= rung and line["validation"] is not None)
    return history[:count] if (count := next(reached, 0)) else None


def latest_score(lines: Sequence[HistoryLine], figure: str, *, of_best_epoch: bool) -> float | None:
    scored = [line["validation"] for line in lines if line["validation"] and (line["best"] or not of_best_epoch)]
    return scored[-1].get(figure) if scored else None


def pruned_result(run: RunFolder, trial: int, fold: FoldId, rung: int, stored: FoldResult) -> FoldResult:
    """Return the result of a fold whose trial did not pass a rung; `stored` if it failed on the way there."""
    folder = run.fold(trial, fold)
    history = folder.history()
    if not (lines := up_to(history, rung) or (history if stored.status == "finished" else None)):
        return stored
    return replace(
        blank_result(trial, fold),
        status="pruned",
        epochs=lines[-1]["epoch"],
        fingerprint=lines[-1]["fingerprint"],
        reused_from=folder.reused_from,
    )

"""What a run's unfinished folds are doing at this moment."""

from dataclasses import replace

from parallel_trainer.data.splitting.folds import FoldId
from parallel_trainer.interface.results import FoldResult, RunResult
from parallel_trainer.locks import is_locked
from parallel_trainer.storage.folder import RunFolder
from parallel_trainer.storage.summary import summarise_folder


def is_in_use(run: RunFolder) -> bool:
    return is_locked(run.in_use_file)


def current_summary(run: RunFolder) -> RunResult:
    """Sum up a run, with each unfinished fold's `activity` and the last epoch that it has ended."""
    summary, is_waiting = summarise_folder(run), is_in_use(run)

    def current(fold: FoldResult) -> FoldResult:
        if fold.status != "unfinished":
            return fold
        folder = run.fold(fold.trial, FoldId.parse(fold.label))
        epochs = history[-1]["epoch"] if (history := folder.history()) else 0
        return replace(
            fold, epochs=epochs, activity="running" if folder.is_held else "waiting" if is_waiting else "stopped"
        )

    return replace(
        summary, folds=list(map(current, summary.folds)), nested_folds=list(map(current, summary.nested_folds))
    )

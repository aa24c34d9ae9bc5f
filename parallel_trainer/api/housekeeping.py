"""`runs` and `clean`, as functions."""

from pathlib import Path

from parallel_trainer.api.arguments import Run, run_path
from parallel_trainer.api.objects import PathLike
from parallel_trainer.housekeeping.findings import Cleaning, RunList
from parallel_trainer.terminal.progress import Display


def runs(folder: PathLike = "runs") -> RunList:
    """List the run folders in `folder`: their state, best score and size, and the settings in which they differ."""
    from parallel_trainer.housekeeping.listing import list_runs

    return list_runs(Path(folder))


def clean(run: Run, *, dry_run: bool = False) -> Cleaning:
    """Delete the checkpoints of a run's finished and pruned folds. More epochs then train from the start."""
    from parallel_trainer.housekeeping.cleaning import clean_run

    return clean_run(run_path(run), dry_run, Display())

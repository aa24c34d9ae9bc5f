"""`compare` and `report`, as functions."""

from pathlib import Path

from parallel_trainer.api.arguments import Run, run_path
from parallel_trainer.api.objects import PathLike
from parallel_trainer.interface.requests import TrialChoice
from parallel_trainer.interface.results import Comparison


def compare(
    run_a: Run,
    run_b: Run | None = None,
    *,
    trials: tuple[TrialChoice, TrialChoice] = (None, None),
    metric: str | None = None,
) -> Comparison:
    """Test whether two runs, or two `trials` of one run, differ by more than noise."""
    from parallel_trainer.analysis.compare import compare_runs

    return compare_runs(run_path(run_a), run_path(run_b or run_a), *trials, metric)


def report(run: Run, *, output: PathLike | None = None, trial: TrialChoice = None) -> Path:
    """Write one self-contained HTML page about a run. Returns its path."""
    from parallel_trainer.analysis.report import write_report

    return write_report(run_path(run), Path(output) if output else None, trial)

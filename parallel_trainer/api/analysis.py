"""`compare` and `report`, as functions."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack

from parallel_trainer import operations
from parallel_trainer.api.arguments import Run, model_request, run_path
from parallel_trainer.api.objects import PathLike
from parallel_trainer.interface.assessment import Assessment
from parallel_trainer.interface.requests import AssessRequest, TrialChoice, named_baselines
from parallel_trainer.interface.results import Comparison
from parallel_trainer.processes.fresh_interpreter import call_in_subprocess
from parallel_trainer.terminal.progress import Display


def compare(
    run_a: Run,
    run_b: Run | None = None,
    *,
    trials: tuple[TrialChoice, TrialChoice] = (None, None),
    metric: str | None = None,
) -> Comparison:
    """Test whether two runs, or two `trials` of one run, differ by more than noise. One run may be a CSV."""
    from parallel_trainer.analysis.compare import compare_runs

    return compare_runs(run_path(run_a), run_path(run_b or run_a), *trials, metric)


class AssessOptions(TypedDict, total=False):
    """What `assess` and `report` both take."""

    metric: str | None
    baselines: Any
    """Names, paths or scikit-learn estimators, in a list or a dict by name. Default: the built-ins that are quick."""
    threshold: str | float | None
    """For two classes: a goal such as "sensitivity=0.9" or "f1", or a probability."""
    by: str | Iterable[str]
    """Columns to give subgroups of."""
    importance: bool | None
    set: Mapping[str, Any] | None
    """What was given as Python objects, or has moved, as in `{"data": (x, y)}`."""


def assess(
    run: Run, *, output: PathLike | None = None, trial: TrialChoice = None, **options: Unpack[AssessOptions]
) -> Assessment:
    """Give a run's intervals, baselines and honest score. `output` is a folder for figures and tables."""
    return call_in_subprocess(operations.assess, (_request(run, trial, options), output and Path(output)), Display())


def report(
    run: Run, *, output: PathLike | None = None, trial: TrialChoice = None, **options: Unpack[AssessOptions]
) -> Path:
    """Write one self-contained HTML page about a run, which leads with its assessment. Returns its path."""
    return call_in_subprocess(operations.report, (_request(run, trial, options), output and Path(output)), Display())


def _request(run: Run, trial: TrialChoice, options: AssessOptions) -> AssessRequest:
    if unknown := options.keys() - AssessOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    by = options.get("by", ())
    return AssessRequest(
        model_request(run, None, trial, 1, options.get("set")),
        options.get("metric"),
        named_baselines(options.get("baselines")),
        options.get("threshold"),
        (by,) if isinstance(by, str) else tuple(by),
        options.get("importance"),
    )

"""The public functions that look at runs: list, assess, compare and check them. None changes a run's results."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack

from parallel_trainer import operations
from parallel_trainer.api.arguments import (
    Gpus,
    Run,
    model_request,
    run_path,
    showing,
)
from parallel_trainer.api.objects import PathLike
from parallel_trainer.interface.assessment import Assessment
from parallel_trainer.interface.audit import Difference, Replay
from parallel_trainer.interface.housekeeping import Cleaning, RunList
from parallel_trainer.interface.requests import (
    Adjusting,
    AssessRequest,
    FoldLabel,
    TrialChoice,
    named_baselines,
    replay_arguments,
)
from parallel_trainer.interface.results import Comparison, RunResult
from parallel_trainer.processes.fresh_interpreter import call_in_subprocess
from parallel_trainer.quickstart.inspect import Inspection, inspect_path
from parallel_trainer.terminal import Display


class AssessOptions(TypedDict, total=False):
    """What `assess` and `report` both take."""

    metric: str | None
    baselines: Any
    """Names, paths or scikit-learn estimators, in a list or a dict by name. Default: the built-ins that are quick."""
    threshold: str | float | None
    """For two classes: a goal such as "sensitivity=0.9" or "f1", or a probability."""
    calibrate: bool
    coverage: float | None
    """Score what these two do in `predict`, on folds that did not fit them."""
    per_group: bool
    """Also pool each group's rows into one prediction, and score those."""
    permutations: int
    """Test against chance, by training so many times on shuffled targets."""
    by: str | Iterable[str]
    """Columns to give subgroups of."""
    importance: bool | None
    run_code: bool
    """Run the folder's metrics and model, though it was not trained here."""
    set: Mapping[str, Any] | None
    """What was given as Python objects, or has moved, as in `{"data": (x, y)}`."""


def inspect(path: PathLike | RunResult, *, set: Mapping[str, Any] | None = None) -> Inspection:
    """Describe a data file, a folder of images or a run. `set` takes keys such as `data.table.name`.

    >>> import parallel_trainer as pt
    >>> import numpy as np
    >>> np.savez("data.npz", x=np.zeros((10, 4)), y=np.arange(10) % 2)
    >>> [entry.name for entry in pt.inspect("data.npz").entries]
    ['x', 'y']
    """
    return inspect_path(path.run if isinstance(path, RunResult) else Path(path), set or {})


def runs(folder: PathLike = "runs") -> RunList:
    """List the run folders in `folder`: their state, best score and size, and the settings in which they differ.

    >>> import parallel_trainer as pt
    >>> run = pt.sweep(model="mlp", set={"split.folds": 2, "train.epochs": 1})
    >>> [(listed.state, listed.folds) for listed in pt.runs().runs]
    [('finished', 2)]
    """
    from parallel_trainer.housekeeping import list_runs

    return list_runs(Path(folder))


def clean(run: Run, *, dry_run: bool = False) -> Cleaning:
    """Delete the checkpoints of a run's finished and pruned folds. More epochs then train from the start.

    >>> import parallel_trainer as pt
    >>> run = pt.train(model="mlp", set={"train.epochs": 1})
    >>> pt.clean(run).files
    ['trial-1/fold-1/checkpoint.safetensors']
    """
    from parallel_trainer.housekeeping import clean_run

    return clean_run(run_path(run), dry_run, Display())


def assess(
    run: Run, *, output: PathLike | None = None, trial: TrialChoice = None, **options: Unpack[AssessOptions]
) -> Assessment:
    """Give a run's intervals, baselines and honest score. `output` is a folder for charts and tables.

    >>> import parallel_trainer as pt
    >>> run = pt.sweep(model="mlp", set={"split.folds": 2, "train.epochs": 1})
    >>> score = pt.assess(run, baselines=[]).score
    >>> score.metric, score.low < score.value < score.high
    ('accuracy', True)
    """
    return call_in_subprocess(operations.assess, (_request(run, trial, options), output and Path(output)), Display())


def report(
    run: Run, *, output: PathLike | None = None, trial: TrialChoice = None, **options: Unpack[AssessOptions]
) -> Path:
    """Write one self-contained HTML page about a run, which leads with its assessment. Returns its path.

    >>> import parallel_trainer as pt
    >>> run = pt.sweep(model="mlp", set={"split.folds": 2, "train.epochs": 1})
    >>> pt.report(run, baselines=[]).name
    'report.html'
    """
    return call_in_subprocess(operations.report, (_request(run, trial, options), output and Path(output)), Display())


def compare(
    run_a: Run,
    run_b: Run | None = None,
    *,
    trials: tuple[TrialChoice, TrialChoice] = (None, None),
    metric: str | None = None,
) -> Comparison:
    """Test whether two runs, or two `trials` of one run, differ by more than noise. One run may be a CSV.

    >>> import parallel_trainer as pt
    >>> settings = {"split.folds": 3, "train.epochs": 1, "grid": {"optimizer.lr": [1e-5, 1e-2]}}
    >>> comparison = pt.compare(pt.sweep(model="mlp", set=settings), trials=(1, 2))
    >>> comparison.metric, comparison.difference > 0, comparison.p < 0.05
    ('accuracy', True, True)
    """
    from parallel_trainer.analysis.compare import compare_runs

    return compare_runs(run_path(run_a), run_path(run_b or run_a), *trials, metric)


def diff(run_a: Run, run_b: Run, *, fold: FoldLabel | None = None, trial: TrialChoice = None) -> Difference:
    """Say what differs between two runs, and where their results part. A difference does not raise: see `ok`.

    >>> import parallel_trainer as pt
    >>> a, b = (pt.train(model="mlp", set={"train.epochs": 1, "optimizer.lr": lr}) for lr in (0.1, 0.2))
    >>> difference = pt.diff(a, b)
    >>> difference.config, difference.folds[0].first_epoch
    (['optimizer.lr: 0.1 → 0.2'], 1)
    """
    return call_in_subprocess(operations.diff, (run_path(run_a), run_path(run_b), fold, trial), Display())


def replay(
    run: Run,
    *,
    fold: FoldLabel | None = None,
    data: Any = None,
    trial: TrialChoice = None,
    threads: int | None = None,
    gpus: Gpus = None,
    set: Mapping[str, Any] | None = None,
    expect: str | None = None,
    progress: bool = True,
) -> Replay:
    """Train a run's finished folds again, with the code in its folder, and compare every epoch.

    `data` is the data's new path, or the arrays that were given to `train`. Objects go in `set`, as in
    `set={"model": Net}`.

    >>> import parallel_trainer as pt
    >>> run = pt.train(model="mlp", set={"train.epochs": 1})
    >>> replayed = pt.replay(run, threads=2)
    >>> replayed.ok, replayed.fingerprint == run.fingerprint
    (True, True)
    """
    request = model_request(run, fold, trial, 1, {**(set or {}), **({} if data is None else {"data": data})})
    arguments = replay_arguments(request, threads, gpus, expect)
    with showing(progress) as emit:
        return call_in_subprocess(operations.replay, arguments, emit)


def _request(run: Run, trial: TrialChoice, options: AssessOptions) -> AssessRequest:
    if unknown := options.keys() - AssessOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    by = options.get("by", ())
    return AssessRequest(
        model_request(run, None, trial, 1, options.get("set"), runs_foreign_code=options.get("run_code", False)),
        options.get("metric"),
        named_baselines(options.get("baselines")),
        Adjusting(options.get("threshold"), options.get("calibrate", False), options.get("coverage")),
        (by,) if isinstance(by, str) else tuple(by),
        options.get("importance"),
        options.get("per_group", False),
        options.get("permutations", 0),
    )

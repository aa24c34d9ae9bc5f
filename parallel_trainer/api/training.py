"""The public functions that train: from a first config, through folds and sweeps, to a check of the promise."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from parallel_trainer import operations
from parallel_trainer.api.arguments import (
    ConfigLike,
    ExperimentOptions,
    Run,
    experiment_request,
    run_path,
    showing,
)
from parallel_trainer.api.objects import PathLike
from parallel_trainer.interface.audit import Verification
from parallel_trainer.interface.events import Callback, wants_model
from parallel_trainer.interface.requests import (
    FoldLabel,
    checked_counts,
    checked_fingerprint,
)
from parallel_trainer.interface.results import RunResult, unexpected
from parallel_trainer.processes.fresh_interpreter import call_in_process, call_in_subprocess
from parallel_trainer.support.errors import TrainingError
from parallel_trainer.terminal import Display


class TrainOptions(ExperimentOptions, total=False):
    """What `train` and `sweep` both take."""

    threads: int | None
    out: PathLike | None
    fresh: bool
    reuse: Run | Iterable[Run]
    """Runs, or folders of runs, to take folds from."""
    debug: bool
    """Train in the caller's own process, where a debugger can follow."""
    accept_platform: bool
    callbacks: Iterable[Callback]
    """Called with an `Event` after each epoch and fold, in the caller's process. `f(event, model)` gets a copy."""
    expect: str | None
    """A fingerprint, or its first digits. Any other result raises `TrainingError`."""


def init(
    data: PathLike,
    *,
    target: str | int | Sequence[str | int] = (),
    output: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
) -> Path:
    """Write a working config for the data, and return its path. Without `target`, a guess is made and printed.

    >>> import parallel_trainer as pt
    >>> from sklearn.datasets import load_iris
    >>> load_iris(as_frame=True).frame.to_csv("iris.csv", index=False)
    >>> config = pt.init("iris.csv", target="target")
    >>> pt.train(config, set={"train.epochs": 1}).ok
    True
    """
    targets = [str(name) for name in ([target] if isinstance(target, str | int) else target)]
    arguments = Path(data), targets, Path(output) if output else None, dict(set or {})
    return call_in_subprocess(operations.init, arguments, Display())


def train(config: ConfigLike = None, *, fold: FoldLabel = 1, **options: Unpack[TrainOptions]) -> RunResult:
    """Train one fold, or continue it. Raises `InputError` for bad input, and `TrainingError` if it fails.

    `config` is a YAML file or a dict, in which parts may be Python objects. With neither `config` nor `data`,
    the built-in digits experiment runs.

    >>> import parallel_trainer as pt
    >>> from sklearn.datasets import load_iris
    >>> from torch import nn
    >>> result = pt.train({"train": {"epochs": 2}}, model=nn.Linear(4, 3), data=load_iris(return_X_y=True), fold=3)
    >>> fold = result.folds[0]
    >>> fold.fold, fold.epochs, sorted(fold.metrics)
    (3, 2, ['accuracy', 'loss'])
    """
    return _train(config, options, sweep=False, folds=[fold])


def sweep(
    config: ConfigLike = None,
    *,
    folds: Iterable[int] | None = None,
    scheduler: Any = None,
    **options: Unpack[TrainOptions],
) -> RunResult:
    """Train every fold of every trial. A failed fold does not raise: see `RunResult.ok`.

    `scheduler` is a Dask scheduler's address or file, or a Dask cluster or client.

    >>> import parallel_trainer as pt
    >>> from sklearn.datasets import load_iris
    >>> config = {"split": {"folds": 2}, "train": {"epochs": 2}, "grid": {"optimizer.lr": [1e-5, 1e-2]}}
    >>> result = pt.sweep(config, model="mlp", data=load_iris(return_X_y=True))
    >>> len(result.folds), result.ranking[0].settings
    (4, {'optimizer.lr': 0.01})
    """
    security = getattr(scheduler, "security", None)
    scheduler = getattr(scheduler, "scheduler_address", None) or getattr(scheduler, "scheduler", scheduler)
    address = None if scheduler is None else str(getattr(scheduler, "address", scheduler))
    numbers = None if folds is None else [int(fold) for fold in folds]
    return _train(config, options, sweep=True, folds=numbers, scheduler=address, security=security)


def verify(
    config: ConfigLike = None,
    *,
    fold: FoldLabel = 1,
    threads: Iterable[int] | int | None = None,
    full: bool = False,
    **options: Unpack[ExperimentOptions],
) -> Verification:
    """Train a fold on each number of workers in `threads`, again, with one killed, and with a resume; and compare.

    A difference does not raise: see the result's `ok` and `cause`.

    >>> import parallel_trainer as pt
    >>> pt.verify(model="mlp", threads=[1, 2], set={"train.epochs": 1}).ok
    True
    """
    counts = checked_counts([threads] if isinstance(threads, int) else threads)
    request = experiment_request(config, options, ExperimentOptions, folds=[fold], sweep=False, threads=None)
    with showing(options.get("progress", True)) as emit:
        return call_in_subprocess(operations.verify, (request, counts, full), emit)


def _train(config: ConfigLike, options: TrainOptions, **choices: Any) -> RunResult:
    expected = checked_fingerprint(options.get("expect"))
    out, reuse, callbacks = options.get("out"), options.get("reuse") or (), list(options.get("callbacks", ()))
    request = experiment_request(
        config,
        options,
        TrainOptions,
        threads=options.get("threads"),
        out=Path(out) if out else None,
        fresh=options.get("fresh", False),
        reuse=list(map(run_path, [reuse] if isinstance(reuse, str | os.PathLike | RunResult) else reuse)),
        debug=options.get("debug", False),
        accept_platform=options.get("accept_platform", False),
        caller_wants_models=any(map(wants_model, callbacks)),
        **choices,
    )
    call: Callable[..., RunResult]
    call = call_in_process if request.debug else call_in_subprocess
    with showing(options.get("progress", True), callbacks) as emit:
        result = call(operations.train, (request,), emit)
    if not request.sweep and not result.ok:
        raise TrainingError(result.folds[0].error)
    complaint = unexpected(result.fingerprint, expected)
    if complaint:
        raise TrainingError(f"{result.run}: {complaint}")
    return result

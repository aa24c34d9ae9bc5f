"""`train` and `sweep`, as functions."""

import functools
import os
from collections.abc import Callable, Iterable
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
from parallel_trainer.interface.events import Callback, wants_model
from parallel_trainer.interface.requests import (
    FoldLabel,
    checked_fingerprint,
)
from parallel_trainer.interface.results import RunResult, unexpected
from parallel_trainer.processes.fresh_interpreter import call_in_process, call_in_subprocess
from parallel_trainer.support.errors import TrainingError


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


def train(config: ConfigLike = None, *, fold: FoldLabel = 1, **options: Unpack[TrainOptions]) -> RunResult:
    """Train one fold, or continue it. Raises `InputError` for bad input, and `TrainingError` if it fails.

    `config` is a YAML file or a dict, in which parts may be Python objects. With neither `config` nor `data`,
    the built-in digits experiment runs.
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
    """
    security = getattr(scheduler, "security", None)
    scheduler = getattr(scheduler, "scheduler_address", None) or getattr(scheduler, "scheduler", scheduler)
    address = None if scheduler is None else str(getattr(scheduler, "address", scheduler))
    numbers = None if folds is None else [int(fold) for fold in folds]
    return _train(config, options, sweep=True, folds=numbers, scheduler=address, security=security)


def _train(config: ConfigLike, options: TrainOptions, **choices: Any) -> RunResult:
    expected = checked_fingerprint(options.get("expect"))
    reuse, callbacks = options.get("reuse") or (), list(options.get("callbacks", ()))
    request = experiment_request(
        config,
        options,
        TrainOptions,
        threads=options.get("threads"),
        out=Path(out) if (out := options.get("out")) else None,
        fresh=options.get("fresh", False),
        reuse=list(map(run_path, [reuse] if isinstance(reuse, str | os.PathLike | RunResult) else reuse)),
        debug=options.get("debug", False),
        accept_platform=options.get("accept_platform", False),
        caller_wants_models=any(map(wants_model, callbacks)),
        **choices,
    )
    call: Callable[..., RunResult]
    call = call_in_process if request.debug else functools.partial(call_in_subprocess, portable=request.portable)
    with showing(options.get("progress", True), callbacks) as emit:
        result = call(operations.train, (request,), emit)
    if not request.sweep and not result.ok:
        raise TrainingError(result.folds[0].error)
    if complaint := unexpected(result.fingerprint, expected):
        raise TrainingError(f"{result.run}: {complaint}")
    return result

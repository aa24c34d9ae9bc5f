"""The public functions that check the promise. A difference does not raise: see each result's `ok`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from parallel_trainer import operations
from parallel_trainer.api.arguments import (
    ConfigLike,
    ExperimentOptions,
    Gpus,
    Run,
    experiment_request,
    model_request,
    run_path,
    showing,
)
from parallel_trainer.audit.findings import Difference, Replay, Verification
from parallel_trainer.interface.requests import FoldLabel, TrialChoice, checked_counts, replay_arguments
from parallel_trainer.processes.fresh_interpreter import call_in_subprocess
from parallel_trainer.terminal.progress import Display


def verify(
    config: ConfigLike = None,
    *,
    fold: FoldLabel = 1,
    threads: Iterable[int] | int | None = None,
    full: bool = False,
    **options: Unpack[ExperimentOptions],
) -> Verification:
    """Train a fold on each number of workers in `threads`, again, with one killed, and with a resume; and compare."""
    counts = checked_counts([threads] if isinstance(threads, int) else threads)
    request = experiment_request(config, options, ExperimentOptions, folds=[fold], sweep=False, threads=None)
    with showing(options.get("progress", True)) as emit:
        return call_in_subprocess(operations.verify, (request, counts, full), emit, portable=request.portable)


def diff(run_a: Run, run_b: Run, *, fold: FoldLabel | None = None, trial: TrialChoice = None) -> Difference:
    """Say what differs between two runs, and where their results part."""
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
    """
    request = model_request(run, fold, trial, 1, {**(set or {}), **({} if data is None else {"data": data})})
    arguments = replay_arguments(request, threads, gpus, expect)
    with showing(progress) as emit:
        return call_in_subprocess(operations.replay, arguments, emit, portable=request.portable)

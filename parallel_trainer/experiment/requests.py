"""What a command asks for. Importing this module is cheap, so that a mistake never waits for torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from parallel_trainer.config.loading import CheckedConfig
from parallel_trainer.environment import usable_cpus
from parallel_trainer.errors import InputError

MAX_THREADS = 1024

FoldLabel = int | Literal["all"]


@dataclass(frozen=True)
class TrainRequest:
    config: CheckedConfig
    folds: Sequence[FoldLabel] | None  # None: every fold, and the nested folds within them
    trials: Sequence[int]
    threads: int
    out: Path | None = None
    fresh: bool = False
    debug: bool = False
    accept_platform: bool = False
    sweep: bool = False
    objects: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelRequest:
    """Picks saved models from a run folder."""

    run: Path
    fold: FoldLabel | None = None  # None: every finished fold
    trial: int | None = None
    threads: int = 1
    overrides: Mapping[str, Any] = field(default_factory=dict)
    objects: Mapping[str, Any] = field(default_factory=dict)


def checked_threads(threads: int | None) -> int:
    if threads is None:
        return min(usable_cpus(), MAX_THREADS)
    if type(threads) is not int or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"--threads is {threads}, but must be from 1 to {MAX_THREADS}.")
    return threads


def pick_trial(trial: int | None, count: int) -> int:
    if trial is None and count > 1:
        raise InputError(f"There are {count} trials. Pick one with --trial, from 1 to {count}.")
    if trial is not None and not 1 <= trial <= count:
        raise InputError(f"There is no trial {trial}: trials are numbered 1 to {count}.")
    return trial or 1


def train_request(
    config: CheckedConfig, *, sweep: bool, trial: int | None, threads: int | None, **options: Any
) -> TrainRequest:
    count = len(config.trials)
    trials = list(range(1, count + 1)) if sweep and trial is None else [pick_trial(trial, count)]
    return TrainRequest(config, trials=trials, threads=checked_threads(threads), sweep=sweep, **options)

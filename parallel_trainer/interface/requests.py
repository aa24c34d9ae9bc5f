"""What a command asks for. Importing this module is cheap, so that a mistake never waits for torch."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypeVar

from parallel_trainer.config.loading import CheckedConfig
from parallel_trainer.support.environment import launched_ranks
from parallel_trainer.support.errors import InputError

MAX_THREADS = 1024

FoldLabel = int | Literal["all"]
TrialChoice = int | Literal["best", "ensemble"] | None
GpuChoice = Sequence[int] | Literal["all"] | None

Threads = TypeVar("Threads", int, int | None)

_MOST_LISTED, _MOST_PERMUTATIONS = 1_000_000, 100_000
ExportFormat = Literal["torch", "onnx", "huggingface"]


@dataclass(frozen=True)
class TrainRequest:
    config: CheckedConfig
    folds: Sequence[FoldLabel] | None  # None: every fold, and the nested folds within them
    trial: TrialChoice  # None: all of them
    threads: int | None  # None: one for each GPU, or else for each CPU
    out: Path | None = None
    fresh: bool = False
    reuse: Sequence[Path] = ()  # run folders, or folders of them
    debug: bool = False
    accept_platform: bool = False
    sweep: bool = False
    objects: Mapping[str, Any] = field(default_factory=dict)
    gpus: GpuChoice = None
    scheduler: str | None = None
    security: Any = None  # the TLS settings of a Dask cluster or client
    caller_wants_models: bool = False  # for a callback that was given to the API

    @property
    def portable(self) -> bool:
        return self.config.trials[0].train.portable

    @property
    def searches(self) -> bool:
        """Whether scores will decide what this command trains."""
        return self.trial is None and self.config.sweep.is_adaptive


@dataclass(frozen=True)
class ModelRequest:
    """Picks saved models from a run folder."""

    run: Path
    fold: FoldLabel | None = None  # None: every finished fold
    trial: TrialChoice = None
    threads: int | None = 1  # None: one for each GPU, or else for each CPU
    overrides: Mapping[str, Any] = field(default_factory=dict)
    objects: Mapping[str, Any] = field(default_factory=dict)
    gpus: GpuChoice = None
    accept_platform: bool = False  # though a package or a file that the user's code needs has changed
    runs_foreign_code: bool = True  # that of a folder which was not trained here


@dataclass(frozen=True)
class Adjusting:
    """What is to be fitted on held-out rows, and done to predictions last."""

    threshold: str | float | None = None
    calibrate: bool = False
    coverage: float | None = None

    def __post_init__(self) -> None:
        if self.coverage is not None and not (isinstance(self.coverage, Real) and 0 < self.coverage < 1):
            raise InputError(f"--coverage is {self.coverage}, but must lie between 0 and 1, as 0.9 does.")

    @property
    def is_fitted(self) -> bool:
        """A threshold that is a plain number is not."""
        return bool(self.calibrate or self.coverage or re.match(r"\s*[A-Za-z]", str(self.threshold or "")))

    def __str__(self) -> str:
        given = {"--calibrate": self.calibrate, "--threshold": self.threshold is not None, "--coverage": self.coverage}
        return " with ".join(flag for flag, value in given.items() if value)


@dataclass(frozen=True)
class AssessRequest:
    models: ModelRequest  # without a trial, a search is assessed as a whole
    metric: str | None = None
    baselines: Mapping[str, Any] | None = None  # by name: a name, a path or an estimator. None: those that are quick
    adjusting: Adjusting = Adjusting()
    by: Sequence[str] = ()
    importance: bool | None = None  # None: if it is quick
    per_group: bool = False
    permutations: int = 0

    def __post_init__(self) -> None:
        if not (isinstance(self.permutations, Integral) and 0 <= self.permutations <= _MOST_PERMUTATIONS):
            raise InputError(f"--permutations is {self.permutations}, but must be from 0 to {_MOST_PERMUTATIONS:,}.")

    @property
    def asks_for_more(self) -> bool:
        """Whether it names any part of an assessment. To switch one off is not to ask for it."""
        named = self.metric, self.baselines, self.by, self.importance, self.per_group, self.permutations
        return any(named) or self.adjusting != Adjusting() or self.models.trial == "ensemble"


def named_baselines(given: Any) -> dict[str, Any] | None:
    """Take names, paths and estimators: one, a list, a mapping, or text with commas."""
    if given is None or isinstance(given, Mapping):
        return None if given is None else dict(given)
    listed = given if isinstance(given, list | tuple) else given.split(",") if isinstance(given, str) else [given]
    named: dict[str, Any] = {}
    for own in (own.strip() if isinstance(own, str) else own for own in listed):
        own = str(own) if isinstance(own, Path) else own
        name = own.rpartition(":")[2] if isinstance(own, str) else getattr(own, "__name__", type(own).__name__)
        if name != "none":
            named[f"{name} {len(named) + 1}" if name in named or name in ("network", "model") else name] = own
    return named


def checked_threads(threads: Threads) -> Threads:
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
        raise InputError(f"--threads is {threads}, but must be from 1 to {MAX_THREADS}.")
    return threads


def checked_counts(counts: Iterable[int] | None) -> list[int]:
    """Return the worker counts that `verify` tries."""
    return list(dict.fromkeys(map(checked_threads, counts or ()))) or [1, 2, 3]


def checked_fingerprint(text: str | None) -> str | None:
    if text is not None and not re.fullmatch("[0-9a-f]{8,64}", str(text).lower()):
        raise InputError(f'--expect is "{text}". Give a fingerprint, or at least its first 8 hexadecimal digits.')
    return text and text.lower()


def checked_gpus(gpus: Iterable[int] | int | str | None) -> GpuChoice:
    if gpus is None or (isinstance(gpus, str) and gpus == "all"):
        return None if gpus is None else "all"
    text = str(gpus) if isinstance(gpus, str) or not isinstance(gpus, Iterable) else ",".join(map(str, gpus))
    try:
        numbers = number_list(text)
    except ValueError:
        raise InputError(f'--gpus is "{text}". Give GPU numbers from 0, such as 0,1 or 0-3, or "all".') from None
    if len(set(numbers)) < len(numbers):
        raise InputError(f"--gpus {text} names a GPU twice. To put several workers on one, raise --threads.")
    return numbers


def number_list(text: str) -> list[int]:
    """Parse "1-3,5"."""
    numbers: list[int] = []
    for piece in text.split(","):
        first, dash, last = (part.strip() for part in piece.partition("-"))
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and 0 <= int(last) - int(first) < _MOST_LISTED):
            raise ValueError(f'"{text}" is not a list of numbers and rising ranges, such as 1-3,5.')
        numbers += range(int(first), int(last) + 1)
    return numbers


def pick_trial(trial: int | str | None, count: int) -> int:
    if trial == "ensemble":
        raise InputError("An ensemble is several trials, and this command takes one. Give --trial a number, or best.")
    if trial is None and count > 1:
        raise InputError(f"There are {count} trials. Pick one with --trial, from 1 to {count}, or best.")
    if trial is not None and not (isinstance(trial, Integral) and 1 <= trial <= count):
        raise InputError(f"There is no trial {trial}: trials are numbered 1 to {count}.")
    return int(trial or 1)


def train_request(
    config: CheckedConfig, *, sweep: bool, trial: TrialChoice, threads: int | None, gpus: Any = None, **options: Any
) -> TrainRequest:
    check_portable(config, on_gpus=gpus is not None)
    if trial is None and not sweep:
        trial = pick_trial(None, config.sweep.count)
    elif trial not in (None, "best", "ensemble") and not config.sweep.tpe:  # TPE's trials are in its run folder
        trial = pick_trial(trial, config.sweep.count)
    if trial is None and config.sweep.is_adaptive and options.get("folds") is not None:
        raise InputError("This search ranks its trials by all their folds. Leave --folds out, or add --trial.")
    if options.get("fresh") and options.get("reuse"):
        raise InputError("--fresh trains everything again, so it cannot go with --reuse. Give one of them.")
    for path in options.get("reuse", ()):
        if not path.is_dir():
            raise InputError(f"--reuse {path} is not a folder. Give a run folder, or the folder that holds several.")
    if options.get("scheduler") is not None:
        if options.get("debug") or launched_ranks()[1] > 1:
            raise InputError(
                "--scheduler trains on the cluster's workers, so it goes with neither --debug nor torchrun."
            )
        threads = 1 if threads is None and gpus is None else threads  # a Dask worker has a task for each core
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":  # the first attempt has made the fresh folder
        options["fresh"] = False
    return TrainRequest(
        config, trial=trial, threads=checked_threads(threads), sweep=sweep, gpus=checked_gpus(gpus), **options
    )


def replay_arguments(
    request: ModelRequest, threads: int | None, gpus: Any, expect: str | None
) -> tuple[ModelRequest, int | None, GpuChoice, str | None]:
    return request, checked_threads(threads), checked_gpus(gpus), checked_fingerprint(expect)


def check_portable(config: CheckedConfig, *, on_gpus: bool) -> None:
    trials = [*config.trials, *map(config.config_of, config.sweep.extreme_points())]
    if not any(trial.train.portable for trial in trials):
        return
    if not all(trial.train.portable for trial in trials):
        message = "train.portable holds for a whole process, so it cannot vary. Run one sweep for each value."
    elif on_gpus:
        message = "train.portable has not been tried on a GPU. Remove it, or leave --gpus out."
    elif any(trial.train.precision != "float32" for trial in trials):
        message = "train.portable computes in float32. Remove it, or train.precision."
    elif any(trial.optimizer.name == "cg" for trial in trials):
        message = "The optimizer cg is SciPy's, whose bits follow the CPU. Use lbfgs, or remove train.portable."
    else:
        return
    raise config.located(InputError(message, "train.portable"))

"""What the public functions share: their options, and how these become requests."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from parallel_trainer.api.objects import Objects, PathLike, config_file, is_frame
from parallel_trainer.config.loading import check_config
from parallel_trainer.interface.events import Callback, Emit, Event, Message, Notice, WithModel, call_back
from parallel_trainer.interface.requests import (
    FoldLabel,
    ModelRequest,
    TrainRequest,
    TrialChoice,
    checked_gpus,
    checked_threads,
    train_request,
)
from parallel_trainer.interface.results import RunResult
from parallel_trainer.terminal import Display

ConfigLike = PathLike | Mapping[str, Any] | None
Run = PathLike | RunResult
Gpus = Iterable[int] | int | str | None

_PARTS = {"model", "fit"}


class ExperimentOptions(TypedDict, total=False):
    """What `train`, `sweep` and `verify` all take."""

    model: str | Callable[..., Any] | Mapping[str, Any]
    """A factory or class, a built-in name, or an `nn.Module` that every fold starts from a copy of.

    It replaces a config's `model` section that has a name, and completes one that has none."""
    fit: Any
    """In place of `model`: your own function of a fold, which returns what predicts; or a scikit-learn estimator."""
    data: Any
    """`(x, y)`, `((x1, x2), y)`, a mapping of named arrays, a DataFrame, a file's path, a `Dataset`, or a pair of
    `Dataset`s to train and to validate on."""
    groups: Any
    """A group label for each row, or the name of such an array."""
    splitter: Any
    """A scikit-learn splitter, or pairs of training and held-out row numbers."""
    set: Mapping[str, Any]
    """Config keys to override, such as `{"train.epochs": 5}`."""
    trial: TrialChoice
    gpus: Gpus
    """GPU numbers, or text such as "0-3" or "all"."""
    progress: bool
    """False shows warnings only."""


def experiment_request(config: ConfigLike, options: ExperimentOptions, known: type, **choices: Any) -> TrainRequest:
    """Check a config with the options that shape it. `known` is the TypedDict that lists all options."""
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; config keys go in `config` or in `set`")
    objects = Objects()
    file = config_file(config, objects, built_in=options.get("data") is None and "fit" not in options)
    overrides = _overrides(options, objects)
    for key in options.keys() & _PARTS:
        section, given = file.document.get(key), overrides[key]
        if isinstance(section, Mapping) and "name" not in section:  # it is about that part
            overrides[key] = {**section, **(given if isinstance(given, Mapping) else {"name": given})}
    checked = check_config(file, overrides)
    return train_request(
        checked, trial=options.get("trial"), gpus=options.get("gpus"), objects=objects.named, **choices
    )


@contextmanager
def showing(loud: bool, callbacks: Sequence[Callback] = ()) -> Iterator[Emit]:
    display = Display()

    def emit(message: Message) -> None:
        if loud or (isinstance(message, Notice) and message.warning):
            display(message)
        if isinstance(message, Event):
            call_back(callbacks, message, display)
        elif isinstance(message, WithModel):
            call_back(callbacks, message.event, display, lambda: pickle.loads(message.model)[0])

    with display:
        yield emit


def _overrides(options: ExperimentOptions, objects: Objects) -> dict[str, Any]:
    overrides = objects.plain({key: value for key, value in options.items() if key in _PARTS})
    groups, splitter = options.get("groups"), options.get("splitter")
    if options.get("data") is not None:
        overrides |= objects.arrays(options["data"], groups)
    elif groups is not None:
        overrides |= objects.plain({"data.groups": groups})
    if splitter is not None:
        splitter = splitter if hasattr(splitter, "split") else list(splitter)
        overrides |= {"split.kind": "given", "split.folds": None, "split.path": objects.add(splitter, "splitter")}
    return overrides | objects.plain(options.get("set", {}))


def model_request(
    run: Run,
    fold: FoldLabel | None,
    trial: TrialChoice,
    threads: int | None,
    settings: Mapping[str, Any] | None,
    gpus: Gpus = None,
    **flags: bool,
) -> ModelRequest:
    objects, settings = Objects(), dict(settings or {})
    overrides = objects.arrays(settings.pop("data")) if "data" in settings else {}
    if is_frame(settings.get("data.path")):
        overrides |= objects.arrays(settings.pop("data.path"))
    overrides |= objects.plain(settings)
    return ModelRequest(
        run_path(run), fold, trial, checked_threads(threads), overrides, objects.named, checked_gpus(gpus), **flags
    )


def run_path(run: Run) -> Path:
    return run.run if isinstance(run, RunResult) else Path(run)

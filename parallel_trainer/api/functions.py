"""The public functions. Each is a command of the same name, with the flags as keyword arguments."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from parallel_trainer.api.objects import Objects, PathLike, config_file, inputs_by_name, new_rows
from parallel_trainer.config.loading import check_config
from parallel_trainer.errors import TrainingError
from parallel_trainer.experiment.bridge import call_elsewhere, call_here
from parallel_trainer.experiment.events import Callback, Emit, Event, Message, Notice, call_back
from parallel_trainer.experiment.outcomes import Comparison, Predictions
from parallel_trainer.experiment.requests import (
    FoldLabel,
    ModelRequest,
    TrainRequest,
    checked_fingerprint,
    checked_threads,
    train_request,
)
from parallel_trainer.experiment.results import RunResult, unexpected
from parallel_trainer.terminal.progress import Display

ConfigLike = PathLike | Mapping[str, Any] | None
Run = PathLike | RunResult
Gpus = Iterable[int] | int | str | None


class ExperimentOptions(TypedDict, total=False):
    """What `train`, `sweep` and `verify` all take."""

    model: str | Callable[..., Any] | Mapping[str, Any]
    """A factory or class, a built-in name, or an `nn.Module` that every fold starts from a copy of."""
    data: Any
    """`(x, y)`, `((x1, x2), y)`, a mapping of named arrays, a DataFrame, a `Dataset`, or a file's path."""
    groups: Any
    """A group label for each row, or the name of such an array."""
    splitter: Any
    """A scikit-learn splitter, or pairs of training and held-out row numbers."""
    set: Mapping[str, Any]
    """Config keys to override, such as `{"train.epochs": 5}`."""
    trial: int | None
    gpus: Gpus
    """GPU numbers, or text such as "0-3" or "all"."""
    progress: bool
    """False shows warnings only."""


class TrainOptions(ExperimentOptions, total=False):
    """What `train` and `sweep` both take."""

    threads: int | None
    out: PathLike | None
    fresh: bool
    debug: bool
    """Train in the caller's own process, where a debugger can follow."""
    accept_platform: bool
    callbacks: Iterable[Callback]
    """Called with an `Event` after each epoch and fold, in the caller's process."""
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
    scheduler = getattr(scheduler, "scheduler_address", None) or getattr(scheduler, "scheduler", scheduler)
    address = None if scheduler is None else str(getattr(scheduler, "address", scheduler))
    numbers = None if folds is None else [int(fold) for fold in folds]
    return _train(config, options, sweep=True, folds=numbers, scheduler=address)


def test(
    run: Run,
    *,
    fold: FoldLabel | None = None,
    epoch: int | Literal["best"] | None = None,
    data: Any = None,
    trial: int | None = None,
    threads: int | None = None,
    set: Mapping[str, Any] | None = None,
) -> RunResult:
    """Score saved models on their held-out rows and the test set, or on `data`: a file, `(x, y)` or a mapping."""
    request = model_request(run, fold, trial, threads, set)
    if isinstance(data, tuple):
        data = (*inputs_by_name(data[0]).values(), *data[1:])
    return call_elsewhere(
        "experiment.testing:test_models", (request, epoch, new_rows(data)), Display(), portable=request.portable
    )


def predict(
    run: Run,
    data: Any,
    *,
    output: PathLike | None = None,
    fold: FoldLabel | None = None,
    trial: int | None = None,
    threads: int | None = None,
    set: Mapping[str, Any] | None = None,
) -> Predictions:
    """Predict `data` (a file, arrays, a DataFrame or a Dataset) with one fold's model or the mean of all."""
    arguments = model_request(run, fold, trial, threads, set), new_rows(data), output and Path(output)
    return call_elsewhere("experiment.prediction:predict_rows", arguments, Display(), portable=arguments[0].portable)


def export(run: Run, output: PathLike, *, fold: FoldLabel | None = None, trial: int | None = None) -> Path:
    """Write weights, preprocessing and a loader that does not need this package. Returns the folder."""
    return call_elsewhere(
        "experiment.export:export_models", (model_request(run, fold, trial, 1, None), Path(output)), Display()
    )


def compare(
    run_a: Run,
    run_b: Run | None = None,
    *,
    trials: tuple[int | None, int | None] = (None, None),
    metric: str | None = None,
) -> Comparison:
    """Test whether two runs, or two `trials` of one run, differ by more than noise."""
    from parallel_trainer.experiment.comparison import compare_runs

    return compare_runs(run_path(run_a), run_path(run_b or run_a), *trials, metric)


def report(run: Run, *, output: PathLike | None = None, trial: int | None = None) -> Path:
    """Write one self-contained HTML page about a run. Returns its path."""
    from parallel_trainer.experiment.report import write_report

    return write_report(run_path(run), Path(output) if output else None, trial)


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it wherever it is imported


def experiment_request(config: ConfigLike, options: ExperimentOptions, known: type, **choices: Any) -> TrainRequest:
    """Check a config with the options that shape it. `known` is the TypedDict that lists all options."""
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; config keys go in `config` or in `set`")
    objects = Objects()
    file = config_file(config, objects, built_in=options.get("data") is None)
    checked = check_config(file, _overrides(options, objects))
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

    with display:
        yield emit


def _train(config: ConfigLike, options: TrainOptions, **choices: Any) -> RunResult:
    expected = checked_fingerprint(options.get("expect"))
    request = experiment_request(
        config,
        options,
        TrainOptions,
        threads=options.get("threads"),
        out=Path(out) if (out := options.get("out")) else None,
        fresh=options.get("fresh", False),
        debug=options.get("debug", False),
        accept_platform=options.get("accept_platform", False),
        **choices,
    )
    call = call_here if request.debug else functools.partial(call_elsewhere, portable=request.portable)
    with showing(options.get("progress", True), list(options.get("callbacks", ()))) as emit:
        result = call("experiment.run:run_experiment", (request,), emit)
    if not request.sweep and not result.ok:
        raise TrainingError(result.folds[0].error)
    if complaint := unexpected(result.fingerprint, expected):
        raise TrainingError(f"{result.run}: {complaint}")
    return result


def _overrides(options: ExperimentOptions, objects: Objects) -> dict[str, Any]:
    overrides = objects.plain({"model": options["model"]}) if "model" in options else {}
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
    run: Run, fold: FoldLabel | None, trial: int | None, threads: int | None, settings: Mapping[str, Any] | None
) -> ModelRequest:
    objects, settings = Objects(), dict(settings or {})
    overrides = objects.arrays(settings.pop("data")) if "data" in settings else {}
    overrides |= objects.plain(settings)
    return ModelRequest(run_path(run), fold, trial, checked_threads(threads), overrides, objects.named)


def run_path(run: Run) -> Path:
    return run.run if isinstance(run, RunResult) else Path(run)

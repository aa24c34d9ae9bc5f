"""The public functions that use a run's saved models: to score them, to predict, and to export them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from parallel_trainer import operations
from parallel_trainer.api.arguments import Gpus, Run, model_request
from parallel_trainer.api.objects import PathLike, inputs_by_name, new_rows
from parallel_trainer.interface.requests import Adjusting, ExportFormat, FoldLabel, TrialChoice
from parallel_trainer.interface.results import Predictions, RunResult
from parallel_trainer.processes.fresh_interpreter import call_in_subprocess
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing
from parallel_trainer.terminal import Display


def test(
    run: Run,
    *,
    fold: FoldLabel | None = None,
    epoch: int | Literal["best"] | None = None,
    data: Any = None,
    trial: TrialChoice = None,
    threads: int | None = None,
    set: Mapping[str, Any] | None = None,
    gpus: Gpus = None,
    accept_platform: bool = False,
) -> RunResult:
    """Score saved models on their held-out rows and the test set, or on `data`: a file, `(x, y)` or a mapping.

    >>> import parallel_trainer as pt
    >>> run = pt.train(model="mlp", set={"train.epochs": 1})
    >>> pt.test(run).folds[0].metrics == run.folds[0].metrics
    True
    """
    request = model_request(run, fold, trial, threads, set, gpus, accept_platform=accept_platform)
    if isinstance(data, tuple):
        data = (*inputs_by_name(data[0]).values(), *data[1:])
    return call_in_subprocess(operations.test, (request, epoch, new_rows(data)), Display())


def predict(
    run: Run,
    data: Any,
    *,
    output: PathLike | None = None,
    fold: FoldLabel | None = None,
    trial: TrialChoice = None,
    threads: int | None = None,
    set: Mapping[str, Any] | None = None,
    gpus: Gpus = None,
    threshold: str | float | None = None,
    calibrate: bool = False,
    coverage: float | None = None,
    accept_platform: bool = False,
) -> Predictions:
    """Predict `data` (a file, arrays, a DataFrame or a Dataset) with one fold's model or the mean of all.

    >>> import parallel_trainer as pt
    >>> from sklearn.datasets import load_iris
    >>> x, y = load_iris(return_X_y=True)
    >>> run = pt.sweep({"split": {"folds": 2}, "train": {"epochs": 1}}, model="mlp", data=(x, y))
    >>> predicted = pt.predict(run, x[:5])
    >>> predicted.predictions.shape, predicted.probabilities.shape
    ((5,), (5, 3))
    """
    request = model_request(run, fold, trial, threads, set, gpus, accept_platform=accept_platform)
    arguments = request, new_rows(data), output and Path(output), Adjusting(threshold, calibrate, coverage)
    return call_in_subprocess(operations.predict, arguments, Display())


def export(
    run: Run,
    output: PathLike,
    *,
    fold: FoldLabel | None = None,
    trial: TrialChoice = None,
    format: ExportFormat = "torch",
    threshold: str | float | None = None,
    calibrate: bool = False,
    coverage: float | None = None,
    set: Mapping[str, Any] | None = None,
    accept_platform: bool = False,
) -> Path:
    """Write the models, their preprocessing and a loader that does not need this package. Returns the folder.

    >>> import parallel_trainer as pt
    >>> run = pt.train(model="mlp", set={"train.epochs": 1})
    >>> folder = pt.export(run, "exported")
    >>> (folder / "load.py").exists(), (folder / "fold-1/weights.safetensors").exists()
    (True, True)
    """
    if format not in get_args(ExportFormat):
        raise InputError(f"format is {format!r}. Choose one of: {listing(get_args(ExportFormat))}.")
    arguments = (
        model_request(run, fold, trial, 1, set, accept_platform=accept_platform),
        Path(output),
        format,
        Adjusting(threshold, calibrate, coverage),
    )
    return call_in_subprocess(operations.export, arguments, Display())


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it wherever it is imported

"""`predict`: one fold's model, or the mean of all, on rows that need no targets."""

import csv
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from parallel_trainer.config.schema import Config
from parallel_trainer.data.formats.open import expand
from parallel_trainer.data.source import Source
from parallel_trainer.inference.new_data import NewRows
from parallel_trainer.inference.saved_models import SavedModels, unscored
from parallel_trainer.inference.threshold import threshold_of
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import ModelRequest
from parallel_trainer.interface.results import Predictions
from parallel_trainer.runtime.estimates import MeanPrediction
from parallel_trainer.storage.files.arrays import write_arrays
from parallel_trainer.storage.files.spreadsheets import write_csv
from parallel_trainer.storage.results.out_of_fold import as_columns, is_of_predictions
from parallel_trainer.storage.run.placement import check_output
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.trial import load_trial
from parallel_trainer.training.loop.evaluate import evaluate
from parallel_trainer.training.passes.metrics import outputs_warning
from parallel_trainer.training.types.shards import Subset


def predict_rows(
    request: ModelRequest, data: NewRows, output: Path | None, goal: str | float | None, emit: Emit
) -> Predictions:
    saved = SavedModels(request, emit)
    if output is not None:
        _check_output(output, [data, *(saved.loader.folder / path for path in _data_paths(saved.config))])
    source = saved.other_rows(data, labelled=False)
    rows = np.arange(source.description.rows)
    arrays = predict_source(saved, source, rows, threshold_of(saved, goal, emit))
    arrays["ids"] = source.description.ids
    if output is not None and output.suffix.lower() == ".csv":
        columns = as_columns({"rows": rows, **arrays}, saved.config.data)
        if columns is None:
            raise InputError("These predictions have too many values per row for CSV. Write them to an .h5 file.")
        write_csv(output, columns)
    elif output is not None:
        write_arrays(output, {"rows": rows, **arrays})
    folds = [model.fold.label for model in saved.models]
    return Predictions(saved.run.path, saved.number, folds, output, len(rows), **arrays, warnings=saved.warnings)


def predict_source(
    saved: SavedModels, source: Source, rows: np.ndarray, threshold: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Return `predictions` and, unless the task is regression, `probabilities` and `classes`."""
    trial = load_trial(saved.number, unscored(saved.config), source, None, saved.loader)
    targets = saved.preprocessing.targets
    mean = MeanPrediction(targets.task, saved.config.model.returns, saved.config.model.class_axis)
    for model, fold, engine in saved.on_engines(trial, saved.models, len(rows)):
        outputs = evaluate(fold, engine, Subset.UNLABELLED, rows, model.epoch).outputs
        mean.add(outputs)
        if warning := outputs_warning(trial.scoring, outputs):
            saved.warn(warning)
    return mean.labelled(targets.classes, targets.shape, threshold)


def _data_paths(config: Config) -> list[str]:
    return [*config.data.paths, *(path for path in [config.split.test] if isinstance(path, str))]


def _check_output(output: Path, inputs: list[NewRows]) -> None:
    if output.suffix.lower() not in (".csv", ".h5", ".hdf5") or output.is_dir():
        raise InputError(f"{output} must be a file whose name ends in .csv, .h5 or .hdf5.")
    if output.resolve() in [path.resolve() for path in expand([path for path in inputs if isinstance(path, Path)])]:
        raise InputError(f"{output} holds the data, which would be lost. Choose another --output.")
    check_output(output, _holds_predictions)


def _holds_predictions(path: Path) -> bool:
    if h5py.is_hdf5(path):
        with h5py.File(path, locking=False) as file:
            return {"rows", "predictions"} <= set(file) <= {"rows", "predictions", "probabilities", "classes", "ids"}
    with path.open(encoding="utf-8-sig", errors="replace") as text:
        return is_of_predictions(next(csv.reader([text.readline(2**16)])))

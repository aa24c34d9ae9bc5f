"""`predict`: one fold's model, or the mean of all, on rows that need no targets."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from parallel_trainer.config.schema import Config
from parallel_trainer.data.formats.open import expand
from parallel_trainer.data.source import Source
from parallel_trainer.inference.adjusting import adjustments_of
from parallel_trainer.inference.new_data import NewRows
from parallel_trainer.inference.saved_models import SavedRun, unscored
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import Adjusting, ModelRequest
from parallel_trainer.interface.results import Predictions
from parallel_trainer.runtime.adjustments import Adjustments
from parallel_trainer.runtime.columns import as_columns, holds_predictions
from parallel_trainer.runtime.mean import MeanPrediction
from parallel_trainer.storage.files.arrays import write_arrays
from parallel_trainer.storage.files.atomic import write_csv
from parallel_trainer.storage.run.placement import check_output
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.trial import load_trial
from parallel_trainer.training.loop.evaluate import evaluate
from parallel_trainer.training.passes.metrics import outputs_warning
from parallel_trainer.training.types.shards import Subset

_ARRAYS = {"rows", "predictions", "probabilities", "classes", "ids", "low", "high", "sets"}


def predict_rows(
    request: ModelRequest, data: NewRows, output: Path | None, adjusting: Adjusting, emit: Emit
) -> Predictions:
    saved = SavedRun(request, emit)
    first = saved.trials[0]
    if output is not None:
        _check_output(output, [data, *(saved.loader.folder / path for path in _data_paths(first.config))])
    sources = [saved.other_rows(data, own, labelled=False) for own in saved.trials]
    rows = np.arange(sources[0].description.rows)
    arrays = predict_sources(saved, sources, rows, adjustments_of(saved, adjusting, emit))
    arrays["ids"] = sources[0].description.ids
    if output is not None and output.suffix.lower() == ".csv":
        columns = as_columns({"rows": rows, **arrays}, first.config.data.target_names, first.config.data.id)
        if columns is None:
            raise InputError("These predictions have too many values per row for CSV. Write them to an .h5 file.")
        write_csv(output, columns)
    elif output is not None:
        write_arrays(output, {"rows": rows, **arrays})
    folds, trials = first.folds, {own.number: own.weight for own in saved.trials}
    return Predictions(
        saved.run.path, first.number, folds, output, len(rows), **arrays, warnings=saved.warnings, trials=trials
    )


def predict_sources(
    saved: SavedRun, sources: list[Source], rows: np.ndarray, adjustments: Adjustments
) -> dict[str, Any]:
    """Return what `adjusted` does. `sources` has the rows as each trial reads them."""
    targets = saved.trials[0].preprocessing.targets
    mean = MeanPrediction(targets.task)
    for own, source in zip(saved.trials, sources, strict=True):
        trial, meaning = load_trial(own.number, unscored(own.config), source, None, saved.loader), own.config.model
        for model, fold, engine in own.on_engines(trial, own.models, lambda model: [rows]):
            outputs = evaluate(fold, engine, Subset.UNLABELLED, rows, model.epoch).outputs
            mean.add(outputs, meaning.returns, meaning.class_axis, own.weight / len(own.models))
            if warning := outputs_warning(trial.scoring, outputs):
                saved.warn(warning)
    return mean.labelled(targets.classes, targets.shape, adjustments)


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
            return {"rows", "predictions"} <= set(file) <= _ARRAYS
    return holds_predictions(path)

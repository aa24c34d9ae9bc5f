"""`predict`: one fold's model, or the mean of all, on rows that need no targets."""

from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.config.schema import Config, Loss
from parallel_trainer.data.files import expand
from parallel_trainer.errors import InputError
from parallel_trainer.experiment.events import Emit
from parallel_trainer.experiment.labelling import as_columns, labelled
from parallel_trainer.experiment.new_rows import NewRows
from parallel_trainer.experiment.outcomes import Predictions
from parallel_trainer.experiment.requests import ModelRequest
from parallel_trainer.experiment.saved_models import SavedModels
from parallel_trainer.objectives.readings import estimates
from parallel_trainer.runs.array_files import write_arrays
from parallel_trainer.runs.csv_file import write_csv
from parallel_trainer.training.evaluation import evaluate
from parallel_trainer.training.trial import load_trial
from parallel_trainer.training.work import Subset

_RAGGED_LAYOUT = ("offsets", "shapes")


def predict_rows(request: ModelRequest, data: NewRows, output: Path | None, emit: Emit) -> Predictions:
    saved = SavedModels(request, emit)
    if output is not None:
        _check_output(output, [data, *(saved.library.folder / path for path in _data_paths(saved.config))])
    source = saved.other_rows(data, labelled=False)
    # No loss or metric is called, so the user's need not be at hand. "model" also says how forward is called.
    loss = saved.config.loss if saved.config.loss and saved.config.loss.name == "model" else Loss(name="mse")
    unscored = saved.config.model_copy(update={"loss": loss, "metrics": []})
    trial = load_trial(saved.number, unscored, source, None, saved.library)
    rows, targets = np.arange(source.description.rows), saved.preprocessing.targets
    total: Any = None
    for model, fold, engine in saved.revive(trial, saved.models, len(rows)):
        outputs = evaluate(fold, engine, Subset.UNLABELLED, rows, model.epoch).outputs
        total = _add(total, outputs if isinstance(outputs, dict) else estimates(outputs, targets.task))
    mean = _divide(total, len(saved.models))
    # Only the user's loss knows what the fields of a dict mean, so they are averaged as they are.
    arrays: dict[str, Any] = {"predictions": mean} if isinstance(mean, dict) else labelled(mean, targets)
    arrays["ids"] = source.description.ids
    if output is not None and output.suffix.lower() == ".csv":
        if (columns := as_columns({"rows": rows, **arrays}, saved.config.data)) is None:
            raise InputError("These predictions have too many values per row for CSV. Write them to an .h5 file.")
        write_csv(output, columns)
    elif output is not None:
        write_arrays(output, {"rows": rows, **arrays})
    folds = [model.fold.label for model in saved.models]
    return Predictions(saved.run.path, saved.number, folds, output, len(rows), **arrays)


def _add(total: Any, more: Any) -> Any:
    if not isinstance(more, dict):
        return more.astype(np.float64) if total is None else total + more
    return {
        key: item if key in _RAGGED_LAYOUT else _add(total and total[key], item)
        for key, item in more.items()
        if item is not None
    }


def _divide(total: Any, count: int) -> Any:
    if not isinstance(total, dict):
        return total / count
    return {key: item if key in _RAGGED_LAYOUT else _divide(item, count) for key, item in total.items()}


def _data_paths(config: Config) -> list[str]:
    return [*config.data.paths, *(path for path in [config.split.test] if isinstance(path, str))]


def _check_output(output: Path, inputs: list[NewRows]) -> None:
    if output.suffix.lower() not in (".csv", ".h5", ".hdf5") or output.is_dir():
        raise InputError(f"{output} must be a file whose name ends in .csv, .h5 or .hdf5.")
    if output.resolve() in [path.resolve() for path in expand([path for path in inputs if isinstance(path, Path)])]:
        raise InputError(f"{output} holds the data, which would be lost. Choose another --output.")

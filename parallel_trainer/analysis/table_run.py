"""Another tool's out-of-fold predictions as a run of their own, for `assess` and `report`.

The table is the data, and its predictions are the inputs of a `fit` that gives them back. So they are scored by the
very code that scores a run.
"""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.config.keys import with_settings
from parallel_trainer.config.loading import ConfigFile, check_config
from parallel_trainer.data.formats.open import open_arrays
from parallel_trainer.fitting.handle import FoldHandle
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.interface.requests import AssessRequest, TrainRequest
from parallel_trainer.runtime.table import Table
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing
from parallel_trainer.sweeps.run import run_experiment

_ROLES = {"weights": "weight", "groups": "group", "id": "id"}


@contextmanager
def as_a_run(request: AssessRequest, emit: Emit) -> Iterator[AssessRequest]:
    """Yield the request as it is if it names a folder, and otherwise one for a temporary run of that table."""
    path = request.models.run
    if not path.is_file():
        yield request
        return
    if request.permutations:
        raise InputError(f"--permutations trains the model again, and {path} has only its predictions.")
    document = with_settings(_config_of(path, request.models.overrides), request.models.overrides)
    config = check_config(ConfigFile(path.stem, Path.cwd(), "", document, str(path)), {})
    with tempfile.TemporaryDirectory() as scratch:
        result = run_experiment(
            TrainRequest(config, None, None, 1, Path(scratch, "run"), debug=True, sweep=True),
            lambda message: emit(message) if isinstance(message, Notice) and message.warning else None,
        )
        if error := next((fold.error for fold in result.folds if fold.error), None):
            raise InputError(error)
        models = replace(request.models, run=result.run, overrides={}, runs_foreign_code=True)
        baselines = {"constant": "constant"} if request.baselines is None else request.baselines
        if others := [name for name, own in baselines.items() if own != "constant" and not Path(str(own)).is_file()]:
            raise InputError(f"{path} has no inputs to fit {listing(others)} on. Give constant, or another such table.")
        yield replace(request, models=models, baselines=baselines, importance=request.importance or False)


def _config_of(path: Path, overrides: Any) -> dict[str, Any]:
    with open_arrays(path, "RUN") as file:
        table = file.table
    if table is None:
        raise InputError(f"{path} is neither a run folder nor a table of predictions.")
    stem = "probability" if _named(table, "probability") else "prediction"
    targets, inputs = overrides.get("data.targets") or _named(table, "target"), _named(table, stem)
    if not (targets and inputs and table.find(overrides.get("split.column", "fold"))):
        raise InputError(
            f"{path} needs the columns fold, target, and probability or prediction; for several classes, a column "
            f"probability_LABEL for each. It has: {listing(table.columns)}. --set data.targets=NAME names the target."
        )
    if (rows := table.find("row")) and len(np.unique(rows.cells)) < table.rows:
        raise InputError(f"{path} has some rows twice, which would count as independent. Keep one seed and repeat.")
    data = {"path": str(path.absolute()), "inputs": inputs, "targets": targets[0] if len(targets) == 1 else targets}
    data |= {key: name for key, name in _ROLES.items() if table.find(name)}
    if any(table.column(name, "RUN").kind != "number" for name in inputs):
        raise InputError(f"{path} has predicted classes only. Add a column probability_LABEL for each class.")
    labels = len(np.unique(table.column(data["targets"], "RUN").cells)) if isinstance(data["targets"], str) else None
    if stem == "prediction" and labels != 2:
        data["task"] = "regression"
    elif labels:
        data["task"] = "classification"
    split = {"column": "fold", "group_duplicates": False}
    return {"data": data, "fit": f"{__name__}:given_predictions", "split": split}


def _named(table: Table, stem: str) -> list[str]:
    return [name for name in table.columns if re.fullmatch(f"{stem}(_.+)?", name, re.IGNORECASE)]


def given_predictions(fold: FoldHandle) -> Callable[[Any], np.ndarray]:
    """A lone column `probability` is that of the second class."""
    columns = list(fold.train.inputs.columns)
    by_label = {name.partition("_")[2].casefold(): name for name in columns}
    names = [by_label.get(str(label).casefold()) for label in fold.classes or ()]
    if len(names) == 2 and len(columns) == 1 and names[0]:
        return lambda table: np.column_stack([table[names[0]], 1 - table[names[0]]])
    if len(names) == 2 and len(columns) == 1 and names[1]:
        return lambda table: np.column_stack([1 - table[names[1]], table[names[1]]])
    if None in names and (len(names) > 2 or len(columns) > 1):
        raise InputError(f"The table needs a column probability_LABEL for each of: {listing(fold.classes or ())}.")
    return lambda table: table[names if names and all(names) else columns].to_numpy(np.float64)

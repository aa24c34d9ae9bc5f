"""`init`: writes a short config that suits the data. The data is loaded with it first, so it is known to work."""

import gc
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.checks.assumptions import summarise_data
from parallel_trainer.config.data import Data
from parallel_trainer.config.keys import with_settings
from parallel_trainer.config.loading import CheckedConfig, ConfigFile, check_config
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.formats.open import open_arrays
from parallel_trainer.data.inputs import Input
from parallel_trainer.data.loading import load_source
from parallel_trainer.data.source import Description
from parallel_trainer.data.splitter import default_kind
from parallel_trainer.experiment.experiment import prepare
from parallel_trainer.experiment.recipe import bag_size
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.quickstart.guess_roles import Roles, giveaways, guess_roles
from parallel_trainer.quickstart.inspect import data_settings, location_of
from parallel_trainer.storage.files.atomic import write_text
from parallel_trainer.support.errors import InputError

_BARE = re.compile(r"(?!(?i:true|false|null)$)([A-Za-z_/]|\.\./)[A-Za-z0-9_./-]*")
_COMMENTS = {
    "data.path": "relative to this file",
    "data.positive": "the class that sensitivity, precision and f1 score",
    "data.exclude": "every other column is an input",
    "data.normalize": "fitted on each fold's training rows",
    "data.normalize_targets": "scores and predictions stay in the data's units",
    "data.images": "height and width",
}
_MOST_EMBEDDED, _FEW_ROWS = 200, 500  # columns; rows
_SEARCH = """\
# For a search, uncomment these lines. Then give `--trial ensemble` to assess, predict and export.
# evaluation: {rank_by: %s}
# grid:
#   model.args.pieces: [32, 2]
#   optimizer: [{lr: 0.01}, {lr: 0.01, weight_decay: 1}, {lr: 0.03, weight_decay: 0.1}]
"""


def write_first_config(
    data: Path, targets: Sequence[str], output: Path | None, overrides: Mapping[str, Any], emit: Emit
) -> Path:
    output = output or Path(f"{re.sub(r'[*?:]', '_', Path(data.absolute().name).stem)}.yaml")
    if targets:
        overrides = {"data.targets": list(targets) if len(targets) > 1 else targets[0], **overrides}
    settings = data_settings(data, overrides)
    roles = _roles(data, settings)
    folder = output.absolute().parent
    keys = {"path": _as_seen_from(data, folder), **roles.settings}

    def checked(document: Mapping[str, Any]) -> CheckedConfig:
        return check_config(ConfigFile(output.stem, folder, "", with_settings(document, overrides)), {})

    gc.collect()
    source = load_source(checked({"data": keys, "model": "mlp"}).trials[0], PartLoader(folder))
    assert isinstance(source, ArraySource)
    document = _design(source, keys, roles)
    gc.collect()  # a table and its columns hold each other
    experiment = prepare(checked(document), {}, roles.warnings.append)
    roles.warnings = list(dict.fromkeys(roles.warnings))
    for name in giveaways(source.inputs[-1], source.description.targets, source.description.labelled):
        roles.warnings.append(
            f'"{name}" alone gives the target away. If it will not be known at prediction, list it in data.exclude.'
        )
    text = _text(with_settings(document, overrides), roles)
    if output.exists() and (output.is_dir() or output.read_bytes() != text.encode()):
        raise InputError(f"{output} exists already, and would be lost. Remove it, or choose another --output.")
    write_text(output, text)
    emit(Notice(summarise_data(experiment.trials[1])))
    for notice in [
        *map(Notice, [*roles.notes, *experiment.splits.notes]),
        *(Notice(warning, True) for warning in roles.warnings),
    ]:
        emit(notice)
    return output


def _roles(data: Path, settings: Data) -> Roles:
    with open_arrays(location_of(data), "data.path", settings) as file:
        return guess_roles(file, settings)


def _design(source: ArraySource, keys: dict[str, Any], roles: Roles) -> dict[str, Any]:
    data, first = source.description, source.inputs[0]
    keys = {**keys, "task": data.targets.task, "normalize": "standard"}
    if data.targets.task == "regression":
        keys["normalize_targets"] = "standard"
    if len(data.targets.classes or ()) == 2 and data.targets.strata is not None:
        rarer = int(np.bincount(data.targets.strata[data.labelled] == 0, minlength=2).argmin() == 0)
        keys["positive"] = (data.targets.classes or ())[
            rarer if data.targets.positive is None else data.targets.positive
        ]
        if data.targets.positive is None:
            roles.notes.append(f"The positive class is taken to be the rarer, {keys['positive']!r} (data.positive).")
    if images := source.found.get("images"):
        shrink = min(1, 64 / max(images.size))
        keys["images"] = {"size": [max(1, round(side * shrink)) for side in images.size]}
    if first.values.dtype.kind == "i" and first.values.ndim == 2 and first.categories is None:
        roles.warnings.append(
            f'"{first.names[0]}" is taken as measurements. If it holds token ids, choose a model with an embedding.'
        )
    shape = keys["images"]["size"] if images else first.values.shape[1:]
    document = {"data": keys, "model": "table", "metrics": _metrics(data), "split": _split(data)}
    if len(source.inputs) > 1 or len(shape) > 1 or math.prod(shape) > _MOST_EMBEDDED:
        document["model"], batch_size, steps = _model(source.inputs, shape, data.rows)
        epochs = min(100, max(round(steps * batch_size / (0.8 * data.rows)), 8))
        if data.rows < _FEW_ROWS:  # whose inner rows are too few for one model to stop in time
            document["split"] = _split(data) | {"bag": bag_size(data, 5)}
        document |= {
            "train": {"epochs": epochs, "batch_size": batch_size},
            "early_stopping": {"patience": max(5, epochs // 3)},
            "evaluation": {"report": "best"},
            "optimizer": {"name": "adamw", "lr": 0.003},
            "schedule": {"name": "cosine", "warmup": 0.05},
        }
    return document


def _model(inputs: list[Input], shape: Sequence[int], rows: int) -> tuple[dict[str, Any], int, int]:
    """Return a model, the size of its batches, and about how many steps it needs."""
    if len(inputs) == 2 and inputs[1].shape == ():  # sequences and their lengths
        return {"name": "lstm"}, 64, 1000
    if len(shape) > 1:
        halvings = math.ceil(math.log2(max(shape) / 7))
        widths = [16, 32, 64, 64, 64, 64][: max(2, halvings)]
        return {"name": "cnn", "args": {"channels": widths, "dropout": 0.25}}, 64, 500
    batch_size = 32 if rows < 2000 else 128 if rows < 100_000 else 512
    return {"name": "mlp", "args": {"hidden": [256, 64], "dropout": 0.1}}, batch_size, 600


def _metrics(data: Description) -> list[str]:
    strata = data.targets.strata
    if strata is None:
        return {"regression": ["rmse", "r2"], "multilabel": ["f1", "accuracy"]}.get(data.targets.task, ["accuracy"])
    counts = np.unique(strata, return_counts=True)[1]
    metrics = ["accuracy"]
    if counts.max() > 3 * counts.min():
        metrics.append("balanced_accuracy")
    if len(counts) == 2:
        metrics.append("roc_auc")
    return [*metrics, "log_loss"]


def _split(data: Description) -> dict[str, Any]:
    strata = data.targets.strata
    if strata is not None and np.unique(strata, return_counts=True)[1].max() < 5:
        strata = None
    units = data.rows if data.groups is None else len(np.unique(data.groups))
    return {"kind": default_kind(strata, data.groups), "folds": max(2, min(5, units))}


def _as_seen_from(data: Path, folder: Path) -> str:
    if isinstance(location_of(data), str):
        return str(data)
    relative = os.path.relpath(data.absolute().parent.resolve() / data.name, folder.resolve())
    return str(data.absolute()) if relative.startswith("../../") or not folder.exists() else relative


def _text(document: Mapping[str, Any], roles: Roles) -> str:
    def line(key: str, value: Any) -> str:
        comment = f"  # {_COMMENTS[key]}" if key in _COMMENTS else ""
        return f"{key.rpartition('.')[2]}: {_flow(value)}{comment}"

    said = [*roles.notes, *(f"Warning: {warning}" for warning in roles.warnings)]
    lines = ["# Written by `parallel-trainer init`. Train it with `parallel-trainer sweep`."]
    lines += ["# " + "".join(c if c.isprintable() else " " for c in sentence) for sentence in said]
    lines += ["data:", *(f"  {line(f'data.{key}', value)}" for key, value in document["data"].items())]
    lines += [line(key, value) for key, value in document.items() if key != "data"]
    offers_search = document["model"] == "table" and not document.keys() & {"search", "grid", "evaluation"}
    ranking = next((name for name in ("log_loss", "rmse") if name in document["metrics"]), "loss")
    return "\n".join([*lines, _SEARCH % ranking if offers_search else ""])


def _flow(value: Any) -> str:
    """Write a value on one line. JSON is YAML, so its quoting is safe for any name."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, str) and _BARE.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())

"""preprocessing.json: what turns raw rows into a fold's inputs, and its outputs into the user's labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.data.preprocessing.scaling import Scaling
from parallel_trainer.data.preprocessing.table_encoding import Encoding
from parallel_trainer.data.source import Scalings
from parallel_trainer.data.targets import Targets
from parallel_trainer.runs.atomic import read_json, write_json
from parallel_trainer.training.fold import Fold

_OF_SEQUENCES = {
    "every",
    "length",
    "step",
    "crop",
    "colours",
    "axes",
    "per_step",
    "truncate",
    "remember",
    "reinitialise_every",
}


@dataclass(frozen=True)
class Preprocessing:
    input_shapes: tuple[tuple[int, ...], ...]
    scalings: Scalings
    targets: Targets

    @property
    def from_table(self) -> bool:
        return any(isinstance(scaling, Encoding) for scaling in self.scalings)


def write_preprocessing(path: Path, fold: Fold) -> None:
    data, description = fold.config.data, fold.trial.source.description
    inputs = [
        {"name": name, "type": kind, **_entry(scaling)}
        for (name, kind), scaling in zip(data.input_types.items(), fold.scalings, strict=False)  # a Dataset has none
    ]
    sequences = fold.config.sequences and fold.config.sequences.model_dump(include=_OF_SEQUENCES)
    if sequences:
        inputs = [{"name": "frames", "type": "float", **_entry(fold.scalings[0])}]
    for entry, keyword in zip(inputs, data.keywords or (), strict=False):
        entry["keyword"] = keyword
    targets = description.targets
    content = {
        "inputs": inputs,
        "input_shapes": description.input_shapes,
        "channels": description.channels,
        "precision": fold.config.train.precision,
        "task": targets.task,
        "classes": targets.classes,
        "target_shape": targets.shape,
        "images": data.images.model_dump(exclude={"folder"}) if data.images.size else None,
        "sequences": {**sequences, "streaming": fold.config.is_streaming} if sequences else None,
        "per_step_outputs": fold.info.per_step_outputs,
        "missing": data.table.missing,
        "target_scaling": _entry(fold.scalings[-1]) if data.normalize_targets != "none" else None,
        "outputs": targets.outputs,
        "ignore_index": targets.ignore_index,
    }
    write_json(path, content)


def read_preprocessing(path: Path) -> Preprocessing:
    content = read_json(path)
    classes = content["classes"] and tuple(content["classes"])
    return Preprocessing(
        tuple(map(tuple, content["input_shapes"])),
        [_scaling(entry) for entry in [*content["inputs"], content.get("target_scaling")] if entry],
        Targets(content["task"], tuple(content["target_shape"]), content["outputs"], classes, content["ignore_index"]),
    )


def _entry(scaling: Scaling | Encoding | None) -> dict[str, Any]:
    if isinstance(scaling, Encoding):
        return {"columns": _columns(scaling), **_entry(scaling.scaling)}
    entry: dict[str, Any] = {"mean": scaling and scaling.mean.tolist(), "std": scaling and scaling.std.tolist()}
    return entry | ({"lengths": scaling.lengths} if scaling and scaling.lengths else {})


def _columns(encoding: Encoding) -> list[dict[str, Any]]:
    fills, seen = iter(encoding.fill.tolist()), iter(encoding.seen.tolist())
    return [
        {"name": name, "categories": labels, "unseen": [label for label in labels if not next(seen)]}
        if (labels := encoding.categories.get(name))
        else {"name": name, "fill": next(fills)}
        for name in encoding.columns
    ]


def _scaling(entry: dict[str, Any]) -> Scaling | Encoding | None:
    mean, columns = entry["mean"], entry.get("columns")
    scaling = None if mean is None else Scaling(np.array(mean), np.array(entry["std"]), entry.get("lengths"))
    if columns is None:
        return scaling
    return Encoding(
        [column["name"] for column in columns],
        {column["name"]: column["categories"] for column in columns if "categories" in column},
        np.array([column["fill"] for column in columns if "fill" in column]),
        scaling,
        np.array([label not in column["unseen"] for column in columns for label in column.get("categories", ())], bool),
    )

"""preprocessing.json: what turns raw rows into a fold's inputs, and its outputs into the user's labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.data.scaling import Scaling
from parallel_trainer.data.source import Scalings
from parallel_trainer.data.targets import Targets
from parallel_trainer.runs.files import read_json, write_json
from parallel_trainer.training.fold import Fold


@dataclass(frozen=True)
class Preprocessing:
    input_shapes: tuple[tuple[int, ...], ...]
    scalings: Scalings
    targets: Targets


def write_preprocessing(path: Path, fold: Fold) -> None:
    data, description = fold.config.data, fold.trial.source.description
    inputs = [
        {"name": name, "type": kind, **_entry(scaling)}
        for (name, kind), scaling in zip(data.input_types.items(), fold.scalings, strict=False)  # a Dataset has none
    ]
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


def _entry(scaling: Scaling | None) -> dict[str, Any]:
    return {"mean": scaling and scaling.mean.tolist(), "std": scaling and scaling.std.tolist()}


def _scaling(entry: dict[str, Any]) -> Scaling | None:
    return None if entry["mean"] is None else Scaling(np.array(entry["mean"]), np.array(entry["std"]))

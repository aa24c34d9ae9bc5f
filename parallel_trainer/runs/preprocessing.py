"""preprocessing.json: what turns raw rows into a fold's inputs, and its outputs into the user's labels."""

from dataclasses import dataclass
from pathlib import Path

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
        {
            "name": name,
            "type": data.input_types[name],
            "mean": scaling and scaling.mean.tolist(),
            "std": scaling and scaling.std.tolist(),
        }
        for name, scaling in zip(data.input_names, fold.scalings, strict=False)  # a Dataset has no scalings
    ]
    targets = description.targets
    content = {
        "inputs": inputs,
        "input_shapes": description.input_shapes,
        "channels": description.channels,
        "precision": fold.config.train.precision,
        "task": targets.task,
        "classes": targets.classes,
        "target_shape": targets.shape,
        "outputs": targets.outputs,
        "ignore_index": targets.ignore_index,
    }
    write_json(path, content)


def read_preprocessing(path: Path) -> Preprocessing:
    content = read_json(path)
    classes = content["classes"] and tuple(content["classes"])
    return Preprocessing(
        tuple(map(tuple, content["input_shapes"])),
        [None if i["mean"] is None else Scaling(np.array(i["mean"]), np.array(i["std"])) for i in content["inputs"]],
        Targets(content["task"], tuple(content["target_shape"]), content["outputs"], classes, content["ignore_index"]),
    )

"""preprocessing.json: what turns raw rows into a fold's inputs, and its outputs into the user's labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.inputs import MAX_CATEGORIES, Input
from parallel_trainer.data.source import Scalings
from parallel_trainer.data.targets import Targets
from parallel_trainer.runtime.preprocessing import as_entry, from_entry, training_range
from parallel_trainer.storage import migrate
from parallel_trainer.storage.files.atomic import read_json, write_json
from parallel_trainer.training.fold.fold import Fold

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
    """`input_shapes` and `inputs` are those of new rows: with `data.preprocess`, what that takes."""

    input_shapes: tuple[tuple[int, ...], ...]
    scalings: Scalings
    targets: Targets
    inputs: list[dict[str, Any]]  # as they are stored
    conventions: dict[str, Any]  # of a training table

    @property
    def from_table(self) -> bool:
        return any("columns" in entry for entry in self.inputs)


def write_preprocessing(path: Path, fold: Fold) -> None:
    data, source, description = fold.config.data, fold.trial.source, fold.trial.source.description
    inputs = [  # a Dataset has none
        {"name": own.names[0], "type": own.type, **as_entry(scaling), "range": _range(own, fold)}
        for own, scaling in zip(source.inputs if isinstance(source, ArraySource) else [], fold.scalings, strict=False)
    ]
    sequences = fold.config.sequences and fold.config.sequences.model_dump(include=_OF_SEQUENCES)
    if sequences:
        inputs = [{"name": "frames", "type": "float", **as_entry(fold.scalings[0])}]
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
        "table": source.conventions if isinstance(source, ArraySource) else {},
        "target_scaling": as_entry(fold.scalings[-1]) if data.normalize_targets != "none" else None,
        "outputs": targets.outputs,
        "ignore_index": targets.ignore_index,
    }
    if data.preprocess and isinstance(source, ArraySource):
        content["before_preprocess"] = _given_input(source.original, fold)
    write_json(path, content)


def _range(own: Input, fold: Fold) -> list[list[float]]:
    return training_range(own.values, fold.rows.train, by_column=own.categories is not None)


def _given_input(source: ArraySource, fold: Fold) -> dict[str, Any]:
    """Return the entry of what `data.preprocess` takes."""
    own, texts = source.inputs[0], fold.config.data.categorical
    entry: dict[str, Any] = {"name": own.names[0], "type": "float", "shape": own.shape}
    if own.categories is None:
        return entry
    ranges = [[0, 0] if name in texts else ends for name, ends in zip(own.names, _range(own, fold), strict=True)]
    columns: list[dict[str, Any]] = [{"name": name, "text": name in texts} for name in own.names]
    for column in (column for column in columns if column["text"]):
        labels = sorted(set(source.given.inputs[column["name"]].dropna())) if source.given else []
        if len(labels) <= min(MAX_CATEGORIES, source.description.rows // 2):  # and so no names or free text
            column["labels"] = labels
    return entry | {"columns": columns, "range": ranges}


def read_preprocessing(path: Path) -> Preprocessing:
    content = migrate.preprocessing(read_json(path))
    classes = content["classes"] and tuple(content["classes"])
    given = content.get("before_preprocess")
    return Preprocessing(
        tuple(map(tuple, [given["shape"]] if given else content["input_shapes"])),
        [from_entry(entry) for entry in [*content["inputs"], content["target_scaling"]] if entry],
        Targets(content["task"], tuple(content["target_shape"]), content["outputs"], classes, content["ignore_index"]),
        [given] if given else content["inputs"],
        content["table"],
    )

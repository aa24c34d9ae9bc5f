"""Data as arrays whose first axis is the row."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from parallel_trainer.config.schema import Config
from parallel_trainer.data.arrays import check_finite, values_digest
from parallel_trainer.data.files import ArrayFile
from parallel_trainer.data.scaling import fit_scaling, infer_channels
from parallel_trainer.data.source import Collate, Description, Scalings
from parallel_trainer.data.targets import Targets, interpret
from parallel_trainer.data.tensors import as_pair
from parallel_trainer.errors import InputError, suggest


class ArraySource:
    """`known` is the task of the data that a model was trained on, when these are other rows for it."""

    def __init__(
        self,
        file: ArrayFile,
        config: Config,
        collate: Collate | None,
        known: Targets | None = None,
        *,
        labelled: bool = True,
    ) -> None:
        data = config.data
        if data.targets in data.input_names:
            raise InputError(f'"{data.targets}" is both an input and the targets. Name another.', "data.inputs")
        self.inputs = [_read_input(file, name, data.preload) for name in data.input_names]
        rows = len(self.inputs[0])
        for name, array in zip(data.input_names, self.inputs, strict=True):
            check_rows(array, name, rows, "data.inputs")
        targets = known
        if labelled or targets is None:
            targets = interpret(read_column(file, data.targets, rows, "data.targets"), config)
        if known is not None:
            targets = replace(known, values=targets.values if labelled else None)
        groups = read_groups(file, data.groups, rows)
        shapes = tuple(array.shape[1:] for array in self.inputs)
        digest = values_digest(*self.inputs, targets.values, groups)
        self.description = Description(
            rows, shapes, data.channels or infer_channels(shapes[0]), targets, groups, digest
        )
        self.slow = any(isinstance(array, np.memmap) for array in self.inputs)
        self.floats = _float_inputs(self.inputs, config)
        self._normalize = data.normalize != "none"
        self._collate = collate

    def fit(self, rows: np.ndarray) -> Scalings:
        return [
            fit_scaling(array, rows, self.description.channels) if self._normalize and is_float else None
            for array, is_float in zip(self.inputs, self.floats, strict=True)
        ]

    def fetch(self, rows: np.ndarray, training: bool, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
        values = self.description.targets.values
        target = np.zeros(len(rows), np.int64) if values is None else values.take(rows, axis=0)
        return [array.take(rows, axis=0) for array in self.inputs], target

    def assemble(
        self, fetched: tuple[list[np.ndarray], np.ndarray], scalings: Scalings, dtype: torch.dtype
    ) -> tuple[object, object]:
        arrays, values = fetched
        # Copied even when the type is right, into memory that torch aligns alike in every process.
        tensors = tuple(
            torch.from_numpy(scaling.apply(array) if scaling else array).to(
                dtype if is_float else torch.int64, copy=True
            )
            for array, scaling, is_float in zip(arrays, scalings, self.floats, strict=True)
        )
        target = torch.from_numpy(values)
        if values.dtype.kind == "f":
            target = target.to(dtype, copy=True)
        if self._collate is None:
            return tensors[0] if len(tensors) == 1 else tensors, target
        items = zip(tensors[0] if len(tensors) == 1 else zip(*tensors, strict=True), target, strict=True)
        return as_pair(self._collate(list(items)), dtype, "data.collate")

    def restore(self, rows: np.ndarray, outputs: Any, targets: Any, scalings: Scalings) -> tuple[Any, Any]:
        return outputs, targets


def read_column(file: ArrayFile, name: str, rows: int, key: str) -> np.ndarray:
    array = file.read(name, key)
    check_rows(array, name, rows, key)
    check_finite(array, name, key)
    return array


def read_labels(file: ArrayFile, name: str, rows: int, key: str) -> np.ndarray:
    array = read_column(file, name, rows, key)
    if array.size != rows:
        raise InputError(f'"{name}" has the shape {array.shape}, but {key} needs one value per row.', key)
    return array.reshape(-1)


def read_groups(file: ArrayFile, name: str | None, rows: int) -> np.ndarray | None:
    return None if name is None else read_labels(file, name, rows, "data.groups")


def check_rows(array: np.ndarray, name: str, rows: int, key: str) -> None:
    if len(array) != rows:
        raise InputError(
            f'"{name}" has {len(array):,} rows, but the inputs have {rows:,}: row {min(len(array), rows)} is '
            "the first without a partner. Every array needs the same rows along its first axis.",
            key,
        )


def _read_input(file: ArrayFile, name: str, preload: bool | None) -> np.ndarray:
    array = file.read(name, "data.inputs", preload=preload)
    if array.dtype.kind == "U":
        raise InputError(f'"{name}" holds text. Encode it as numbers, or use data.dataset.', "data.inputs")
    check_finite(array, name, "data.inputs")
    return array


def _float_inputs(arrays: list[np.ndarray], config: Config) -> list[bool]:
    """Decide which inputs the model gets as floats. Other integers may be token ids or lengths."""
    names, chosen = config.data.input_names, config.data.input_types
    floats = [array.dtype.kind in "fb" or array.dtype == np.uint8 for array in arrays]
    if not any(floats) and (config.model.is_built_in or config.data.normalize != "none"):
        floats[0] = True
    for name, kind in chosen.items():
        if name not in names:
            raise InputError(f'"{name}" is not an input. {suggest(name, names)}', "data.input_types")
        floats[names.index(name)] = kind == "float"
    return floats

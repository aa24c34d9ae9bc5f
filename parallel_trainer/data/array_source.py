"""Data as arrays whose first axis is the row."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from parallel_trainer.config.data import Data
from parallel_trainer.config.schema import Config
from parallel_trainer.data import row_facts
from parallel_trainer.data.arrays import check_finite, values_digest
from parallel_trainer.data.files import ArrayFile
from parallel_trainer.data.scaling import fit_scaling, infer_channels
from parallel_trainer.data.source import Collate, Description, Scalings
from parallel_trainer.data.targets import Targets, interpret
from parallel_trainer.data.tensors import as_pair
from parallel_trainer.errors import InputError, suggest

Fetched = tuple[list[np.ndarray], np.ndarray | dict[str, np.ndarray]]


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
        _check_roles(data)
        self.inputs = [_read_input(file, name, data.preload) for name in data.input_names]
        rows = len(self.inputs[0])
        for name, array in zip(data.input_names, self.inputs, strict=True):
            row_facts.check_rows(array, name, rows, "data.inputs")
        self._named_targets: dict[str, np.ndarray] = {}
        targets = self._read_targets(file, config, rows) if labelled else None
        if known is not None:
            targets = replace(known, values=targets.values if targets else None)
        assert targets is not None
        groups = row_facts.read_groups(file, data.groups, rows)
        weights = row_facts.read_weights(file, data.weights, rows)
        shapes = tuple(array.shape[1:] for array in self.inputs)
        # These count only where they are used, so that data without them keeps its digest.
        optional = [weights, *self._named_targets.values()]
        optional += [np.array(names) for names in (data.keywords, list(self._named_targets)) if names]
        digest = values_digest(*self.inputs, targets.values, groups, *(a for a in optional if a is not None))
        channels, ids = data.channels or infer_channels(shapes[0]), row_facts.read_ids(file, data.id, rows)
        self.description = Description(rows, shapes, channels, targets, groups, digest, weights, ids)
        self.slow = any(isinstance(array, np.memmap) for array in self.inputs)
        self.floats = _float_inputs(self.inputs, config)
        self._normalize = data.normalize != "none"
        self._scale_targets = data.normalize_targets != "none"
        self._keywords = data.keywords
        self._collate = collate

    def fit(self, rows: np.ndarray) -> Scalings:
        scalings = [
            fit_scaling(array, rows, self.description.channels) if self._normalize and is_float else None
            for array, is_float in zip(self.inputs, self.floats, strict=True)
        ]
        if self._scale_targets and (values := self.description.targets.values) is not None:
            scalings.append(fit_scaling(values.reshape(len(values), -1), rows, "first"))
        return scalings

    def fetch(self, rows: np.ndarray, training: bool, seed: int) -> Fetched:
        arrays, values = [array.take(rows, axis=0) for array in self.inputs], self.description.targets.values
        if self._named_targets:
            return arrays, {name: array.take(rows, axis=0) for name, array in self._named_targets.items()}
        return arrays, np.zeros(len(rows), np.int64) if values is None else values.take(rows, axis=0)

    def assemble(self, fetched: Fetched, scalings: Scalings, dtype: torch.dtype) -> tuple[object, object]:
        arrays, values = fetched
        # Copied even when the type is right, into memory that torch aligns alike in every process.
        tensors = tuple(
            torch.from_numpy(scaling.apply(array) if scaling else array).to(
                dtype if is_float else torch.int64, copy=True
            )
            for array, scaling, is_float in zip(arrays, scalings, self.floats, strict=False)
        )
        inputs: Any = tensors[0] if len(tensors) == 1 else tensors
        if self._keywords:
            inputs = dict(zip(self._keywords, tensors, strict=True))
        if isinstance(values, dict):
            target: Any = {name: _target(array, dtype) for name, array in values.items()}
        elif self._scale_targets and values.dtype.kind == "f" and (scaling := scalings[-1]):
            target = _target(scaling.apply(values.reshape(len(values), -1)).reshape(values.shape), dtype)
        else:
            target = _target(values, dtype)
        if self._collate is None:
            return inputs, target
        items = [(_item(inputs, row), _item(target, row)) for row in range(len(tensors[0]))]
        return as_pair(self._collate(items), dtype, "data.collate")

    def restore(self, rows: np.ndarray, outputs: Any, targets: Any, scalings: Scalings) -> tuple[Any, Any]:
        if not self._scale_targets:
            return outputs, targets
        scaling, values = scalings[-1], self.description.targets.values
        assert scaling is not None
        if not isinstance(outputs, np.ndarray) or outputs.size != len(rows) * scaling.mean.size:
            raise InputError(
                "data.normalize_targets needs one output for each target, to bring it back to the data's units. "
                "Set model.output to that tensor, or remove data.normalize_targets.",
                "data.normalize_targets",
            )
        restored = outputs.reshape(len(rows), -1) * scaling.std + scaling.mean
        return restored.reshape(outputs.shape), targets if values is None else values.take(rows, axis=0)

    def _read_targets(self, file: ArrayFile, config: Config, rows: int) -> Targets:
        data = config.data
        if isinstance(data.targets, dict):
            if config.loss is None or config.loss.is_built_in:
                message = "A mapping in data.targets gives the loss a dict. Set loss to a function of your own."
                raise InputError(message, "data.targets")
            self._named_targets = row_facts.read_named_targets(file, data.targets, rows)
            targets = Targets(data.task or "regression", (), 1)
        else:
            targets = interpret(row_facts.read_targets(file, data, rows), config)
        if data.normalize_targets != "none" and (targets.task != "regression" or targets.values is None):
            raise InputError(
                "data.normalize_targets is for one array or matrix of regression targets. "
                "Remove it, or set data.task to regression.",
                "data.normalize_targets",
            )
        return targets


def _target(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    target = torch.from_numpy(values)
    return target.to(dtype, copy=True) if values.dtype.kind == "f" else target


def _item(batch: Any, row: int) -> Any:
    if isinstance(batch, dict):
        return {name: tensor[row] for name, tensor in batch.items()}
    return tuple(tensor[row] for tensor in batch) if isinstance(batch, tuple) else batch[row]


def _check_roles(data: Data) -> None:
    for name in data.input_names:
        if name == data.id or (name in data.target_names and not isinstance(data.targets, dict)):
            role = "the id" if name == data.id else "the targets"
            raise InputError(f'"{name}" is both an input and {role}. Name another.', "data.inputs")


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

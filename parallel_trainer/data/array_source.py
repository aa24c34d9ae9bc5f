"""Data as arrays whose first axis is the row, whether they came from arrays, tables or images."""

import copy
import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from parallel_trainer.config.schema import Config
from parallel_trainer.data import row_metadata
from parallel_trainer.data.formats.cache import FileWatch, fits_in_memory
from parallel_trainer.data.formats.open import ArrayFile
from parallel_trainer.data.given import GivenInputs, given_rows, rows_of, with_rows_of
from parallel_trainer.data.inputs import Input, Inputs
from parallel_trainer.data.row_hashes import SAMPLE_ROWS, RowHashes, hashes_of
from parallel_trainer.data.source import Description, Scalings, values_digest
from parallel_trainer.data.targets import Targets, interpret
from parallel_trainer.runtime.arrays import blocks, is_lost_in_float32
from parallel_trainer.runtime.batches import Assembly, Collate, collated
from parallel_trainer.runtime.preprocessing import Scaling, fit_target_scaling, infer_channels
from parallel_trainer.support.errors import InputError

_MOST_SAMPLED_VALUES = 2**22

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
        takes_given = bool(config.fit or data.preprocess)
        is_as_given = takes_given and not (file.table and file.table.verbatim)  # a folder of images is decoded
        inputs = (GivenInputs if is_as_given else Inputs)(file, config, other_rows=known is not None)
        self.inputs, self.warnings = inputs.each, inputs.warnings
        self.found = inputs.found
        """The keys of `data` whose values followed from the file."""
        self.conventions = file.table.conventions if file.table else {}
        self._watch = FileWatch(file.mapped_files)
        rows = len(self.inputs[0].values)
        self.given = given_rows(file, config, inputs, labelled=labelled) if takes_given else None
        """What `data.preprocess` gets, or else a `fit`."""
        self._original: ArraySource | None = None
        if data.preprocess and len(self.inputs) > 1:
            raise InputError("data.preprocess takes one table or array. Name one in data.inputs.", "data.preprocess")
        self._named_targets: dict[str, np.ndarray] = {}
        self._unlabelled: np.ndarray | None = None
        targets = self._read_targets(file, config, rows, is_new=known is None) if labelled else None
        if known is not None:
            targets = replace(known, values=targets.values if targets else None)
        assert targets is not None
        groups = row_metadata.read_groups(file, data.groups, rows)
        weights = row_metadata.read_weights(file, data.weights, rows)
        shapes = tuple(entry.shape for entry in self.inputs)
        # These count only where they are used, so that data without them keeps its digest.
        optional = [weights, self._unlabelled, *self._named_targets.values(), *(entry.layout for entry in self.inputs)]
        optional += [np.array(names) for names in (inputs.keywords, list(self._named_targets)) if names]
        arrays = [entry.values for entry in self.inputs]
        optional += [np.array(self.given.types)] if self.given else []
        counted_groups = groups if known is None else None  # those of other rows decide nothing
        digest = values_digest(
            *arrays, targets.values, counted_groups, *(array for array in optional if array is not None)
        )
        channels = data.channels or self.found.get("channels") or infer_channels(shapes[0])
        ids = row_metadata.read_ids(file, self.found.get("id", data.id), rows)
        self.description = Description(
            rows,
            shapes,
            channels,
            targets,
            groups,
            digest,
            weights,
            ids,
            unlabelled=self._unlabelled,
            notes=inputs.notes,
            has_targets=labelled,
            group_codes=row_metadata.read_group_codes(file, data.groups),
        )
        mapped = sum(array.nbytes for array in arrays if isinstance(array, np.memmap))
        # A map that the system holds in memory is read faster than a thread could be asked to.
        self.slow = mapped > 0 and (data.preload is False or not fits_in_memory(mapped))
        self._arrays = list(map(np.asarray, arrays))
        self._assembly = Assembly([i.names[0] for i in self.inputs], [i.type for i in self.inputs], inputs.keywords)
        self._gives_labels = not data.encode_labels and _check_labels(targets)
        self._normalize, self._keeps_nan = data.normalize != "none", data.missing == "nan"
        self._scale_targets = data.normalize_targets != "none"
        self._collate = collate
        self.rounds_targets = (
            targets.task == "regression" and not self._scale_targets and is_lost_in_float32(targets.values)
        )

    def check_unchanged(self) -> None:
        self._watch.check()

    @property
    def original(self) -> "ArraySource":
        """The source before `data.preprocess`."""
        return self._original or self

    def with_input(self, values: np.ndarray) -> "ArraySource":
        """Return the same rows, with what `data.preprocess` has made of their inputs."""
        changed, shape = copy.copy(self), values.shape[1:]
        names = [f"x{at}" for at in range(shape[0])] if values.ndim == 2 else ["x"]
        changed._original, changed._arrays, changed.slow = self.original, [values], False  # noqa: SLF001
        changed.inputs = [Input(names, values, "float", {} if values.ndim == 2 else None)]
        changed._assembly = Assembly(names[:1], ["float"], None)  # noqa: SLF001
        changed.given = self.given and self.given._replace(inputs=values)
        is_same = len(shape) == len(self.description.input_shapes[0])
        channels = self.description.channels if is_same else infer_channels(shape)
        changed.description = replace(self.description, input_shapes=(shape,), channels=channels)
        return changed

    def with_targets_of(self, donors: np.ndarray, *, moves_weights: bool) -> "ArraySource":
        """Return the same inputs, each with the target of the row that `donors` names for it."""
        changed, data = copy.copy(self), self.description
        targets = replace(data.targets, values=rows_of(data.targets.values, donors))
        weights = rows_of(data.weights, donors) if moves_weights else data.weights
        changed.description = replace(data, targets=targets, weights=weights)
        changed.given = self.given and self.given._replace(targets=with_rows_of(self.given.targets, donors))
        return changed

    @functools.cached_property
    def row_hashes(self) -> RowHashes:
        if self._original:
            return self._original.row_hashes
        rows, padded = self.description.rows, [entry for entry in self.inputs if entry.lengths is not None]
        inputs = [*(entry for entry in self.inputs if entry.lengths is None), *padded]

        def matrix(own: slice) -> np.ndarray:
            return np.hstack([entry.comparable(own) for entry in inputs])

        width = sum(entry.values[0].size for entry in inputs)
        hashes = [hashes_of(matrix(block), is_padded=bool(padded)) for block in blocks(rows, width)]
        sampled = max(2, min(SAMPLE_ROWS, _MOST_SAMPLED_VALUES // width))
        return RowHashes(np.concatenate(hashes), [matrix(slice(None, None, -(-rows // sampled)))])

    def fit(self, rows: np.ndarray) -> Scalings:
        self._watch.check()
        data, values = self.description, self.description.targets.values
        scalings = [
            entry.fit(rows, data.channels, data.weights, normalize=self._normalize, keeps_nan=self._keeps_nan)
            for entry in self.inputs
        ]
        if self._scale_targets and values is not None:
            weights = None if data.weights is None else data.weights[rows]
            scalings.append(fit_target_scaling(values[rows].reshape(len(rows), -1), weights))
        return scalings

    def fetch(self, rows: np.ndarray, training: bool, seed: int) -> Fetched:
        self._watch.check()  # reading beyond the end of a file that was cut short would be a bus error
        arrays, values = [array.take(rows, axis=0) for array in self._arrays], self.description.targets.values
        if self._named_targets:
            return arrays, {name: array.take(rows, axis=0) for name, array in self._named_targets.items()}
        return arrays, np.zeros(len(rows), np.int64) if values is None else values.take(rows, axis=0)

    def assemble(self, fetched: Fetched, scalings: Scalings, dtype: torch.dtype) -> tuple[object, object]:
        arrays, values = fetched
        inputs = self._assembly.inputs(arrays, scalings, dtype)
        if isinstance(values, dict):
            target: Any = {name: _target(array, dtype) for name, array in values.items()}
        elif self._scale_targets and values.dtype.kind == "f" and (scaling := scalings[-1]):
            target = _target(scaling.apply(values.reshape(len(values), -1)).reshape(values.shape), dtype)
        else:
            target = _target(self.description.targets.labels_of(values) if self._gives_labels else values, dtype)
        if self._collate is None:
            return inputs, target
        return collated(self._collate, (inputs, target), len(arrays[0]), dtype)

    def restore(self, rows: np.ndarray, outputs: Any, targets: Any, scalings: Scalings) -> tuple[Any, Any]:
        values = self.description.targets.values
        if self._gives_labels and values is not None:
            return outputs, values.take(rows, axis=0)
        if not self._scale_targets:
            if self.rounds_targets and values is not None:
                originals = values.take(rows, axis=0)
                return outputs, originals if np.array_equal(
                    originals.astype(np.float32), targets, equal_nan=True
                ) else targets
            return outputs, targets
        scaling = scalings[-1]
        assert isinstance(scaling, Scaling)
        if not isinstance(outputs, np.ndarray) or outputs.size != len(rows) * scaling.mean.size:
            raise InputError(
                "data.normalize_targets needs one output for each target, to bring it back to the data's units. "
                "Set model.output to that tensor, or remove data.normalize_targets.",
                "data.normalize_targets",
            )
        if values is None:
            return scaling.undo(outputs), targets
        # The originals are free of rounding, but a transform or a collate function may have changed the targets.
        originals = values.take(rows, axis=0)
        untouched = np.array_equal(
            scaling.apply(originals.reshape(len(rows), -1)).astype(targets.dtype).flat, targets.flat, equal_nan=True
        )
        return scaling.undo(outputs), originals if untouched else scaling.undo(targets)

    def _read_targets(self, file: ArrayFile, config: Config, rows: int, *, is_new: bool) -> Targets:
        data = config.data
        if not data.targets:
            targets = Targets(data.task or "regression", (), 1)
        elif isinstance(data.targets, dict):
            if config.has_built_in_loss and not (config.loss and config.loss.name == "cosine_embedding"):
                message = "A mapping in data.targets gives the loss a dict."
                raise InputError(f"{message} Use a list, or set loss to a function of your own.", "data.targets")
            self._named_targets = row_metadata.read_named_targets(file, data.targets, rows)
            targets = Targets(data.task or "regression", (), 1)
        else:
            values, self._unlabelled = row_metadata.read_targets(file, config, rows)
            if (
                config.fit
                and self.given
                and values.ndim == 1
                and values.dtype.kind != "U"
                and data.task != "regression"
            ):
                values = _as_given(values, np.asarray(self.given.targets), self._unlabelled)
            targets = interpret(values, config)
            if is_new and not (data.classes or (file.table and file.table.verbatim)):
                _check_classes(targets, config, in_table=file.table is not None)
        if data.normalize_targets != "none" and (targets.task != "regression" or targets.values is None):
            raise InputError(
                "data.normalize_targets is for one array or matrix of regression targets. "
                "Remove it, or set data.task to regression.",
                "data.normalize_targets",
            )
        return targets


def _as_given(values: np.ndarray, given: np.ndarray, unlabelled: np.ndarray | None) -> np.ndarray:
    """A fit sorts the labels that it gets, and as text "10" comes before "2"."""
    first = int(np.setdiff1d(np.arange(len(values)), [] if unlabelled is None else unlabelled)[0])
    if not isinstance(given.flat[first], str):
        return values
    return np.array([own if isinstance(own, str) else given.flat[first] for own in given.flat])


def _check_classes(targets: Targets, config: Config, *, in_table: bool) -> None:
    """Refuse classes that were found in the targets, and may not be meant."""
    name = config.data.target_names[0]
    if variants := row_metadata.spelling_variants(own for own in targets.classes or () if isinstance(own, str)):
        message = f'"{name}" has both {variants}. Spell them alike, or list every class in data.classes.'
        raise InputError(message, "data.targets")
    if in_table and targets.may_be_scores and not (config.data.task or config.loss):
        raise InputError(
            f'The whole numbers of "{name}" may be {targets.outputs} classes, or scores or counts. Set data.task to '
            "classification or to regression.",
            "data.task",
        )


def _check_labels(targets: Targets) -> bool:
    if targets.task != "classification" or targets.shape or any(isinstance(c, str) for c in targets.classes or ()):
        message = "data.encode_labels is for one numeric label in each row. Other targets are always given as they are"
        raise InputError(f"{message}, or as indices if they are text. Remove it.", "data.encode_labels")
    return True


def _target(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    target = torch.from_numpy(values)
    return target.to(dtype, copy=True) if values.dtype.kind == "f" else target

"""Data from the user's map-style `Dataset`. Items are read under the shard's address, never ahead."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import Part
from parallel_trainer.data import row_metadata
from parallel_trainer.data.formats.cache import cache_folder
from parallel_trainer.data.formats.open import ArrayFile
from parallel_trainer.data.item_hashes import ItemHashes, arrays_in, hash_items
from parallel_trainer.data.row_hashes import RowHashes
from parallel_trainer.data.source import Description, Scalings, values_digest
from parallel_trainer.data.targets import Found, Targets, find_targets
from parallel_trainer.parts.loader import PartLoader, check_arguments
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.runtime.arrays import plain
from parallel_trainer.runtime.batches import Collate, stacked, with_target
from parallel_trainer.runtime.calls import takes
from parallel_trainer.runtime.preprocessing import infer_channels
from parallel_trainer.runtime.reseeding import Reseeder
from parallel_trainer.support import user_code
from parallel_trainer.support.errors import InputError, loader_refusal
from parallel_trainer.support.seeds import Purpose, seed_globals

_KEY = "data.dataset"
_SAMPLE_ITEMS = 32


class DatasetSource:
    """`open_table` gives row-aligned targets, groups, weights and ids, which spares reading every item to split.

    `known` is the task of the data that a model was trained on, when these are other rows for it.
    """

    slow = False

    def __init__(
        self,
        loader: PartLoader,
        config: Config,
        open_table: Callable[[], AbstractContextManager[ArrayFile]] | None,
        collate: Collate | None,
        known: Targets | None = None,
        *,
        labelled: bool = True,
    ) -> None:
        assert config.data.dataset is not None
        self._datasets = _build(loader, config.data.dataset, _KEY, for_training=known is None)
        validation, listed = None, [self._datasets[False]]
        if config.data.validation is not None and known is None:
            held_out = _build(loader, config.data.validation, "data.validation", for_training=False)[False]
            listed.append(held_out)
            validation = len(listed[0]) + np.arange(len(held_out))
            self._datasets = {mode: ConcatDataset([own, held_out]) for mode, own in self._datasets.items()}
        self._listed_targets: list[Any] = [getattr(dataset, "targets", None) for dataset in listed]
        self.has_targets = bool(config.data.target_names)
        self._collate, self._labelled = collate, labelled and self.has_targets
        self._reseeders = dict.fromkeys((False, True), Reseeder(self._datasets[False], within=collate))
        if self._datasets[True] is not self._datasets[False]:
            self._reseeders[True] = Reseeder(self._datasets[True], within=collate)
        rows = len(self._datasets[False])
        picked = np.unique(np.linspace(0, rows - 1, _SAMPLE_ITEMS).astype(np.int64))
        sample = [self._item(row) for row in picked]
        inputs, _ = self.assemble(sample[:1], (), torch.float32)
        self._rows, self._cache = rows, _cache_of(config, loader)
        # Only a sample of the items for training, which may differ by their augmentation, or by a file that it reads.
        of_training = (
            [self._item(row, training=True) for row in picked]
            if self._datasets[True] is not self._datasets[False]
            else []
        )
        self._sample_digest, self._is_whole = object_digest([sample, of_training]), known is None
        values = groups = weights = ids = unlabelled = None
        if open_table is not None:
            with open_table() as table:  # only briefly: the dataset may want to open the same file
                if known is None and self._labelled and (config.data.targets != "y" or table.has("y")):
                    values, unlabelled = row_metadata.read_targets(table, config, rows)
                groups = row_metadata.read_groups(table, config.data.groups, rows)
                weights = row_metadata.read_weights(table, config.data.weights, rows)
                ids = row_metadata.read_ids(table, config.data.id, rows)
        if unlabelled is not None:
            message = (
                f"Row {unlabelled[0]} of data.path has no target. Fill it in, or leave its item out of the Dataset."
            )
            raise InputError(message, "data.targets")
        if known is None and not self._labelled:
            known = Targets(config.data.task or "regression", (), 1)
        if known:
            found = Found(known, None)
        else:
            found = self._find_targets(config, rows, dict(zip(picked.tolist(), sample, strict=True)), values)
        targets, values = found.targets, found.values
        self.warnings = [found.warning] if found.warning else []
        shapes = _row_shapes(inputs)
        facts = values_digest(values, groups, *(array for array in (weights, validation) if array is not None))
        self.description = Description(
            rows,
            shapes,
            config.data.channels or infer_channels(shapes[0] if shapes else ()),
            targets,
            groups,
            object_digest([rows, sample, facts]),
            weights,
            ids,
            validation,
            object_digest([self._hashes.items, self._sample_digest]) if self._is_whole else None,
        )

    @functools.cached_property
    def row_hashes(self) -> RowHashes:
        rows = np.unique(np.linspace(0, self._rows - 1, _SAMPLE_ITEMS * 4).astype(np.int64))
        has_equal_rows = len(np.unique(self._hashes.inputs)) < self._rows
        items = [arrays_in(self._parted(row)[0]) for row in (rows if has_equal_rows else ())]
        forms = {tuple(getattr(own, "shape", None) for own in item) for item in items}
        is_regular = len(forms) == 1 and None not in forms.pop()
        sample = [np.reshape(own, (len(rows), -1)) for own in zip(*items, strict=True)] if is_regular else None
        return RowHashes(self._hashes.inputs, sample)

    @functools.cached_property
    def _hashes(self) -> ItemHashes:
        state = self._datasets[False], self._sample_digest, self.has_targets, self._collate is None
        return hash_items(self._parted, self._rows, self._cache, state)

    def _parted(self, row: int) -> tuple[Any, Any]:
        item = self._item(row)
        has_target = self.has_targets and isinstance(item, tuple | list) and len(item) > 1
        return (item[:-1], item[-1]) if has_target else (item, None)

    def dataset(self, *, training: bool) -> Any:
        return self._datasets[training]

    def reseed(self, seed: int) -> None:
        for reseeder in self._reseeders.values():
            reseeder.reseed(seed)

    def check_unchanged(self) -> None:
        """What a Dataset reads is its own affair."""

    def fit(self, rows: np.ndarray) -> Scalings:
        return []

    def fetch(self, rows: np.ndarray, training: bool, seed: int) -> list[Any]:
        dataset = self._datasets[training]
        self._reseeders[training].reseed(seed)
        with user_code.reading_data():
            items = [dataset[row] for row in rows.tolist()]
        if not (self.has_targets or self._collate):
            return [(item, 0) for item in items]
        return items if self._labelled or self._collate else list(map(with_target, items))

    def assemble(self, fetched: list[Any], scalings: Scalings, dtype: torch.dtype) -> tuple[Any, Any]:
        return stacked(fetched, self._collate, dtype)

    def restore(self, rows: np.ndarray, outputs: Any, targets: Any, scalings: Scalings) -> tuple[Any, Any]:
        return outputs, targets

    def _item(self, row: int, *, training: bool = False) -> Any:
        return self.fetch(np.array([row]), training, seed_globals(0, Purpose.DATASET, row))[0]

    def _find_targets(self, config: Config, rows: int, sample: dict[int, Any], listed: np.ndarray | None) -> Found:
        targets = {row: self.assemble([item], (), torch.float32)[1] for row, item in sample.items()}
        if not all(isinstance(target, torch.Tensor) for target in targets.values()):
            return find_targets(config, rows, None, listed, self._read_targets)
        arrays = {row: np.atleast_1d(target.numpy()) for row, target in targets.items()}
        lists = self._listed_targets
        if listed is None and arrays[0].size == 1 and all(isinstance(own, Sized) for own in lists):
            is_whole = sum(map(len, lists)) == rows
            listed = np.concatenate([plain(own, "targets") for own in lists]) if is_whole else None
        return find_targets(config, rows, arrays, listed, self._read_targets)

    def _read_targets(self, rows: Sequence[int]) -> list[np.ndarray]:
        if self._collate is None:
            if self._is_whole and len(self._hashes.targets):
                first = np.asarray(self._item(0)[1])
                return list(self._hashes.targets[list(rows)].astype(first.dtype).reshape(-1, 1, *first.shape))
            return [np.asarray(self._item(row)[1])[None] for row in rows]
        return [np.atleast_1d(np.asarray(self._collate([self._item(row)])[1])) for row in rows]


def _cache_of(config: Config, loader: PartLoader) -> Path | None:
    cache = config.data.cache
    return loader.folder / Path(cache).expanduser() if isinstance(cache, str) else cache_folder() if cache else None


def _build(loader: PartLoader, part: Part, key: str, *, for_training: bool) -> dict[bool, Any]:
    """Return the dataset for training (True) and for evaluation (False)."""
    found = loader.find(part, key)
    if isinstance(found, DataLoader) or (not inspect.isclass(found) and hasattr(found, "__getitem__")):
        datasets = {True: found, False: found}
    else:
        check_arguments(found, part, key, complete=True, supplied="training")
        datasets = {}
        for training in (False, True):
            seed_globals(0, Purpose.DATASET)
            with user_code.reading_data():
                if takes(found, "training") and (for_training or not training):
                    datasets[training] = found(**{**part.args, "training": training})
                else:
                    datasets[training] = datasets[False] if training else found(**part.args)
    for dataset in datasets.values():
        if isinstance(dataset, DataLoader):
            raise loader_refusal(key)
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
            raise InputError(
                f"{part.name} gave a {type(dataset).__name__} without rows to index. Folds need a map-style "
                "Dataset: one with __getitem__, and a __len__ above 0.",
                key,
            )
    if len(datasets[True]) != len(datasets[False]):
        raise InputError(
            f"{part.name} has {len(datasets[True])} rows in training and {len(datasets[False])} in evaluation. "
            "Give the same rows in both modes: the split decides which are held out.",
            key,
        )
    return datasets


def _row_shapes(inputs: Any) -> tuple[tuple[int, ...], ...]:
    values = inputs.values() if isinstance(inputs, Mapping) else inputs if type(inputs) is tuple else [inputs]
    return tuple(tuple(value.shape[1:]) for value in values if isinstance(value, torch.Tensor))

"""Data from the user's map-style `Dataset`. Items are read under the shard's address, never ahead."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import Part
from parallel_trainer.data import row_metadata
from parallel_trainer.data.arrays import plain, values_digest
from parallel_trainer.data.formats.open import ArrayFile
from parallel_trainer.data.preprocessing.scaling import infer_channels
from parallel_trainer.data.source import Collate, Description, Scalings
from parallel_trainer.data.targets import Targets, interpret
from parallel_trainer.data.user_batches import as_pair, reseed
from parallel_trainer.errors import InputError
from parallel_trainer.parts.loader import PartLoader, check_arguments, takes
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.seeds import Purpose, seed_globals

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
        self._datasets = _build(loader, config.data.dataset, for_training=known is None)
        self._collate, self._labelled = collate, labelled
        rows = len(self._datasets[False])
        picked = np.unique(np.linspace(0, rows - 1, _SAMPLE_ITEMS).astype(np.int64))
        sample = [self._item(row) for row in picked]
        inputs, target = self.assemble(sample[:1], (), torch.float32)
        values = groups = weights = ids = None
        if open_table is not None:
            with open_table() as table:  # only briefly: the dataset may want to open the same file
                if known is None and (config.data.targets != "y" or table.has("y")):
                    values = row_metadata.read_targets(table, config.data, rows)
                groups = row_metadata.read_groups(table, config.data.groups, rows)
                weights = row_metadata.read_weights(table, config.data.weights, rows)
                ids = row_metadata.read_ids(table, config.data.id, rows)
        if values is None and known is None:
            values = self._all_targets(rows, target)
        targets = known or _interpret(values, target, config)
        shapes = _row_shapes(inputs)
        facts = values_digest(values, groups, *([] if weights is None else [weights]))
        self.description = Description(
            rows,
            shapes,
            config.data.channels or infer_channels(shapes[0] if shapes else ()),
            targets,
            groups,
            object_digest([rows, sample, facts]),
            weights,
            ids,
        )

    def fit(self, rows: np.ndarray) -> Scalings:
        return []

    def fetch(self, rows: np.ndarray, training: bool, seed: int) -> list[Any]:
        dataset = self._datasets[training]
        reseed(dataset, seed)
        items = [dataset[row] for row in rows.tolist()]
        return items if self._labelled or self._collate else list(map(_with_target, items))

    def assemble(self, fetched: list[Any], scalings: Scalings, dtype: torch.dtype) -> tuple[Any, Any]:
        if self._collate is not None:
            return as_pair(self._collate(fetched), dtype, "data.collate")
        try:
            inputs, target = as_pair(default_collate(fetched), dtype, _KEY)
        except (TypeError, RuntimeError) as error:
            raise InputError(f"The dataset's items cannot be stacked: {error}\nSet data.collate.", _KEY) from None
        return tuple(inputs) if isinstance(fetched[0][0], tuple) else inputs, target

    def restore(self, rows: np.ndarray, outputs: Any, targets: Any, scalings: Scalings) -> tuple[Any, Any]:
        return outputs, targets

    def _item(self, row: int) -> Any:
        return self.fetch(np.array([row]), False, seed_globals(0, Purpose.DATASET, row))[0]

    def _all_targets(self, rows: int, first: Any) -> np.ndarray | None:
        if not isinstance(first, torch.Tensor) or first.numel() != 1:
            return None
        listed = getattr(self._datasets[False], "targets", None)
        if listed is None or len(listed) != rows:
            items = ([self._item(row)] for row in range(rows))
            pairs = (item[0] if self._collate is None else self._collate(item) for item in items)
            listed = np.concatenate([np.asarray(pair[1]).reshape(-1) for pair in pairs])
        return plain(listed, "targets") if len(listed) == rows else None


def _interpret(values: np.ndarray | None, first: Any, config: Config) -> Targets:
    """Tell the task from all the targets or, failing that, from the first item's."""
    try:
        if values is not None:
            return interpret(values, config, encode=False)
        if isinstance(first, torch.Tensor):
            return replace(interpret(first.numpy(), config, encode=False), values=None)
    except InputError:
        if config.loss is None or config.loss.name not in ("model", "cosine_embedding"):  # these take any target
            raise
    return Targets(config.data.task or "regression", (), 1)


def _with_target(item: Any) -> Any:
    """Let an item that is only to be predicted be its inputs alone."""
    if not isinstance(item, tuple | list):
        return item, 0
    return (item[0], 0) if len(item) <= 2 else (tuple(item), 0)


def _build(loader: PartLoader, part: Part, *, for_training: bool) -> dict[bool, Any]:
    """Return the dataset for training (True) and for evaluation (False)."""
    found = loader.find(part, _KEY)
    if not inspect.isclass(found) and hasattr(found, "__getitem__"):
        datasets = {True: found, False: found}
    else:
        check_arguments(found, part, _KEY, complete=True, supplied="training")
        datasets = {}
        for training in (False, True):
            seed_globals(0, Purpose.DATASET)
            if takes(found, "training") and (for_training or not training):
                datasets[training] = found(**{**part.args, "training": training})
            else:
                datasets[training] = datasets[False] if training else found(**part.args)
    for dataset in datasets.values():
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
            raise InputError(
                f"{part.name} gave a {type(dataset).__name__} without rows to index. Folds need a map-style "
                "Dataset: one with __getitem__, and a __len__ above 0.",
                _KEY,
            )
    if len(datasets[True]) != len(datasets[False]):
        raise InputError(
            f"{part.name} has {len(datasets[True])} rows in training and {len(datasets[False])} in evaluation. "
            "Give the same rows in both modes: the split decides which are held out.",
            _KEY,
        )
    return datasets


def _row_shapes(inputs: Any) -> tuple[tuple[int, ...], ...]:
    values = inputs.values() if isinstance(inputs, Mapping) else inputs if type(inputs) is tuple else [inputs]
    return tuple(tuple(value.shape[1:]) for value in values if isinstance(value, torch.Tensor))

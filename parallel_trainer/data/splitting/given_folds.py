"""Folds that the user supplies: a column, index arrays in a file, or a scikit-learn splitter."""

from typing import Any

import numpy as np

from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import is_object
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.formats.open import open_arrays
from parallel_trainer.data.loading import locate, open_data
from parallel_trainer.data.row_metadata import read_labels
from parallel_trainer.data.source import Source
from parallel_trainer.data.splitting.splitters import Pair, Splitter
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.seeds import Purpose, seed_globals


def given_folds(config: Config, source: Source, loader: PartLoader, splitter: Splitter, rows: np.ndarray) -> list[Pair]:
    """Return the given folds, cut down to `rows`."""
    split, total = config.split, source.description.rows
    if split.column is not None:
        if config.data.path is None:
            raise InputError("split.column names an array, so data.path must name its file.", "split.column")
        with open_data(config.data, loader) as file:
            column = read_labels(file, split.column, total, "split.column")[rows]
        # As in scikit-learn's PredefinedSplit, -1 marks rows that are never held out.
        return [(rows[column != fold], rows[column == fold]) for fold in np.unique(column).tolist() if fold != -1]
    assert split.path is not None
    pairs: Any
    if is_object(split.path):
        pairs = loader.object(split.path, "split.path")
        if hasattr(pairs, "split"):
            seed_globals(split.seed, Purpose.SPLIT)  # for a splitter that shuffles without a random_state
            first = source.inputs[0].values if isinstance(source, ArraySource) else None
            features = None if first is None or isinstance(first, np.memmap) else first[rows]
            return splitter.apply(pairs, rows, "split.path", features)
    else:
        with open_arrays(locate(split.path, loader, "split.path"), "split.path") as file:
            train, held_out = (np.atleast_2d(file.read(name, "split.path")) for name in ("train_idx", "test_idx"))
        if len(train) != len(held_out):
            message = f"train_idx has {len(train)} folds and test_idx {len(held_out)}. Store one fold per row."
            raise InputError(message, "split.path")
        pairs = zip(train, held_out, strict=True)
    return [(_checked(train, rows, total), _checked(held_out, rows, total)) for train, held_out in pairs]


def _checked(indices: Any, rows: np.ndarray, total: int) -> np.ndarray:
    indices = np.asarray(indices)
    if indices.dtype.kind not in "iuf" or not np.isin(indices, np.arange(-1, total)).all():
        message = f"Fold indices must be row numbers from 0 to {total - 1}, or -1 to pad a shorter fold."
        raise InputError(message, "split.path")
    indices = np.sort(indices[indices >= 0].astype(np.int64))
    return indices[np.isin(indices, rows)]

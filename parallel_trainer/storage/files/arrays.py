"""Nested dicts of arrays as HDF5 files: predictions and splits."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from parallel_trainer.data.folds import FoldId, FoldRows, Splits
from parallel_trainer.runtime.arrays import text_array
from parallel_trainer.storage.files.atomic import unreadable, writing
from parallel_trainer.support.nested import leaves
from parallel_trainer.training.types import spool


def write_arrays(path: Path, arrays: Mapping[str, Any], attributes: Mapping[str, Any] | None = None) -> None:
    """Write arrays as datasets and dicts as groups; None is left out."""
    # HDF5 copes badly with a disk that fills up under it. So a small file is built in memory, and for a large one
    # the space is tried first.
    nbytes = sum(np.asarray(array).nbytes for _, array in leaves(dict(arrays), ""))
    with writing(path) as target:
        buffer = io.BytesIO() if nbytes < spool.MEMORY_BYTES else None
        if buffer is None and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(target.fileno(), 0, nbytes + 2**20)
        with h5py.File(buffer, "w") if buffer else h5py.File(target.name, "w", locking=False) as file:
            _store(file, arrays)
            file.attrs.update(attributes or {})
        if buffer:
            target.write(buffer.getbuffer())


def read_arrays(path: Path) -> dict[str, Any]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            return _fetch(file)
    except OSError as error:
        raise unreadable(path, error) from None


def write_splits(path: Path, splits: Splits) -> None:
    folds = {
        f"fold-{fold}": vars(rows) | {"between": rows.between if len(rows.between) else None}
        for fold, rows in splits.folds.items()
    }
    write_arrays(path, {"test": splits.test, "units": splits.units, **folds})


def read_splits(path: Path) -> Splits:
    arrays = read_arrays(path)
    if "test" not in arrays:
        raise unreadable(path, ValueError("it holds no splits"))
    test, units = arrays.pop("test"), arrays.pop("units", None)
    folds = {FoldId.parse(name.removeprefix("fold-")): FoldRows(**sides) for name, sides in arrays.items()}
    return Splits(dict(sorted(folds.items())), test, units)


def _store(group: h5py.Group, arrays: Mapping[str, Any]) -> None:
    for name, value in arrays.items():
        if isinstance(value, Mapping):
            _store(group.create_group(name), value)
        elif isinstance(value, np.memmap):
            dataset = group.create_dataset(name, value.shape, value.dtype)
            for rows, block in spool.in_blocks(value):
                dataset[rows] = block
        elif value is not None:
            array = np.asarray(value)
            group[name] = array.astype(h5py.string_dtype()) if array.dtype.kind in "UO" else array


def _fetch(group: h5py.Group) -> dict[str, Any]:
    def value(item: Any) -> Any:
        if isinstance(item, h5py.Group):
            return _fetch(item)
        return text_array(np.asarray(item.asstr()[()], object)) if item.dtype.hasobject else item[()]

    return {name: value(item) for name, item in group.items()}

"""HDF5 files. A dataset is read once, in file order: h5py is far too slow at shuffled rows."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from parallel_trainer.errors import InputError

_PRELOAD_BYTES = 2 * 2**30
_COPY_BYTES = 64 * 2**20


def is_hdf5(path: Path) -> bool:
    return bool(h5py.is_hdf5(path))


@contextmanager
def open_file(path: Path, key: str) -> Iterator["Hdf5"]:
    try:
        # No lock: many jobs may read one file, and some shared file systems have none to give.
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        message = f"Cannot open {path}: {error}. It may be cut off or still open for writing; copy it again."
        raise InputError(message, key) from None
    with file:
        yield Hdf5(file)


class Hdf5:
    def __init__(self, file: h5py.File) -> None:
        self._file = file

    def names(self) -> list[str]:
        names: list[str] = []
        self._file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
        return names

    def load(self, name: str, preload: bool | None) -> Any:
        dataset = self._file[name]
        if not isinstance(dataset, h5py.Dataset):
            raise KeyError(name)
        if preload is None:
            preload = dataset.nbytes <= _PRELOAD_BYTES
        if preload or dataset.dtype.kind not in "biuf" or not dataset.shape or not dataset.size:
            return dataset[()]
        offset = dataset.id.get_offset()
        if offset is not None and dataset.dtype.isnative:
            return np.memmap(dataset.file.filename, dataset.dtype, "r", offset, dataset.shape)
        return _unpacked(dataset)


def _unpacked(dataset: h5py.Dataset) -> np.memmap:
    """Copy a chunked or compressed dataset to a temporary file, which lasts as long as its memory map."""
    dtype = dataset.dtype.newbyteorder("=")
    chunk_rows = dataset.chunks[0] if dataset.chunks else 1
    step = max(1, _COPY_BYTES * len(dataset) // dataset.nbytes // chunk_rows) * chunk_rows
    with tempfile.TemporaryFile() as file:
        for start in range(0, len(dataset), step):
            file.write(np.ascontiguousarray(dataset[start : start + step], dtype=dtype).data)
        file.flush()
        return np.memmap(file, dtype, "r", shape=dataset.shape)

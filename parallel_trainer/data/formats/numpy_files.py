"""NPZ and NPY files. An array of objects is a pickle, and is read only if the user says so."""

import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from parallel_trainer.data.arrays import PICKLE_CURE
from parallel_trainer.data.formats.lazy_array import LazyArray, by_tiles, tiles
from parallel_trainer.support.errors import InputError


class Npz:
    def __init__(self, archive: zipfile.ZipFile, path: Path, *, allow_pickle: bool) -> None:
        self._archive, self._path, self._allow_pickle = archive, path, allow_pickle

    def names(self) -> list[str]:
        return sorted(name.removesuffix(".npy") for name in self._archive.namelist() if name.endswith(".npy"))

    def load(self, name: str) -> np.ndarray | LazyArray:
        return _load(lambda: self._archive.open(f"{name}.npy"), name, self._path, self._allow_pickle)


class Npys:
    """Each file is an array, named by the file's stem unless `name` says otherwise."""

    def __init__(self, paths: Sequence[Path], *, allow_pickle: bool, name: str | None = None) -> None:
        self._paths, self._allow_pickle = {name or path.stem: path for path in paths}, allow_pickle

    def names(self) -> list[str]:
        return sorted(self._paths)

    def load(self, name: str) -> np.ndarray | LazyArray:
        path = self._paths[name]
        values = _load(lambda: path.open("rb"), name, path, self._allow_pickle)
        if not isinstance(values, LazyArray) or not (mapped := np.load(path, mmap_mode="r")).flags.c_contiguous:
            return values
        as_needed = mapped if mapped.dtype.isnative else None
        return LazyArray(values.shape, values.dtype, by_tiles(mapped.__getitem__), name, [path], as_needed)


def _load(opened: Callable[[], IO[bytes]], name: str, path: Path, allow_pickle: bool) -> np.ndarray | LazyArray:
    with opened() as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
        start = file.tell()
    if dtype.hasobject and not allow_pickle:
        raise InputError(f'"{name}" holds pickled objects. {PICKLE_CURE}')
    if dtype.kind not in "biuf" or not shape or not math.prod(shape):
        with opened() as file:
            return npy.read_array(file, allow_pickle=allow_pickle)

    def fill(out: np.ndarray) -> Iterator[int]:
        out = out.T if column_major else out
        with opened() as file:
            file.read(start)
            for tile in tiles(out.shape, [1] * out.ndim, dtype.itemsize):
                part = out[tile]
                part[...] = np.frombuffer(file.read(part.size * dtype.itemsize), dtype).reshape(part.shape)
                yield part.size

    return LazyArray(shape, dtype.newbyteorder("="), fill, name, [path])

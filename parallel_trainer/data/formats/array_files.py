"""Files of named arrays: NPZ and NPY, which are read as they are needed; and old MATLAB's and PyTorch's, read whole.

An array of objects is a pickle, and is read only if the user says so.
"""

import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from parallel_trainer.data.formats.lazy_array import PICKLE_ADVICE, LazyArray, by_tiles, tiles
from parallel_trainer.runtime.arrays import dense, object_array
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import leaves


class Npz:
    def __init__(self, archive: zipfile.ZipFile, path: Path, *, allow_pickle: bool) -> None:
        self._archive, self._path, self._allow_pickle = archive, path, allow_pickle

    def names(self) -> list[str]:
        return sorted(name.removesuffix(".npy") for name in self._archive.namelist() if name.endswith(".npy"))

    @property
    def is_sparse(self) -> bool:
        """Whether SciPy's `save_npz` wrote it."""
        return {"data", "format", "shape"} < set(self.names())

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
        if not isinstance(values, LazyArray):
            return values
        mapped = np.load(path, mmap_mode="r")
        if not mapped.flags.c_contiguous:
            return values
        as_needed = mapped if mapped.dtype.isnative else None
        return LazyArray(values.shape, values.dtype, by_tiles(mapped.__getitem__), name, [path], as_needed)


def _load(opened: Callable[[], IO[bytes]], name: str, path: Path, allow_pickle: bool) -> np.ndarray | LazyArray:
    with opened() as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
        start = file.tell()
    if dtype.hasobject and not allow_pickle:
        raise InputError(f'"{name}" holds pickled objects. {PICKLE_ADVICE}')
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


def read_sparse(path: Path) -> np.ndarray:
    from scipy.sparse import load_npz

    return dense(load_npz(path))


def read_old_matlab(path: Path) -> dict[str, np.ndarray]:
    """A struct's fields are called `struct/field`, and an axis of length 1 is dropped."""
    from scipy.io import loadmat

    try:
        variables = loadmat(path, simplify_cells=True)
    except Exception as error:  # SciPy's errors for a damaged file are of many kinds
        raise InputError(f"Cannot read the MATLAB file {path}: {error}. It may be cut off; copy it again.") from None
    found = leaves({name: value for name, value in variables.items() if not name.startswith("__")}, is_leaf=_is_list)
    return {name[1:]: _from_matlab(value) for name, value in found}


def read_torch(path: Path, input_name: str) -> dict[str, np.ndarray]:
    """A lone tensor is the input, a pair is `x` and `y`, and a dict's entries go by their keys."""
    import torch

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        cause = "holds other objects than tensors" if isinstance(error, pickle.UnpicklingError) else "cannot be loaded"
        raise InputError(
            f'{path} is a PyTorch file that {cause}. Save plain tensors: torch.save({{"x": x, "y": y}}, path).'
        ) from None
    if isinstance(saved, torch.Tensor):
        saved = {input_name: saved}
    elif isinstance(saved, tuple | list) and len(saved) == 2:
        saved = dict(zip("xy", saved, strict=True))
    elif _is_list(saved):
        saved = dict(enumerate(saved))
    return {name[1:]: _from_torch(value) for name, value in leaves(saved, is_leaf=_is_list)}


def _is_list(value: Any) -> bool:
    """A list is one array, with an entry for each row."""
    return isinstance(value, list)


def _from_matlab(value: Any) -> np.ndarray:
    array = value.toarray() if hasattr(value, "toarray") else np.asarray(value, object if _is_list(value) else None)
    return np.char.rstrip(array) if array.dtype.kind == "U" else array  # a matrix of chars is padded with spaces


def _from_torch(value: Any) -> np.ndarray:
    if hasattr(value, "numpy"):
        return (
            (value.float() if value.is_floating_point() and value.itemsize < 4 else value).to_dense().numpy(force=True)
        )
    if not _is_list(value) or all(map(np.isscalar, value)):
        return np.asarray(value)
    rows = list(map(_from_torch, value))
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else object_array(rows)

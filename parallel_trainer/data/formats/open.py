"""Opens data as named arrays or as a table. The kind of file is told by its content, not by its name."""

import glob
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from parallel_trainer.config.built_in import DIGITS
from parallel_trainer.config.data import Data
from parallel_trainer.data.formats import hdf5
from parallel_trainer.data.formats.array_files import Npys, Npz, read_old_matlab, read_sparse, read_torch
from parallel_trainer.data.formats.cache import realise
from parallel_trainer.data.formats.hdf5_tables import find_table
from parallel_trainer.data.formats.lazy_array import LazyArray, joined
from parallel_trainer.data.formats.tables import read_text_table, read_typed_table, read_workbook
from parallel_trainer.runtime.arrays import LENGTHS, dense, is_ragged, padded, plain
from parallel_trainer.runtime.table import Table, frame_table, joined_table, named_table
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing, suggest

Location = Any
"""A path or a list of them, the name of a built-in data set, a mapping of arrays, or a DataFrame."""

_HEAD_BYTES = 2**16  # an ARFF file may begin with pages of comments
_FOREIGN = {
    b"CDF": "is classic netCDF, which is not HDF5. Convert it: nccopy -k netCDF-4 OLD NEW",
    b"\x0e\x03\x13\x01": "is HDF4, which is not HDF5. Convert it with h4toh5.",
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Excel file. Save it as .xlsx or CSV, without a password.",
    b"\x80": "is a pickle, which is never opened. Save the data as NPZ, HDF5, Parquet or CSV.",
    b"PK\x03\x04": "is an archive that is cut off or damaged. Copy or save it again.",
}


class Container(Protocol):
    def names(self) -> list[str]: ...

    def load(self, name: str) -> np.ndarray | LazyArray:
        """Return an array; rows of different lengths are an array of arrays. Raises KeyError if there is none."""


class ArrayFile:
    """Reads the arrays or columns of one or more files, and explains what is wrong with them."""

    def __init__(self, parts: Sequence[tuple[str, Container | Table]], data: Data) -> None:
        self.label = parts[0][0] + (f" (and {len(parts) - 1} more)" if len(parts) > 1 else "")
        tables = [part for _, part in parts if isinstance(part, Table)]
        if 0 < len(tables) < len(parts):
            raise InputError(f"{self.label} mixes tables with files of arrays. Give files of one kind.")
        self.table = joined_table(tables) if len(tables) > 1 else tables[0] if tables else None
        self._containers = [(label, part) for label, part in parts if not isinstance(part, Table)]
        self._data = data
        self.objects: Any = None
        """The DataFrame or the mapping of arrays that was given in Python."""
        self._lengths: dict[str, np.ndarray] = {}
        self.mapped_files: list[str] = []  # the user's own, as opposed to the cache's

    def names(self) -> list[str]:
        return list(self.table.columns) if self.table else self._containers[0][1].names()

    def has(self, name: str) -> bool:
        return self.table.find(name) is not None if self.table else name.lstrip("/") in self.names()

    def read(self, name: str, key: str, *, preload: bool | None = True) -> np.ndarray:
        """Return the array or column called `name`, which the config key `key` asked for."""
        if self.table:
            return self.table.column(name, key).values(key)
        return self.realise(self.find(name, key), name, key, preload)

    def find(self, name: str, key: str) -> np.ndarray | LazyArray:
        """Return an array with its rows along the first axis, unread if it is of numbers and in a file."""
        whole = name.removesuffix(LENGTHS)
        if whole != name and not self.has(name) and self.has(whole):
            shape = () if whole in self._lengths else self.find(whole, key).shape
            if whole in self._lengths or len(shape) > 1:  # other rows for a model may happen to be of one length
                return self._lengths[whole] if whole in self._lengths else np.full(shape[0], shape[1])
        parts = [self._load(label, container, name, key) for label, container in self._containers]
        with self._explaining(self.label, name, key):
            if len({part.shape[1:] for part in parts}) > 1:
                shapes = listing(dict.fromkeys(part.shape[1:] for part in parts))
                raise InputError(f'the rows of "{name}" have the shapes {shapes} in these files. Make them alike.')
            if stored := [part for part in parts if isinstance(part, LazyArray)]:
                if len(stored) < len(parts):
                    raise InputError(f'"{name}" holds numbers in only some of these files. Make them alike.')
                return joined(stored) if len(stored) > 1 else stored[0]
            values = np.concatenate(parts) if len(parts) > 1 else np.asarray(parts[0])  # type: ignore[arg-type]
            if is_ragged(values):
                values, self._lengths[name] = padded(values, name)
            return plain(values, name)

    def lengths(self, name: str) -> np.ndarray | None:
        """Return the rows' lengths, if an array that has been read was padded."""
        return self._lengths.get(name)

    def realise(self, values: np.ndarray | LazyArray, name: str, key: str, preload: bool | None) -> np.ndarray:
        if not isinstance(values, LazyArray):
            return values
        with self._explaining(self.label, name, key):
            array = realise(values, f'"{name}" of {self.label}', preload, self._data.cache)
        if array is values.mapped:
            self.mapped_files.append(str(values.files[0].absolute()))
        return array

    def _load(self, label: str, container: Container, name: str, key: str) -> np.ndarray | LazyArray:
        try:
            with self._explaining(label, name, key):
                values = container.load(name)
        except KeyError:
            names = container.names()
            advice = suggest(name, names)
            advice = advice if advice.startswith("Did") else f"Set {key} to one of them."
            advice = f"It has: {listing(names, limit=30)}. {advice}" if names else "It holds none. Check the path."
            raise InputError(f'{label} has no array "{name}". {advice}', key) from None
        axes = self._data.row_axis
        axis = axes.get(name, 0) if isinstance(axes, dict) else axes if values.ndim > 1 else 0
        if not axis:
            return values
        if not -values.ndim <= axis < values.ndim:
            raise InputError(
                f'"{name}" has the shape {values.shape}, so it has no axis {axis}. '
                "Give data.row_axis as a mapping, with an axis for each array.",
                "data.row_axis",
            )
        return values.transpose([axis % values.ndim, *(a for a in range(values.ndim) if a != axis % values.ndim)])

    @contextmanager
    def _explaining(self, label: str, name: str, key: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{label}: {error}", key) from None
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f'Cannot read "{name}" from {label}: {error}. It may be cut off or damaged.', key
            ) from None


@contextmanager
def open_arrays(location: Location, key: str, data: Data | None = None) -> Iterator[ArrayFile]:
    """`data` says how to read the files; its own `path` is not used."""
    data = data or Data(path=DIGITS)
    with ExitStack() as stack:
        try:
            if hasattr(location, "columns"):
                parts: list[tuple[str, Container | Table]] = [
                    ("the data", frame_table(location, Path("the data"), data.table))
                ]
            elif isinstance(location, Mapping):
                parts = [("the data", _InMemory(location))]
            elif location == DIGITS:
                from parallel_trainer.data import sklearn_preload  # it forks, which an export cannot

                parts = [(DIGITS, _InMemory(sklearn_preload.call(sklearn_preload.digits)))]
            else:
                parts = [(str(path), _open(path, key, data, stack)) for path in expand(location)]
            file = ArrayFile(parts, data)
            file.objects = location if hasattr(location, "columns") or isinstance(location, Mapping) else None
        except InputError as error:
            raise InputError(str(error), error.key or key) from None
        yield file


def expand(location: Path | str | Sequence[Path]) -> list[Path]:
    """Return the files that paths and patterns name. A pattern's come in natural order: part2 before part10."""

    def natural(name: str) -> tuple[list[Any], str]:
        return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split("([0-9]+)", name))], name

    paths: list[Path] = []
    for path in map(Path, [location] if isinstance(location, Path | str) else location):
        start = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
        matches = [] if start == path else glob.glob(str(path.relative_to(start)), root_dir=start)  # noqa: PTH207
        paths += [start / name for name in sorted(matches, key=natural)] or [path]
    return paths


def _open(path: Path, key: str, data: Data, stack: ExitStack) -> Container | Table:
    if path.is_dir():
        if arrays := list(path.glob("[!.]*.npy")):
            return Npys(arrays, allow_pickle=data.allow_pickle)
        from parallel_trainer.data.formats.images import folder_table

        return folder_table(path)
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError(
            f"Cannot open {path}: {error.strerror}. Paths in a config are relative to its folder."
        ) from None
    if head.startswith(b"\x93NUMPY"):
        with suppress(ValueError, EOFError):  # any fault is explained when the array is read
            records = np.load(path, mmap_mode="r")
            if records.dtype.names and records.ndim == 1:
                return named_table({name: np.array(records[name]) for name in records.dtype.names}, path, data.table)
        return Npys([path], allow_pickle=data.allow_pickle, name=data.input_names[0])
    if head.startswith(b"PK") and zipfile.is_zipfile(path):
        archive = stack.enter_context(zipfile.ZipFile(path))
        if "xl/workbook.xml" in archive.namelist():
            return read_workbook(path, data.table)
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            return _InMemory(read_torch(path, data.input_names[0]))
        npz = Npz(archive, path, allow_pickle=data.allow_pickle)
        if not npz.names():
            raise InputError(f"{path} is an archive, but neither NPZ nor xlsx. Unpack it, or save it as one of these.")
        return _InMemory({data.input_names[0]: read_sparse(path)}) if npz.is_sparse else npz
    if hdf5.is_hdf5(path):
        container = stack.enter_context(hdf5.open_file(path, key))
        return find_table(container, path, data) or container
    if head.startswith(b"MATLAB ") and b"MAT-file" in head[:32]:
        return _InMemory(read_old_matlab(path))
    if head.startswith(b"\x80") and path.suffix in (".pt", ".pth"):
        return _InMemory(read_torch(path, data.input_names[0]))
    if table := read_typed_table(path, head, data.table):
        return table
    for start, explanation in _FOREIGN.items():
        if head.startswith(start) and (start != b"CDF" or head[3:4] < b"\t"):
            raise InputError(f"{path} {explanation}")
    return read_text_table(path, data.table)


class _InMemory:
    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays

    def names(self) -> list[str]:
        return sorted(self._arrays)

    def load(self, name: str) -> np.ndarray:
        return np.asarray(dense(self._arrays[name]))

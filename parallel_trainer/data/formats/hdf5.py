"""HDF5 files, whoever wrote them. A dataset is read once, in file order: h5py is far too slow at shuffled rows.

MATLAB v7.3 files are read the way MATLAB shows them: it stores every array with its axes reversed.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from parallel_trainer.data.formats.lazy_array import PICKLE_ADVICE, LazyArray, by_tiles
from parallel_trainer.runtime.arrays import object_array
from parallel_trainer.support.errors import InputError

_FILTERS = {305: "LZO", 307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", 32015: "zstd", 32026: "Blosc2"}


def is_hdf5(path: Path) -> bool:
    return bool(h5py.is_hdf5(path))


@contextmanager
def open_file(path: Path, key: str) -> Iterator["Hdf5"]:
    try:
        file = _open(path)
    except OSError as error:
        message = f"Cannot open {path}: {error}. It may be cut off or still open for writing; copy it again."
        raise InputError(message, key) from None
    with file:
        yield Hdf5(file)


class Hdf5:
    """Names are paths, through any links. A field of a compound dataset is named as if the dataset were a group."""

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self._from_matlab = _is_from_matlab(file)

    def items(self) -> Iterator[tuple[str, Any]]:
        """Yield every group and dataset, and None for a link that leads nowhere."""
        seen = {self.file.id}

        def walk(group: h5py.Group, prefix: str) -> Iterator[tuple[str, Any]]:
            for name in group:
                item = _follow(group, name)
                if not self._is_bookkeeping(name, item):
                    yield prefix + name, item
                    if isinstance(item, h5py.Group) and item.id not in seen and not _is_sparse(item):
                        seen.add(item.id)
                        yield from walk(item, f"{prefix}{name}/")

        return walk(self.file, "")

    def names(self) -> list[str]:
        names: list[str] = []
        for name, item in self.items():
            if isinstance(item, h5py.Dataset) and not self._from_matlab:
                names += _fields(name, item.dtype)
            elif item is None or isinstance(item, h5py.Dataset) or _is_sparse(item):
                names.append(name)
        return names

    def load(self, name: str) -> np.ndarray | LazyArray:
        item, fields = self.find(name)
        if self._from_matlab:
            return _load_matlab(item)
        if not isinstance(item, h5py.Dataset):
            raise KeyError(name)
        return load_dataset(item, fields)

    def find(self, name: str) -> tuple[Any, list[str]]:
        """Return the group or dataset that a name leads to, and the fields that it names within."""
        item, steps = self.file, [step for step in name.split("/") if step]
        while steps and isinstance(item, h5py.Group):
            step = steps.pop(0)
            link = item.get(step, getlink=True)
            if link is None:
                raise KeyError(name)
            item = _follow(item, step)
            if item is None:
                where = f"{link.path} in {link.filename}" if isinstance(link, h5py.ExternalLink) else link.path
                raise InputError(f'"{name}" is a link to {where}, which is not there. Restore it, beside this file.')
        if steps and not (isinstance(item, h5py.Dataset) and item.dtype.names):
            raise KeyError(name)
        return item, steps

    def _is_bookkeeping(self, name: str, item: Any) -> bool:
        if self._from_matlab:
            return name.startswith("#")
        if item is None:
            return False
        is_index = name.startswith("_i_") and "PYTABLES_FORMAT_VERSION" in self.file.attrs
        return is_index or text_attribute(item, "NAME").startswith("This is a netCDF dimension but not")


def load_dataset(dataset: h5py.Dataset, fields: list[str] | None = None) -> np.ndarray | LazyArray:
    """Return numbers unread, and anything else read."""
    fields, dtype = fields or [], dataset.dtype
    for field in fields:
        dtype = dtype.base[field]
    name = "/".join([dataset.name.lstrip("/"), *fields])
    if dtype.base.names:
        raise InputError(f'"{name}" has several fields. Name one, as in "{_fields(name, dtype)[0]}".')
    if not dataset.shape or not dataset.size:
        return np.empty(dataset.shape or ())
    if kind := text_attribute(dataset, "PSEUDOATOM"):
        return _pytables_objects(dataset, kind)
    _check_filters(dataset)

    def read(tile: tuple[slice, ...]) -> np.ndarray:
        values = (dataset.fields(fields[0]) if fields else dataset)[tile[: dataset.ndim]]
        for field in fields[1:]:
            values = values[field]
        return values

    if labels := h5py.check_enum_dtype(dtype.base):
        return _enum_labels(read(()), labels, name)
    if dtype.base.kind not in "biuf":
        values = read(())
        if values.dtype == "S1" and values.ndim == 2 and "DIMENSION_LIST" in dataset.attrs:  # netCDF's strings
            return np.array([b"".join(row) for row in values])
        return values
    shape, chunk = dataset.shape + dtype.shape, (dataset.chunks or (1,) * dataset.ndim) + dtype.shape
    recipe, files, native = name, _files(dataset), dtype.base.newbyteorder("=")
    if unpacking := _netcdf_unpacking(dataset):
        unpack, unpacked = unpacking
        return LazyArray(shape, unpacked, by_tiles(lambda tile: unpack(read(tile)), chunk), recipe, files)
    mapped = None
    if not fields and dtype.isnative and not dataset.file.userblock_size and (offset := dataset.id.get_offset()):
        mapped = np.memmap(files[0], dtype.base, "r", offset, shape)
    return LazyArray(shape, native, by_tiles(read, chunk), recipe, files, mapped)


def text_attribute(item: Any, name: str) -> str:
    value = item.attrs.get(name)
    return value.decode(errors="replace") if isinstance(value, bytes) else value if isinstance(value, str) else ""


def _open(path: Path) -> h5py.File:
    try:
        # No lock: many jobs may read one file, and some shared file systems have none to give.
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
    return h5py.File(path, "r")  # the user's code has it open too, and HDF5 wants both opened alike


def _follow(group: h5py.Group, name: str) -> Any:
    try:
        return group[name]
    except (KeyError, OSError, RuntimeError):
        return None


def _fields(name: str, dtype: np.dtype) -> list[str]:
    names = dtype.base.names
    return [leaf for field in names for leaf in _fields(f"{name}/{field}", dtype.base[field])] if names else [name]


def _files(dataset: h5py.Dataset) -> list[Path]:
    own = Path(dataset.file.filename)
    others = [Path(name) for name, _, _ in dataset.external or ()]
    if dataset.is_virtual:
        others += [own.parent / source.file_name for source in dataset.virtual_sources() if source.file_name != "."]
    for path in others:
        if not path.exists():  # HDF5 would give its fill value in place of the rows, without a word
            raise InputError(f'"{dataset.name.lstrip("/")}" takes rows from {path}, which is not there. Restore it.')
    return [own, *dict.fromkeys(others)]


def _check_filters(dataset: h5py.Dataset) -> None:
    plan = dataset.id.get_create_plist()
    for number in (plan.get_filter(index)[0] for index in range(plan.get_nfilters())):
        if h5py.h5z.filter_avail(number):
            continue
        fix = "h5py has no plug-in for it. Write it again with gzip; for PyTables, `ptrepack --complib zlib` does."
        try:
            importlib.import_module("hdf5plugin")
        except ImportError:
            fix = fix if number == 305 else "that needs a plug-in. Install it: pip install hdf5plugin"
        if not h5py.h5z.filter_avail(number):
            method = _FILTERS.get(number, f"filter {number}")
            raise InputError(f'"{dataset.name.lstrip("/")}" is compressed with {method}, and {fix}')


def _enum_labels(values: np.ndarray, labels: dict[str, int], name: str) -> np.ndarray:
    names = {number: label for label, number in labels.items()}
    numbers, positions = np.unique(values, return_inverse=True)
    if unnamed := [number for number in numbers.tolist() if number not in names]:
        raise InputError(f'"{name}" holds {unnamed[0]}, which its enum has no name for. Correct those rows.')
    return np.array([names[number] for number in numbers.tolist()])[positions].reshape(values.shape)


def _pytables_objects(dataset: h5py.Dataset, kind: str) -> np.ndarray:
    if kind == "object":
        raise InputError(f'"{dataset.name.lstrip("/")}" holds pickled objects. {PICKLE_ADVICE}')
    _check_filters(dataset)
    encoding = "utf-32-le" if kind == "vlunicode" else "utf-8"
    return np.array([row.tobytes().decode(encoding, errors="replace") for row in dataset[()]])


def _netcdf_unpacking(dataset: h5py.Dataset) -> tuple[Callable[[np.ndarray], np.ndarray], np.dtype] | None:
    """Follow netCDF's conventions: a fill value marks a missing one, and the others may be scaled."""
    names = ("_FillValue", "missing_value", "scale_factor", "add_offset")
    given = {name: np.ravel(dataset.attrs[name]) for name in names if name in dataset.attrs}
    given = {name: value for name, value in given.items() if value.dtype.kind in "iuf"}
    missing = [value for name in names[:2] for value in given.get(name, ()) if not np.isnan(value)]
    if not missing and not given.keys() & names[2:]:
        return None
    unsigned = text_attribute(dataset, "_Unsigned").lower() == "true" and dataset.dtype.kind == "i"
    dtype = np.result_type(dataset.dtype, np.float32, *(given[name] for name in names[2:] if name in given))

    def unpack(packed: np.ndarray) -> np.ndarray:
        values = (packed.astype(f"u{packed.itemsize}") if unsigned else packed).astype(dtype)
        values = values * given.get("scale_factor", [1])[0] + given.get("add_offset", [0])[0]
        values[np.isin(packed, missing)] = np.nan
        return values

    return unpack, dtype


def _is_from_matlab(file: h5py.File) -> bool:
    with Path(file.filename).open("rb") as raw:
        return raw.read(6) == b"MATLAB"


def _is_sparse(item: Any) -> bool:
    return isinstance(item, h5py.Group) and "MATLAB_sparse" in item.attrs


def _load_matlab(item: Any) -> np.ndarray | LazyArray:
    name, kind = item.name.lstrip("/"), item.attrs.get("MATLAB_class", b"")
    kind = kind.decode() if isinstance(kind, bytes) else kind
    if _is_sparse(item):
        return _dense(item)
    if not isinstance(item, h5py.Dataset):
        raise KeyError(name)
    if "MATLAB_object_decode" in item.attrs:
        raise InputError(
            f'"{name}" is a MATLAB object of class {kind}, which only MATLAB can read. '
            "Save it as numbers or with cellstr, or write a table with writetable."
        )
    if item.attrs.get("MATLAB_empty"):
        return np.array([""]) if kind == "char" else np.empty(0)
    if item.dtype.names:
        raise InputError(f'"{name}" holds complex numbers. Save its real and imaginary parts as arrays of their own.')
    if h5py.check_ref_dtype(item.dtype):
        return _cell_array(item)
    if kind == "char":
        rows = np.ascontiguousarray(item[()].T, "<u2")
        return np.array([row.tobytes().decode("utf-16-le", errors="replace").rstrip() for row in rows])
    values = load_dataset(item).transpose(list(reversed(range(item.ndim))))
    return replace(values, dtype=np.dtype(bool)) if kind == "logical" and isinstance(values, LazyArray) else values


def _cell_array(item: h5py.Dataset) -> np.ndarray:
    """Read a cell array of texts, or one with the array of a row in each cell."""
    references = item[()].T
    refusal = InputError(
        f'"{item.name.lstrip("/")}" is a cell array that is neither texts nor a list of like arrays. '
        "Save one text, or one array of numbers, for each row."
    )
    stored = [item.file[reference] for reference in references.flat]
    if not all(isinstance(cell, h5py.Dataset) and not cell.dtype.hasobject for cell in stored):
        raise refusal
    loaded = map(_load_matlab, stored)
    cells = [cell.read() if isinstance(cell, LazyArray) else cell for cell in loaded]
    is_list = max(references.shape) == references.size
    if all(cell.dtype.kind == "U" and cell.size == 1 for cell in cells):
        return np.concatenate(cells).reshape(-1 if is_list else references.shape)
    if not is_list or any(cell.dtype.kind == "U" for cell in cells):
        raise refusal
    if all(max(cell.shape) == cell.size for cell in cells):
        cells = [cell.reshape(-1) for cell in cells]
    elif len({cell.shape[1:] for cell in cells}) > 1:
        cells = [cell.T for cell in cells]  # MATLAB keeps sequences as features × steps
    return np.stack(cells) if len({cell.shape for cell in cells}) == 1 else object_array(cells)


def _dense(group: h5py.Group) -> np.ndarray:
    from scipy.sparse import csc_array

    shape = int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1
    if "data" not in group:
        return np.zeros(shape)
    return csc_array((group["data"][()], group["ir"][()], group["jc"][()]), shape=shape).toarray()

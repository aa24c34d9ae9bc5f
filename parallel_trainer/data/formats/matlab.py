"""MATLAB v7.3 files, read the way MATLAB shows them: it stores every array with its axes reversed."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from parallel_trainer.data.arrays import object_array
from parallel_trainer.data.formats.lazy_array import LazyArray
from parallel_trainer.support.errors import InputError

Load = Callable[[h5py.Dataset], np.ndarray | LazyArray]


def wrote(file: h5py.File) -> bool:
    with Path(file.filename).open("rb") as raw:
        return raw.read(6) == b"MATLAB"


def is_sparse(item: Any) -> bool:
    return isinstance(item, h5py.Group) and "MATLAB_sparse" in item.attrs


def load(item: Any, load_dataset: Load) -> np.ndarray | LazyArray:
    name, kind = item.name.lstrip("/"), item.attrs.get("MATLAB_class", b"")
    kind = kind.decode() if isinstance(kind, bytes) else kind
    if is_sparse(item):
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
        return _cells(item, load_dataset)
    if kind == "char":
        rows = np.ascontiguousarray(item[()].T, "<u2")
        return np.array([row.tobytes().decode("utf-16-le", errors="replace").rstrip() for row in rows])
    values = load_dataset(item).transpose(list(reversed(range(item.ndim))))
    return replace(values, dtype=np.dtype(bool)) if kind == "logical" and isinstance(values, LazyArray) else values


def _cells(item: h5py.Dataset, load_dataset: Load) -> np.ndarray:
    """Read a cell array of texts, or one with the array of a row in each cell."""
    references = item[()].T
    refusal = InputError(
        f'"{item.name.lstrip("/")}" is a cell array that is neither texts nor a list of like arrays. '
        "Save one text, or one array of numbers, for each row."
    )
    stored = [item.file[reference] for reference in references.flat]
    if not all(isinstance(cell, h5py.Dataset) and not cell.dtype.hasobject for cell in stored):
        raise refusal
    loaded = (load(cell, load_dataset) for cell in stored)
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

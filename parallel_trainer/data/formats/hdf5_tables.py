"""Tables inside HDF5 files: pandas' stores, compound datasets, and groups of columns.

pandas keeps even its column names as pickles. They are read by an unpickler that finds no class, and so runs nothing.
"""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from parallel_trainer.config.data import Data
from parallel_trainer.data.formats.hdf5 import Hdf5, load_dataset, text_attribute
from parallel_trainer.data.formats.lazy_array import PICKLE_ADVICE, LazyArray
from parallel_trainer.runtime.table import Table, column_name, frame_table, named_table
from parallel_trainer.support.errors import InputError, missing_extra
from parallel_trainer.support.text import listing


def find_table(container: Hdf5, path: Path, data: Data) -> Table | None:
    """Return the table that data.table.name picks, or the only thing in the file if that is a table."""
    name, key = data.table.name or _only_table(container, path), "data.table.name"
    if name is None:
        return None
    items = dict(container.items())
    item: Any = items.get(name.strip("/")) if name.strip("/") else container.file
    if _kind(item).startswith("frame"):
        if data.allow_pickle:
            return frame_table(_unpickled(path, name), path, data.table)
        columns = _frame(item)
        index = {name: values for name, values in _named_index(item).items() if name not in columns}
        if text_attribute(item, "table_type") == "appendable_multiframe":  # whose levels are stored as columns
            index = {str(name): columns.pop(str(name)) for name in _plain_data(item.attrs["levels"])}
        table = named_table(index | columns, path, data.table)
        table.non_input_columns = set(index)
        return table
    if _is_records(item):
        columns = {field: _values(item, field) for field in item.dtype.names}
    elif isinstance(item, h5py.Group):
        columns = {n: _values(d) for n, d in item.items() if isinstance(d, h5py.Dataset) and d.ndim == 1}
    else:
        tables = [n for n, item in items.items() if _is_records(item) or isinstance(item, h5py.Group)]
        raise InputError(f'{path} has no table "{name}". It has: {listing(tables) or "none"}. Correct {key}.', key)
    return named_table(columns, path, data.table)


def _only_table(container: Hdf5, path: Path) -> str | None:
    frames: list[str] = []
    records: list[str] = []
    for name, item in container.items():
        if _kind(item).startswith("frame"):
            frames.append(name)
        elif isinstance(item, h5py.Dataset) and not any(name.startswith(f"{frame}/") for frame in frames):
            if records or not _is_records(item):
                return None
            records.append(name)
    if len(frames) > 1 or (frames and records):
        message = f"{path} holds several tables: {listing(frames + records)}. Set data.table.name to one of them."
        raise InputError(message, "data.table.name")
    return next(iter(frames + records), None)


def _kind(item: Any) -> str:
    return text_attribute(item, "pandas_type") if isinstance(item, h5py.Group) else ""


def _is_records(item: Any) -> bool:
    if not isinstance(item, h5py.Dataset) or item.ndim != 1 or not item.dtype.names:
        return False
    return not any(item.dtype[field].shape or item.dtype[field].names for field in item.dtype.names)


def _values(dataset: h5py.Dataset, *fields: str) -> np.ndarray:
    values = load_dataset(dataset, list(fields))
    return values.read() if isinstance(values, LazyArray) else values


def _frame(group: h5py.Group) -> dict[str, np.ndarray]:
    if _kind(group) == "frame" and text_attribute(group, "axis0_variety") == "regular":
        order, columns = _fixed_format(group)
    elif text_attribute(group, "table_type") in ("appendable_frame", "appendable_multiframe"):
        order, columns = _table_format(group)
    else:
        order, columns = [], {}
    if not order or sorted(order) != sorted(columns):
        raise InputError(f'"{group.name.lstrip("/")}" is laid out in a way that only unpickling tells. {PICKLE_ADVICE}')
    return {name: columns[name] for name in order}


def _named_index(group: h5py.Group) -> dict[str, np.ndarray]:
    """Return the levels of a frame's index that have a name."""
    if "table" in group:
        table, info = group["table"], _plain_data(group.attrs["info"])
        name = info.get("index", {}).get("index_name") if isinstance(info, dict) else None
        return {} if name is None else {str(name): _typed(_values(table, "index"), text_attribute(table, "index_kind"))}
    found = {}
    for key in [key for key in group if re.fullmatch(r"axis1(_level\d+)?", key)]:
        name, kind = text_attribute(group[key], "name"), text_attribute(group[key], "kind")
        if name not in ("", "N.") and kind != "object":  # "N." is a pickled None
            values = _typed(_values(group[key]), kind)
            found[name] = values if key == "axis1" else values[_values(group[key.replace("level", "label")])]
    return found


def _fixed_format(group: h5py.Group) -> tuple[list[str], dict[str, np.ndarray]]:
    columns: dict[str, np.ndarray] = {}
    for block in range(group.attrs["nblocks"]):
        names, values = _names(group[f"block{block}_items"]), group[f"block{block}_values"]
        if text_attribute(values, "PSEUDOATOM") == "object":
            raise InputError(
                f"pandas pickled the columns {listing(names)} of {group.file.filename}. {PICKLE_ADVICE} "
                'to_hdf with format="table" pickles no values.'
            )
        matrix = _typed(_values(values), text_attribute(values, "value_type"))
        columns |= dict(zip(names, matrix.reshape(len(matrix), -1).T, strict=False))
    return _names(group["axis0"]), columns


def _table_format(group: h5py.Group) -> tuple[list[str], dict[str, np.ndarray]]:
    table = group["table"]
    columns: dict[str, np.ndarray] = {}
    for field in table.dtype.names[1:]:
        matrix = _typed(_values(table, field), text_attribute(table, f"{field}_dtype"))
        if text_attribute(table, f"{field}_meta") == "category":
            labels = _values(group[f"meta/{field}/meta/table"], "values").tolist()
            matrix = np.array([*labels, None], dtype=object)[matrix]
        elif matrix.dtype.kind == "S":
            matrix = np.where(matrix == (text_attribute(table, f"{field}_nan_rep") or "nan").encode(), b"", matrix)
        names = list(map(column_name, _plain_data(table.attrs[f"{field}_kind"])))
        columns |= dict(zip(names, matrix.reshape(len(matrix), -1).T, strict=False))
    return [column_name(name) for _, names in _plain_data(group.attrs["non_index_axes"]) for name in names], columns


def _typed(values: np.ndarray, kind: str) -> np.ndarray:
    if timed := re.match(r"(datetime64|timedelta64)(?:\[(\w+))?", kind):
        return values.view(f"{timed[1]}[{timed[2] or 'ns'}]")
    return values.astype(bool) if kind == "bool" else values


def _names(dataset: h5py.Dataset) -> list[str]:
    return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in _values(dataset)]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError


def _plain_data(pickled: bytes) -> Any:
    """Return a pickled list of texts, numbers and tuples, or an empty one if it holds anything else."""
    try:
        return _PlainUnpickler(io.BytesIO(pickled), encoding="utf-8").load()
    except pickle.UnpicklingError:
        return []


def _unpickled(path: Path, name: str) -> Any:
    import pandas as pd

    try:
        return pd.read_hdf(path, name)
    except ImportError:
        raise missing_extra(f"Unpickling {path}", "tables") from None

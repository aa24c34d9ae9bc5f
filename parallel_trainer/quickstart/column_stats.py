"""What a file's arrays or columns hold. One that cannot be read is listed with the reason."""

from dataclasses import replace
from typing import Any

import numpy as np

from parallel_trainer.config.data import Images
from parallel_trainer.data.formats import images
from parallel_trainer.data.formats.cache import PRELOAD_BYTES
from parallel_trainer.data.formats.lazy_array import LazyArray
from parallel_trainer.data.formats.open import ArrayFile
from parallel_trainer.quickstart.inspect import Entry
from parallel_trainer.runtime.arrays import row_blocks
from parallel_trainer.runtime.table import Column
from parallel_trainer.support.errors import InputError

_MOST_CLASSES = 50
_KEY = "data.path"


def survey(file: ArrayFile) -> list[Entry]:
    entries = []
    for name in file.names():
        try:
            entries.append(_column(file.table.columns[name]) if file.table else _array(file, name))
        except InputError as error:
            entries.append(Entry(name, problem=str(error).removeprefix(f"{file.label}: ")))
    return entries


def _array(file: ArrayFile, name: str) -> Entry:
    found = file.find(name, _KEY)
    kind = "text" if found.dtype.kind == "U" else found.dtype.name
    entry = Entry(name, found.shape, kind if file.lengths(name) is None else f"{kind}, padded")
    if isinstance(found, LazyArray) and found.nbytes > PRELOAD_BYTES:
        return entry
    return _with_statistics(entry, file.realise(found, name, _KEY, True))


def _column(column: Column) -> Entry:
    entry = Entry(column.name, column.cells.shape, column.kind, int(column.missing.sum()))
    if images.lists_images(column) and column.name not in column.table.non_input_columns:
        options = Images()
        paths = images.image_paths(column, options)
        return replace(
            entry, shape=images.lazy_images(paths, images.resolve_images(paths, options)).shape, type="image"
        )
    if column.kind != "number" or column.holds_codes or _has_long_codes(column):
        return replace(_with_statistics(entry, column.labels()[~column.missing]), missing=entry.missing)
    try:
        return _with_statistics(entry, column.numbers(_KEY))
    except InputError as error:
        return replace(entry, problem=str(error))


def _has_long_codes(column: Column) -> bool:
    """Tell whole numbers that a float would round."""
    if column.cells.dtype != object:
        return column.cells.dtype.kind in "iu" and np.abs(column.cells).max() >= 2**53
    return any(cell.isdecimal() and len(cell) > 15 for cell in column.cells)


def _with_statistics(entry: Entry, values: np.ndarray) -> Entry:
    found: dict[str, Any] = {"missing": 0}
    if values.dtype.kind in "iuf":
        blocks = (values[block] for block in row_blocks(values))
        ends = [(part.min(), part.max(), part.size) for block in blocks if (part := block[np.isfinite(block)]).size]
        found["missing"] = values.size - sum(size for _, _, size in ends)
        if ends:
            found |= {"low": min(end[0] for end in ends).item(), "high": max(end[1] for end in ends).item()}
    if values.size == max(values.shape):
        present = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        labels, counts = np.unique(present, return_counts=True)
        found["distinct"] = len(labels)
        is_real = labels.dtype.kind == "f"
        if len(labels) <= min(_MOST_CLASSES, len(present.flat) / 2) and not (is_real and (labels % 1).any()):
            names = [f"{label:.0f}" if is_real else str(label) for label in labels.tolist()]
            found["classes"] = dict(zip(names, counts.tolist(), strict=True))
    return replace(entry, **found)

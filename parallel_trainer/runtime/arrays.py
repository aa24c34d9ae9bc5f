"""Arrays whose first axis is the row: checks that go by their values, and cuts that go by their shape.

Neither depends on how an array is stored, or on the number of workers.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from parallel_trainer.support.errors import InputError

LENGTHS = "/lengths"
"""After the name of an array whose rows differ in length, this names their lengths."""

_WIDE_TEXT = 256
_BLOCK_VALUES = 2**20
_MOST_PADDED_BYTES = 8 * 2**30


def blocks(rows: int, values_per_row: int) -> Iterator[slice]:
    """Cut rows into blocks of bounded size. The cuts depend on the shape alone."""
    step = max(1, _BLOCK_VALUES // max(1, values_per_row))
    return (slice(start, start + step) for start in range(0, rows, step))


def row_blocks(array: np.ndarray) -> Iterator[slice]:
    return blocks(len(array), array.size // max(1, len(array)))


def plain(values: Any, name: str) -> np.ndarray:
    """Return `values` as a row-major array of native numbers, or of str."""
    array = np.asarray(values)
    if array.ndim == 0 or not array.size:
        raise InputError(f'"{name}" has the shape {array.shape}, so it holds no rows. Name another array.')
    if array.dtype.kind in "OST":
        items = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in array.flat]
        texts = [isinstance(item, str) for item in items]
        if not all(map(np.isscalar, items)) or any(texts) != all(texts):
            raise InputError(
                f'"{name}" has missing values, rows of different lengths, or both text and numbers. '
                "Store it as a regular array of one type."
            )
        array = np.array(items).reshape(array.shape)
    if array.dtype.kind not in "biufU":
        raise InputError(f'"{name}" holds {array.dtype} values. Store it as real numbers or as text.')
    return np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("="))


def dense(values: Any) -> Any:
    """Return one of SciPy's sparse matrices as an array, and anything else as it is."""
    if not hasattr(values, "tocsr"):
        return values
    if math.prod(values.shape) * values.dtype.itemsize > _MOST_PADDED_BYTES:
        raise InputError(
            f"A sparse matrix of the shape {values.shape} would be over the limit of {_MOST_PADDED_BYTES >> 30} GiB "
            "once it is dense. Keep fewer columns, or give its rows as a Dataset."
        )
    return values.toarray()


def object_array(rows: Sequence[np.ndarray]) -> np.ndarray:
    return np.fromiter(rows, dtype=object, count=len(rows))


def is_ragged(array: np.ndarray) -> bool:
    """Tell an array that holds an array, of any length, for each row."""
    is_list = array.dtype == object and array.ndim == 1 and len(array) > 0
    return is_list and all(isinstance(row, np.ndarray | list) for row in array)


def padded(array: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return ragged rows with zeros after their ends, and their lengths."""
    rows = list(map(np.asarray, array))
    filled = [row for row in rows if row.size] or rows
    if len({row.shape[1:] for row in filled}) > 1 or any(row.dtype.kind not in "biuf" for row in filled):
        raise InputError(f'The rows of "{name}" must be numbers, and may differ in their first axis only.')
    lengths = np.array(list(map(len, rows)), dtype=np.int64)
    shape, dtype = (len(rows), int(lengths.max()), *filled[0].shape[1:]), np.result_type(*{r.dtype for r in filled})
    if math.prod(shape) * dtype.itemsize > _MOST_PADDED_BYTES:
        raise InputError(
            f'"{name}" would be over the limit of {_MOST_PADDED_BYTES >> 30} GiB once padded to its longest row, of '
            f"{shape[1]:,}. Cut the long rows, or use data.dataset with data.collate."
        )
    values = np.zeros(shape, dtype)
    for at in np.flatnonzero(lengths):
        values[at, : lengths[at]] = rows[at]
    return values, lengths


def check_finite(array: np.ndarray, name: str, key: str) -> None:
    if array.dtype.kind != "f":
        return
    for block in row_blocks(array):
        finite = np.isfinite(array[block])
        if not finite.all():
            row = block.start + int(np.argwhere(~finite)[0][0])
            raise InputError(f'"{name}" has NaN or infinity, first in row {row}. Fill or drop such rows.', key)


def is_lost_in_float32(array: np.ndarray | None) -> bool:
    """Tell whether rounding takes over a thousandth of some column's spread, as it does with timestamps."""
    if array is None or array.dtype.itemsize < 4 or array.dtype == np.float32 or array.dtype.kind not in "fiu":
        return False
    sample = np.asarray(array[next(row_blocks(array))], np.float64)
    sample = sample if sample.ndim == 2 else sample.reshape(-1, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        errors, spreads = np.abs(sample - sample.astype(np.float32)).max(axis=0), np.ptp(sample, axis=0)
    return bool(((errors > 1e-3 * spreads) & (spreads > 1e-12 * np.abs(sample[0]))).any())


def text_array(texts: np.ndarray) -> np.ndarray:
    """Return str objects as an array of fixed width, unless a few long ones would make that wasteful."""
    lengths = np.fromiter(map(len, texts.flat), np.int64, texts.size)
    return texts if lengths.max(initial=0) > _WIDE_TEXT + 4 * lengths.sum() / max(1, texts.size) else texts.astype(str)


def cuts(rows: int, size: int, *, join_single: bool = True) -> list[int]:
    """Return the boundaries of pieces of `size` rows, from 0 to `rows`.

    A last piece of one row joins the piece before it, because BatchNorm fails on one row.
    """
    starts = list(range(0, rows, size))
    if join_single and size > 1 and rows > 1 and rows % size == 1:
        starts.pop()
    return [*starts, rows]


def cut(rows: np.ndarray, size: int, *, join_single: bool = True) -> list[np.ndarray]:
    return [rows[start:stop] for start, stop in itertools.pairwise(cuts(len(rows), size, join_single=join_single))]

"""Checks and digests that go by an array's values, never by how it is stored."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from parallel_trainer.errors import InputError

_BLOCK_VALUES = 2**20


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


def check_finite(array: np.ndarray, name: str, key: str) -> None:
    if array.dtype.kind != "f":
        return
    for block in row_blocks(array):
        finite = np.isfinite(array[block])
        if not finite.all():
            row = block.start + int(np.argwhere(~finite)[0][0])
            raise InputError(f'"{name}" has NaN or infinity, first in row {row}. Fill or drop such rows.', key)


def values_digest(*arrays: np.ndarray | None) -> str:
    """Return a digest that is the same for equal numbers of any width, or equal text."""
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(repr(None if array is None else array.shape).encode())
        if array is not None:
            for block in row_blocks(array):
                if array.dtype.kind == "U":
                    digest.update("".join(f"{text}\0" for text in array[block].flat).encode())
                else:
                    digest.update(np.ascontiguousarray(array[block], dtype="<f8").data)
    return digest.hexdigest()

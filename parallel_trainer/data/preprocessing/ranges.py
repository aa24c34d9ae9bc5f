"""Warns of new values far from those that a fold trained on. An export holds a copy of this module."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from parallel_trainer.data.arrays import row_blocks

_FAR = 3  # times the training range, beyond either end
_SAMPLE_VALUES = 2**20  # of an array. A table's columns are read whole


def training_range(values: np.ndarray, rows: np.ndarray, *, by_column: bool) -> list[list[float]]:
    """Return the least and the greatest value: of each column of a table, or of an array as a whole."""
    step = 1 if by_column else max(1, len(rows) * values[0].size // _SAMPLE_VALUES)
    return np.nan_to_num(_ends(values[rows[::step]], by_column)).T.tolist()


def far_values(arrays: Sequence[np.ndarray], entries: Sequence[dict[str, Any]]) -> Iterator[str]:
    """`entries` are the inputs of preprocessing.json. Integers may be tokens or lengths, and are passed over."""
    for values, entry in zip(arrays, entries, strict=False):
        if entry["type"] != "float" or "range" not in entry:
            continue
        found = _ends(np.concatenate([_ends(values[b], "columns" in entry) for b in row_blocks(values)]), True).T
        for column, (low, high), (least, most) in zip(
            entry.get("columns", [entry]), entry["range"], found, strict=True
        ):
            reach = _FAR * (high - low)
            if "categories" not in column and reach and (least < low - reach or most > high + reach):
                yield (
                    f'"{column["name"]}" has values from {least:g} to {most:g}, far outside the {low:g} to {high:g} of '
                    "the training rows. Check its unit, its decimal mark, and any code for a missing value."
                )


def _ends(values: np.ndarray, by_column: bool) -> np.ndarray:
    matrix = values if by_column else values.reshape(-1, 1)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a column that is all gaps
        return np.array([np.nanmin(matrix, axis=0), np.nanmax(matrix, axis=0)], np.float64)

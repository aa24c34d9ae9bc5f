"""A fold's preprocessing: fitted on its training rows alone, in float64, and stored as entries of preprocessing.json.

An array is scaled. In a table's columns missing values are filled, categories spread out and numbers scaled.
"""

import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parallel_trainer.runtime.arrays import blocks, row_blocks
from parallel_trainer.runtime.info import Channels
from parallel_trainer.support.text import counted, listing

Json = dict[str, Any]
"""A JSON object of preprocessing.json or export.json."""

Categories = dict[str, list[str]]
"""The labels of each categorical column, in the order of their places in the input."""


_FAR = 3  # times the training range, beyond either end
_SAMPLE_VALUES = 2**20  # of an array. A table's columns are read whole


@dataclass(frozen=True)
class Scaling:
    """`(x - mean) / std`, where both are shaped to broadcast against one row."""

    mean: np.ndarray
    std: np.ndarray
    lengths: str | None = None  # the input that says where each row's padding starts; padding stays 0

    def apply(self, rows: np.ndarray) -> np.ndarray:
        centred = rows - self.mean
        centred /= self.std
        return centred

    def undo(self, rows: np.ndarray) -> np.ndarray:
        """Reverse a scaling of flat rows, for rows of any shape."""
        return (rows.reshape(len(rows), -1) * self.std + self.mean).reshape(rows.shape)


def infer_channels(row_shape: tuple[int, ...]) -> Channels:
    """Guess the channel axis: none for (28, 28), last for (200, 6) and (32, 32, 3), otherwise first."""
    if len(row_shape) == 2 and row_shape[0] == row_shape[1]:
        return "none"
    if len(row_shape) >= 2 and row_shape[-1] < row_shape[0] and (len(row_shape) == 2 or row_shape[-1] <= 4):
        return "last"
    return "first"


def fit_scaling(array: np.ndarray, rows: np.ndarray, channels: Channels, weights: np.ndarray | None = None) -> Scaling:
    """Fit per column or, for more axes, per channel. A constant column is centred and not scaled.

    `weights` has one for each of `rows`, which counts as that many copies of it.
    """
    kept = 1 if array.ndim == 2 else {"first": 1, "last": array.ndim - 1, "none": None}[channels]
    axes = tuple(axis for axis in range(array.ndim) if axis == 0 or axis != kept)
    cuts = list(blocks(len(rows), math.prod(array.shape[1:])))
    count = len(rows) * math.prod(array.shape[axis] for axis in axes[1:])

    def block(cut: slice) -> np.ndarray:
        return array.take(rows[cut], axis=0).astype(np.float64)

    shares = (
        None
        if weights is None or not weights.any()
        else (weights / weights.mean()).reshape(-1, *[1] * (array.ndim - 1))
    )

    def total(values: np.ndarray, cut: slice) -> np.ndarray:
        return (values if shares is None else values * shares[cut]).sum(axes, keepdims=True)

    mean = np.sum([total(block(cut), cut) for cut in cuts], axis=0) / count
    squares = np.sum([total(np.square(block(cut) - mean), cut) for cut in cuts], axis=0)
    std = np.sqrt(squares / count)
    std[std <= np.abs(mean) * count * np.finfo(np.float64).eps] = 1.0
    return Scaling(mean[0], std[0])


def fit_target_scaling(targets: np.ndarray, weights: np.ndarray | None) -> Scaling:
    """Fit each column of the training rows' targets on the values that are there."""
    known = ~np.isnan(targets)
    if known.all():
        return fit_scaling(targets, np.arange(len(targets)), "first", weights)
    each = [
        fit_scaling(column[:, None], np.flatnonzero(own), "first", None if weights is None else weights[own])
        if own.any()
        else Scaling(np.zeros(1), np.ones(1))
        for column, own in zip(targets.T, known.T, strict=True)
    ]
    return Scaling(np.concatenate([own.mean for own in each]), np.concatenate([own.std for own in each]))


def fit_padded_scaling(
    array: np.ndarray, lengths: np.ndarray, lengths_name: str, weights: np.ndarray | None
) -> Scaling:
    """Fit per channel, on the steps that are not padding."""
    steps = array[np.arange(array.shape[1]) < lengths[:, None]] if lengths.any() else array[:, 0]
    of_steps = weights.repeat(lengths) if weights is not None and lengths.any() else None
    flat = fit_scaling(steps.reshape(len(steps), -1), np.arange(len(steps)), "first", of_steps)
    return Scaling(flat.mean.reshape(array.shape[2:]), flat.std.reshape(array.shape[2:]), lengths_name)


@dataclass(frozen=True)
class Encoding:
    """Applies to a matrix with NaN for a missing number, and for a category its index, or -1 if it is unknown."""

    columns: list[str]
    categories: Categories
    fill: np.ndarray  # for each column of numbers
    scaling: Scaling | None  # of the columns of numbers
    seen: np.ndarray  # for each category of each column: whether a training row has it
    unused: np.ndarray  # for each column of numbers: whether the training rows have no two values in it
    kept: np.ndarray  # for each column of numbers: whether a missing value stays NaN
    as_codes: bool = False  # all its columns are categories, and each becomes its index plus 1, or 0 if it is unknown

    def apply(self, rows: np.ndarray) -> np.ndarray:
        numbers, labels, places, first = self._layout
        if self.as_codes:
            codes = rows.astype(np.int64)
            return np.where((codes >= 0) & self.seen[first + codes], codes + 1, 0)
        values = rows[:, numbers] if self.categories else rows
        is_filled = (np.isnan(values) & ~self.kept) | self.unused  # an unused column's weights are still random
        values = np.where(is_filled, self.fill, values)
        values = self.scaling.apply(values) if self.scaling else values
        if not self.categories:
            return values
        encoded = np.zeros((len(rows), len(numbers) + len(self.seen)))
        encoded[:, places[numbers]] = values
        codes = rows[:, labels].astype(np.int64)
        # The weights of a category that training never saw are still random, so it counts as unknown.
        row, column = np.nonzero((codes >= 0) & self.seen[first + codes])
        encoded[row, places[labels][column] + codes[row, column]] = 1
        return encoded

    @functools.cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Which columns are numbers and which labels, where each starts in the input, and each label in `seen`."""
        is_label = np.array([name in self.categories for name in self.columns])
        sizes = np.array(widths(self.columns, self.categories))
        first = sizes[is_label].cumsum() - sizes[is_label]
        return np.flatnonzero(~is_label), np.flatnonzero(is_label), sizes.cumsum() - sizes, first


def widths(columns: list[str], categories: Categories) -> list[int]:
    return [len(categories[name]) if name in categories else 1 for name in columns]


def fit_encoding(
    training: np.ndarray,
    columns: list[str],
    categories: Categories,
    weights: np.ndarray | None = None,
    *,
    normalize: bool,
    as_codes: bool = False,
    keeps_nan: bool = False,
) -> Encoding:
    """Fit on a fold's training rows. A missing value takes the column's median, or 0 if the column is empty."""
    if weights is not None:
        training, weights = (training[weights > 0], weights[weights > 0]) if weights.any() else (training, None)
    numbers = training[:, [name not in categories for name in columns]].copy(order="C")
    fill = np.nan_to_num(_medians(numbers, weights)) if numbers.size else np.zeros(0)
    filled = np.where(np.isnan(numbers), fill, numbers)
    scaling = fit_scaling(filled, np.arange(len(filled)), "first", weights) if normalize and numbers.size else None
    seen = [
        np.isin(np.arange(len(categories[name])), training[:, at])
        for at, name in enumerate(columns)
        if name in categories
    ]
    kept = keeps_nan & np.isnan(numbers).any(axis=0) & ~np.isnan(numbers).all(axis=0)
    unused = (filled == fill).all(axis=0) & ~kept
    return Encoding(
        columns, categories, fill, scaling, np.concatenate([np.zeros(0, bool), *seen]), unused, kept, as_codes
    )


def _medians(numbers: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Of each column, as if each row came as often as its weight says."""
    if weights is None:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a column without a value
            return np.nanmedian(numbers, axis=0).reshape(-1)
    order = np.argsort(numbers, axis=0)
    ranked = np.take_along_axis(numbers, order, axis=0)
    below = np.cumsum(np.where(np.isnan(ranked), 0, weights[order]), axis=0)
    middles = [(below >= below[-1] / 2).argmax(axis=0), (below > below[-1] / 2).argmax(axis=0)]
    return np.take_along_axis(ranked, np.array(middles), axis=0).mean(axis=0)


def as_entry(scaling: Scaling | Encoding | None) -> Json:
    if isinstance(scaling, Encoding):
        return {
            "columns": _columns(scaling),
            **as_entry(scaling.scaling),
            **({"codes": True} if scaling.as_codes else {}),
        }
    entry: Json = {"mean": scaling and scaling.mean.tolist(), "std": scaling and scaling.std.tolist()}
    return entry | ({"lengths": scaling.lengths} if scaling and scaling.lengths else {})


def from_entry(entry: Json) -> Scaling | Encoding | None:
    mean, columns = entry["mean"], entry.get("columns")
    scaling = None if mean is None else Scaling(np.array(mean), np.array(entry["std"]), entry.get("lengths"))
    if columns is None:
        return scaling
    unseen = [set(column.get("unseen", ())) for column in columns]
    seen = [
        label not in own for column, own in zip(columns, unseen, strict=True) for label in column.get("categories", ())
    ]
    return Encoding(
        [column["name"] for column in columns],
        {column["name"]: column["categories"] for column in columns if "categories" in column},
        np.array([column["fill"] for column in columns if "fill" in column]),
        scaling,
        np.array(seen, bool),
        np.array([column.get("unused", False) for column in columns if "fill" in column], bool),
        np.array([column.get("nan", False) for column in columns if "fill" in column], bool),
        entry.get("codes", False),
    )


def _columns(encoding: Encoding) -> list[Json]:
    fills, seen = iter(encoding.fill.tolist()), iter(encoding.seen.tolist())
    marks = {"unused": iter(encoding.unused), "nan": iter(encoding.kept)}
    return [
        {"name": name, "categories": labels, "unseen": [label for label in labels if not next(seen)]}
        if (labels := encoding.categories.get(name))
        else {"name": name, "fill": next(fills), **{mark: True for mark, own in marks.items() if next(own)}}
        for name in encoding.columns
    ]


def training_range(values: np.ndarray, rows: np.ndarray, *, by_column: bool) -> list[list[float]]:
    """Return the least and the greatest value: of each column of a table, or of an array as a whole."""
    step = 1 if by_column else max(1, len(rows) * values[0].size // _SAMPLE_VALUES)
    return np.nan_to_num(_ends(values[rows[::step]], by_column)).T.tolist()


def doubtful_values(arrays: Sequence[np.ndarray], entries: Sequence[Json]) -> list[str]:
    """Return warnings about new rows. `entries` are the inputs of preprocessing.json."""
    return [*_wholly_missing(arrays, entries), *_far_values(arrays, entries)]


def _wholly_missing(arrays: Sequence[np.ndarray], entries: Sequence[Json]) -> Iterator[str]:
    tables = [(values, entry["columns"]) for values, entry in zip(arrays, entries, strict=False) if "columns" in entry]
    pairs = [pair for values, columns in tables for pair in zip(values.T, columns, strict=True)]
    missing = {own["name"]: _is_missing(values, own) for values, own in pairs if not own.get("unused")}
    if blank := [f'"{name}"' for name, own in missing.items() if own.all() and len(own) > 1]:
        yield f"No row has a value for {listing(blank)}, so every prediction does without. Check the table."
    if missing and len(tables) == len(entries) and len(rows := np.flatnonzero(np.all(list(missing.values()), axis=0))):
        yield f"{counted(rows, 'row')} ({listing(rows)}, from 0) without any value got a prediction all the same."


def _is_missing(values: np.ndarray, column: Json) -> np.ndarray:
    if "categories" not in column:
        return np.isnan(values)
    labels = column["categories"]
    return (values < 0) | (values == (labels.index("") if "" in labels else -1))


def _far_values(arrays: Sequence[np.ndarray], entries: Sequence[Json]) -> Iterator[str]:
    """Integers may be tokens or lengths, and are passed over."""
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
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a column without a value
        return np.array([np.nanmin(matrix, axis=0), np.nanmax(matrix, axis=0)], np.float64)

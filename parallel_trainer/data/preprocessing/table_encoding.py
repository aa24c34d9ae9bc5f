"""A table's columns as a model's input: gaps are filled, categories spread out and numbers scaled, per fold."""

import functools
import warnings
from dataclasses import dataclass

import numpy as np

from parallel_trainer.data.preprocessing.scaling import Scaling, fit_scaling

Categories = dict[str, list[str]]
"""The labels of each categorical column, in the order of their places in the input."""


@dataclass(frozen=True)
class Encoding:
    """Applies to a matrix with NaN for a missing number, and for a category its index, or -1 if it is unknown."""

    columns: list[str]
    categories: Categories
    fill: np.ndarray  # for each column of numbers
    scaling: Scaling | None  # of the columns of numbers
    seen: np.ndarray  # for each category of each column: whether a training row has it
    as_codes: bool = False  # all its columns are categories, and each becomes its index plus 1, or 0 if it is unknown

    def apply(self, rows: np.ndarray) -> np.ndarray:
        numbers, labels, places, first = self._layout
        if self.as_codes:
            codes = rows.astype(np.int64)
            return np.where((codes >= 0) & self.seen[first + codes], codes + 1, 0)
        values = rows[:, numbers] if self.categories else rows
        values = np.where(np.isnan(values), self.fill, values)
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
    training: np.ndarray, columns: list[str], categories: Categories, *, normalize: bool, as_codes: bool = False
) -> Encoding:
    """Fit on a fold's training rows. A gap takes the column's median, or 0 if the column has no value at all."""
    numbers = training[:, [name not in categories for name in columns]].copy(order="C")
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        fill = np.nan_to_num(np.nanmedian(numbers, axis=0)).reshape(-1) if numbers.size else np.zeros(0)
    filled = np.where(np.isnan(numbers), fill, numbers)
    scaling = fit_scaling(filled, np.arange(len(filled)), "first") if normalize and numbers.size else None
    seen = [
        np.isin(np.arange(len(categories[name])), training[:, at])
        for at, name in enumerate(columns)
        if name in categories
    ]
    return Encoding(columns, categories, fill, scaling, np.concatenate([np.zeros(0, bool), *seen]), as_codes)

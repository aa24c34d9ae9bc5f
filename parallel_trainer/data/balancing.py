"""Stratifies by several labels or by numbers: deals rows, or whole groups, so that each fold gets its share of each.

As in iterative stratification (Sechidis et al., 2011), those with the rarest value go first, each to the fold that
lacks it most. Few groups can fall badly that way, so they are then exchanged for as long as that helps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_BINS = 10
_MOST_COMBINATIONS = 200
_OF_THE_TARGETS = 8  # times as important as the other strata
_MOST_EXCHANGED = 300  # units


class Strata(NamedTuple):
    numbers: np.ndarray  # (rows, columns): the strata that each row is in
    importance: np.ndarray  # of each stratum

    def of(self, rows: np.ndarray) -> "Strata":
        return self._replace(numbers=self.numbers[rows])


def strata_of(targets: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> Strata:
    """A column of labels has a stratum for each, and a quantity one for each tenth."""
    codes = [_codes(column) for column in (*targets, *others)]
    combined = np.unique(np.column_stack(codes), axis=0, return_inverse=True)[1].reshape(-1)
    if len(codes) > 1 and combined.max() < _MOST_COMBINATIONS:
        codes.append(combined)
    codes.append(np.zeros_like(combined))  # for the folds' sizes
    sizes = np.array([own.max() + 1 for own in codes])
    importance = np.where(np.arange(len(codes)) < len(targets), _OF_THE_TARGETS, 1).repeat(sizes)
    return Strata(np.column_stack(codes) + sizes.cumsum() - sizes, importance)


def _codes(column: np.ndarray) -> np.ndarray:
    values, codes = np.unique(column, return_inverse=True)
    if column.dtype.kind not in "iuf" or len(values) <= 2 * _BINS:
        return codes
    is_known = ~np.isnan(column)
    edges = np.quantile(column[is_known], np.arange(1, _BINS) / _BINS, method="lower")
    return np.where(is_known, np.searchsorted(edges, column), _BINS)


def dealt(strata: Strata, units: np.ndarray | None, shares: Sequence[float], seed: int) -> np.ndarray:
    """Return each row's part, such that the chi-squared distance from even shares is small. A unit stays together."""
    numbers, wanted = strata.numbers, np.array(shares)
    unit_of = np.arange(len(numbers)) if units is None else np.unique(units, return_inverse=True)[1]
    totals = np.bincount(numbers.ravel(), minlength=len(strata.importance)).clip(min=1)
    weights = strata.importance * 2**24 // totals + 1  # whole numbers, so that every machine sums them alike
    members = np.split(np.argsort(unit_of, kind="stable"), np.bincount(unit_of).cumsum()[:-1])
    held = [np.unique(numbers[rows], return_counts=True) for rows in members]
    shuffled = np.random.default_rng(seed).permutation(len(held))
    rarity = np.array([(counts / totals[own]).max() for own, counts in held])
    filled, parts = np.zeros((len(shares), len(totals)), np.int64), np.zeros(len(held), np.int64)
    for unit in shuffled[np.argsort(-rarity[shuffled], kind="stable")].tolist():
        own, counts = held[unit]
        parts[unit] = part = ((2 * filled[:, own] + counts) @ (counts * weights[own]) / wanted).argmin()
        filled[part, own] += counts
    if units is not None and len(held) <= _MOST_EXCHANGED:
        counts = np.array([np.bincount(numbers[rows].ravel(), minlength=len(totals)) for rows in members])
        _exchange(parts, counts * weights @ counts.T, wanted)
    return parts[unit_of]


def _exchange(parts: np.ndarray, products: np.ndarray, shares: np.ndarray) -> None:
    """Have the two units change parts that gain most by it, again and again. `products` are of their counts."""
    apart = products.diagonal()[:, None] + products.diagonal() - 2 * products
    for _ in range(len(parts)):
        with_part = np.array([products[parts == part].sum(axis=0) for part in range(len(shares))])[parts]
        change = (2 * (with_part - with_part.diagonal()[:, None]) + apart) / shares[parts, None]
        both = np.where(parts[:, None] == parts, 0, change + change.T)
        first, second = divmod(int(both.argmin()), len(parts))
        if both[first, second] >= 0:
            return
        parts[[first, second]] = parts[[second, first]]

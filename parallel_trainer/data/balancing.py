"""Stratifies by several labels or by numbers: deals rows, or whole groups, so that each fold gets its share of each.

As in iterative stratification (Sechidis et al., 2011), those with the rarest value go first, each to the fold that
lacks it most.
"""

from collections.abc import Sequence

import numpy as np

_BINS = 10
_MOST_COMBINATIONS = 200


def strata_of(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return (rows, strata): the numbers of the strata that each row is in. A quantity has one for each tenth."""
    codes = [_codes(column) for column in columns]
    combined = np.unique(np.column_stack(codes), axis=0, return_inverse=True)[1].reshape(-1)
    if len(codes) > 1 and combined.max() < _MOST_COMBINATIONS:
        codes.append(combined)
    codes.append(np.zeros_like(combined))  # for the folds' sizes
    return np.column_stack(codes) + np.cumsum([0, *(own.max() + 1 for own in codes[:-1])])


def _codes(column: np.ndarray) -> np.ndarray:
    values, codes = np.unique(column, return_inverse=True)
    if column.dtype.kind not in "iuf" or len(values) <= 2 * _BINS:
        return codes
    is_known = ~np.isnan(column)
    edges = np.quantile(column[is_known], np.arange(1, _BINS) / _BINS, method="lower")
    return np.where(is_known, np.searchsorted(edges, column), _BINS)


def dealt(strata: np.ndarray, units: np.ndarray | None, shares: Sequence[float], seed: int) -> np.ndarray:
    """Return each row's part. The rows of a unit stay together."""
    unit_of = np.arange(len(strata)) if units is None else np.unique(units, return_inverse=True)[1]
    totals = np.bincount(strata.ravel())
    members = np.split(np.argsort(unit_of, kind="stable"), np.bincount(unit_of).cumsum()[:-1])
    held = [np.unique(strata[rows], return_counts=True) for rows in members]
    shuffled = np.random.default_rng(seed).permutation(len(held))
    rarity = np.array([(counts / totals[own]).max() for own, counts in held])
    filled, parts, wanted = np.zeros((len(shares), len(totals))), np.zeros(len(held), np.int64), np.array(shares)
    for unit in shuffled[np.argsort(-rarity[shuffled], kind="stable")].tolist():
        own, counts = held[unit]
        # What each choice adds to the chi-squared distance from even shares.
        parts[unit] = part = (((filled[:, own] + counts / 2) * (counts / totals[own])).sum(axis=1) / wanted).argmin()
        filled[part, own] += counts
    return parts[unit_of]

"""Cuts rows into folds, or sets a share aside, by scikit-learn's splitters. Rows that belong together stay so."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parallel_trainer.config.data import Split
from parallel_trainer.data import balancing, sklearn_preload
from parallel_trainer.data.sklearn_preload import SplitterSpec
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted

Pair = tuple[np.ndarray, np.ndarray]
"""Training rows and held-out rows."""

_K_FOLDS = {
    "kfold": "KFold",
    "stratified": "StratifiedKFold",
    "group": "GroupKFold",
    "stratified_group": "StratifiedGroupKFold",
}


@dataclass(frozen=True)
class Splitter:
    """Splits any subset of the rows in the manner of `config.kind`."""

    config: Split
    strata: np.ndarray | None
    groups: np.ndarray | None = None
    groups_name: str | None = None
    originals: np.ndarray | None = None  # without groups: for each row, the one that it is a copy of, or itself
    gap_in_time: int | None = None  # if the split is in time: how many rows to leave out before held-out ones
    times: np.ndarray | None = None  # and when each row was recorded, if more is known than their order
    balanced: balancing.Strata | None = None  # if folds are stratified by more than one class

    @property
    def units(self) -> np.ndarray | None:
        return self.originals if self.groups is None else self.groups

    def folds(self, rows: np.ndarray, count: int, seed: int, key: str) -> list[Pair]:
        """Return `count` folds; `key` is the setting that asked for that many."""
        available = len(rows) if self.units is None else len(np.unique(self.units[rows]))
        if count > available:
            what = f'"{self.groups_name}" has' if self.groups is not None else "there are"
            unit = counted(available, "row" if self.groups is None else "group")
            other = ", or group by another column" if self.groups is not None else ""
            raise InputError(
                f"{key} is {count}, but {what} only {unit}.\nSet {key} to {available} or fewer{other}.", key
            )
        if self.gap_in_time is not None:
            spec = SplitterSpec("TimeSeriesSplit", {"n_splits": count, "gap": self.gap_in_time})
            plain = replace(self, groups=None, originals=None)
            return [self._apart(*pair) for pair in plain.apply(spec, self.in_time(rows), key)]
        if self.balanced is not None:
            parts = self._dealt(rows, [1 / count] * count, seed)
            return [(rows[parts != part], rows[parts == part]) for part in range(count)]
        kind = self.config.kind if self.config.kind in _K_FOLDS else default_kind(self.strata, self.groups)
        return self.apply(
            SplitterSpec(_K_FOLDS[kind], {"n_splits": count, "shuffle": True, "random_state": seed}), rows, key
        )

    def members(self, rows: np.ndarray, count: int, seed: int) -> list[Pair]:
        """Return each member's training and inner rows. In time, the inner rows share out the later half."""
        if self.gap_in_time is None:
            return [self.with_two_classes(*pair, seed) for pair in self.folds(rows, count, seed, "split.bag")]
        pairs = [self.carve(rows, 1 / (2 * count), seed, "split.bag")]
        for taken in range(1, count):
            pairs.append(self.carve(pairs[-1][0], 1 / (2 * count - taken), seed, "split.bag"))
        return pairs

    def one_group_out(self, rows: np.ndarray) -> list[Pair]:
        return self.apply(SplitterSpec("LeaveOneGroupOut", {}), rows, "split.kind")

    def carve(self, rows: np.ndarray, fraction: float, seed: int, key: str) -> Pair:
        """Set a fraction aside: of the groups, or the latest rows, or of each class."""
        if self.gap_in_time is not None:
            rows, start = self.in_time(rows), len(rows) - math.ceil(fraction * len(rows))
            return self._apart(np.sort(rows[: max(0, start - self.gap_in_time)]), np.sort(rows[start:]))
        if self.balanced is not None and (aside := self._dealt(rows, [1 - fraction, fraction], seed) == 1).any():
            return rows[~aside], rows[aside]
        splitter, distinct = "ShuffleSplit", self._distinct(rows)
        if self.groups is not None:
            splitter = "GroupShuffleSplit"
        elif self.strata is not None and self.config.kind != "kfold":
            counts = np.unique(self.strata[distinct], return_counts=True)[1]
            if counts.min() > 1 and len(counts) + 1 <= min(fraction, 1 - fraction) * len(distinct):
                splitter = "StratifiedShuffleSplit"
        return self.apply(
            SplitterSpec(splitter, {"n_splits": 1, "test_size": fraction, "random_state": seed}), rows, key
        )[0]

    def with_two_classes(self, train: np.ndarray, inner: np.ndarray, seed: int) -> Pair:
        """Rows of one class could choose nothing, so they get a row or a group of another, if one can be spared."""
        if self.strata is None or self.gap_in_time is not None or len(np.unique(self.strata[inner])) != 1:
            return train, inner
        units = train if self.units is None else self.units[train]
        others = np.unique(units[self.strata[train] != self.strata[inner[0]]])
        if len(others) < 2:
            return train, inner
        moves = units == others[seed % len(others)]
        return train[~moves], np.sort(np.concatenate([inner, train[moves]]))

    def in_time(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.times is None else rows[np.argsort(self.times[rows], kind="stable")]

    def apply(self, splitter: Any, rows: np.ndarray, key: str, features: np.ndarray | None = None) -> list[Pair]:
        """Run a scikit-learn splitter on a subset of the rows. Copies follow the first of them."""
        dealt = self._distinct(rows)
        strata = None if self.strata is None else self.strata[dealt]
        groups = None if self.groups is None else self.groups[dealt]
        try:
            arguments = splitter, dealt if features is None else features, strata, groups
            found = (
                sklearn_preload.call(sklearn_preload.split, *arguments)
                if isinstance(splitter, SplitterSpec)
                else sklearn_preload.split(*arguments)
            )
        except ValueError as error:
            fix = (
                "Set split.inner to another share or, for the held-out rows to choose, to 0"
                if key == "split.inner"
                else f"Change {key} or split.kind"
            )
            raise InputError(f"{counted(rows, 'row')} cannot be split as asked: {error}\n{fix}.", key) from None

        def with_copies(side: np.ndarray) -> np.ndarray:
            originals = self.originals
            return np.sort(side if originals is None else rows[np.isin(originals[rows], originals[side])])

        return [(with_copies(dealt[train]), with_copies(dealt[held_out])) for train, held_out in found]

    def _dealt(self, rows: np.ndarray, shares: list[float], seed: int) -> np.ndarray:
        assert self.balanced is not None
        return balancing.dealt(self.balanced.of(rows), None if self.units is None else self.units[rows], shares, seed)

    def _distinct(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.originals is None else rows[np.unique(self.originals[rows], return_index=True)[1]]

    def _apart(self, train: np.ndarray, held_out: np.ndarray) -> Pair:
        """A group, or a date, that a cut in time runs through loses its earlier rows."""
        for labels in (self.units, self.times):
            train = train if labels is None else train[~np.isin(labels[train], labels[held_out])]
        return train, held_out


def default_kind(strata: np.ndarray | None, groups: np.ndarray | None) -> Any:
    if groups is None:
        return "kfold" if strata is None else "stratified"
    return "group" if strata is None else "stratified_group"

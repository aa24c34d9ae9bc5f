"""The kinds of split, on scikit-learn's splitters. None puts a group on both sides."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parallel_trainer import sklearn_preload
from parallel_trainer.config.data import Split
from parallel_trainer.sklearn_preload import SplitterSpec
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
    groups: np.ndarray | None
    groups_name: str | None
    gap_in_time: int | None  # if the rows are in order of time: how many to leave out before held-out ones

    def folds(self, rows: np.ndarray, count: int, seed: int, key: str) -> list[Pair]:
        """Return `count` folds; `key` is the setting that asked for that many."""
        available = len(rows) if self.groups is None else len(np.unique(self.groups[rows]))
        if count > available:
            what = f'"{self.groups_name}" has' if self.groups is not None else "there are"
            unit = counted(available, "row" if self.groups is None else "group")
            other = ", or group by another column" if self.groups is not None else ""
            raise InputError(
                f"{key} is {count}, but {what} only {unit}.\nSet {key} to {available} or fewer{other}.", key
            )
        if self.gap_in_time is not None:
            spec = SplitterSpec("TimeSeriesSplit", {"n_splits": count, "gap": self.gap_in_time})
            return [self._groups_apart(*pair) for pair in replace(self, groups=None).apply(spec, rows, key)]
        kind = self.config.kind if self.config.kind in _K_FOLDS else default_kind(self.strata, self.groups)
        return self.apply(
            SplitterSpec(_K_FOLDS[kind], {"n_splits": count, "shuffle": True, "random_state": seed}), rows, key
        )

    def one_group_out(self, rows: np.ndarray) -> list[Pair]:
        return self.apply(SplitterSpec("LeaveOneGroupOut", {}), rows, "split.kind")

    def carve(self, rows: np.ndarray, fraction: float, seed: int, key: str) -> Pair:
        """Set a fraction aside: of the groups, or the latest rows, or of each class."""
        if self.gap_in_time is not None:
            start = len(rows) - math.ceil(fraction * len(rows))
            return self._groups_apart(rows[: max(0, start - self.gap_in_time)], rows[start:])
        splitter = "ShuffleSplit"
        if self.groups is not None:
            splitter = "GroupShuffleSplit"
        elif self.strata is not None and self.config.kind != "kfold":
            counts = np.unique(self.strata[rows], return_counts=True)[1]
            if counts.min() > 1 and len(counts) + 1 <= min(fraction, 1 - fraction) * len(rows):
                splitter = "StratifiedShuffleSplit"
        return self.apply(
            SplitterSpec(splitter, {"n_splits": 1, "test_size": fraction, "random_state": seed}), rows, key
        )[0]

    def apply(self, splitter: Any, rows: np.ndarray, key: str, features: np.ndarray | None = None) -> list[Pair]:
        """Run a scikit-learn splitter on a subset of the rows."""
        strata = None if self.strata is None else self.strata[rows]
        groups = None if self.groups is None else self.groups[rows]
        try:
            arguments = splitter, rows if features is None else features, strata, groups
            found = (
                sklearn_preload.call(sklearn_preload.split, *arguments)
                if isinstance(splitter, SplitterSpec)
                else sklearn_preload.split(*arguments)
            )
            return [(np.sort(rows[train]), np.sort(rows[held_out])) for train, held_out in found]
        except ValueError as error:
            message = f"{counted(rows, 'row')} cannot be split as asked: {error}\nChange {key} or split.kind."
            raise InputError(message, key) from None

    def _groups_apart(self, train: np.ndarray, held_out: np.ndarray) -> Pair:
        """A group that a cut in time runs through loses its earlier rows."""
        return (train if self.groups is None else train[~np.isin(self.groups[train], self.groups[held_out])]), held_out


def default_kind(strata: np.ndarray | None, groups: np.ndarray | None) -> Any:
    if groups is None:
        return "kfold" if strata is None else "stratified"
    return "group" if strata is None else "stratified_group"

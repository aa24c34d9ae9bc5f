"""Draws an experiment's test set, folds and inner splits, and refuses any that would leak.

The kinds of split are scikit-learn's. The user may also give folds: as a column, as index arrays, or as a splitter.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parallel_trainer.config.data import Split
from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import is_object
from parallel_trainer.data import sklearn_preload
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.folds import ALL, NO_ROWS, FoldId, FoldRows, Splits
from parallel_trainer.data.formats.open import open_arrays
from parallel_trainer.data.loading import locate, open_data
from parallel_trainer.data.row_metadata import read_labels
from parallel_trainer.data.sklearn_preload import SplitterSpec
from parallel_trainer.data.source import Description, Source
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.machine import gibibytes, usable_memory
from parallel_trainer.support.seeds import Purpose, entropy, seed_globals
from parallel_trainer.support.text import counted, listing

MAX_FITS = 1_000_000

_TEST, _REPEAT, _INNER, _NESTED = range(4)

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


def resolve_split(split: Split, data: Description) -> Split:
    """Fill in the kind and the number of folds, and check that they suit the data."""
    if data.validation is not None:
        return split.model_copy(update={"kind": "holdout"})
    strata = data.targets.strata
    kind = split.kind or split.implied_kind or default_kind(strata, data.groups)
    if data.groups is not None and kind in ("kfold", "stratified", "time_series"):
        raise InputError(
            f"A {kind} split would ignore data.groups and put a group on both sides. "
            f"Set split.kind to {default_kind(strata, data.groups)}, or remove data.groups.",
            "split.kind",
        )
    if data.groups is None and "group" in kind:
        raise InputError(f"A {kind} split needs groups. Set data.groups to their array.", "split.kind")
    if strata is None and "stratified" in kind:
        other = default_kind(None, data.groups)
        raise InputError(f"A {kind} split needs one class per row. Set split.kind to {other}.", "split.kind")
    if kind == "holdout":
        return split.model_copy(update={"kind": kind, "holdout": split.holdout or 0.2})
    counts_itself = kind in ("given", "leave_one_group_out")
    return split.model_copy(update={"kind": kind, "folds": None if counts_itself else split.folds or 5})


def draw_splits(
    config: Config, source: Source, loader: PartLoader, warn: Callable[[str], None], trials: int = 1
) -> Splits:
    """Draw the splits of a resolved config."""
    split, data = config.split, source.description
    splitter = Splitter(
        split,
        data.targets.strata,
        data.groups,
        "data.path" if config.sequences else config.data.groups,
        split.gap if split.kind == "time_series" else None,
    )

    def seed(*indices: int) -> int:
        return entropy(split.seed, Purpose.SPLIT, *indices) % 2**32

    _check_size(split, data, trials)
    rows, test = np.arange(data.rows), NO_ROWS
    if split.kind == "given" and (split.inner or split.nested or (isinstance(split.test, float) and split.test)):
        gap = _gap_in_time(_given_folds(config, source, loader, splitter, rows), split.ordered, warn)
        splitter = replace(splitter, gap_in_time=gap)
    if isinstance(split.test, float) and split.test:
        rows, test = splitter.carve(rows, split.test, seed(_TEST), "split.test")

    def draw(repeat: int) -> list[Pair]:
        # The first repeat is scikit-learn's with shuffle=True and random_state=split.seed.
        state = seed(_REPEAT, repeat) if repeat else split.seed
        if data.validation is not None:
            return [(np.setdiff1d(rows, data.validation), np.intersect1d(rows, data.validation))]
        if split.kind == "given":
            return _given_folds(config, source, loader, splitter, rows)
        if split.kind == "leave_one_group_out":
            return splitter.one_group_out(rows)
        if split.holdout:
            return [splitter.carve(rows, split.holdout, state, "split.holdout")]
        return splitter.folds(rows, split.folds or 0, state, "split.folds")

    drawn = [pair for repeat in range(split.repeats) for pair in draw(repeat)]
    if not drawn:
        raise InputError("The given folds hold no row out. Give at least one fold.", "split")
    pairs = {FoldId(number): pair for number, pair in enumerate(drawn, 1)}
    if split.nested:
        for outer, (train, _) in enumerate(drawn, 1):
            nested = splitter.folds(train, split.nested, seed(_NESTED, outer), "split.nested")
            pairs |= {FoldId(outer, number): pair for number, pair in enumerate(nested, 1)}
    pairs[ALL] = rows, NO_ROWS
    folds = {}
    for fold, (train, held_out) in pairs.items():
        _check_fold(fold, train, held_out, data.groups)
        inner = NO_ROWS
        if split.inner:
            train, inner = splitter.carve(train, split.inner, seed(_INNER, *fold), "split.inner")
            _check_fold(fold, train, inner, data.groups)
        folds[fold] = FoldRows(train, held_out, inner)
    _warn_of_rare_classes(data, rows, split.folds or 0, warn)
    return Splits(folds, test, is_ordered=splitter.gap_in_time is not None and split.kind == "given")


def _check_size(split: Split, data: Description, trials: int) -> None:
    groups = len(np.unique(data.groups)) if split.kind == "leave_one_group_out" and data.groups is not None else 1
    folds = (split.folds or groups) * split.repeats * (1 + (split.nested or 0))
    fix = "Use fewer folds, repeats, nested folds or trials."
    if folds * trials > MAX_FITS:
        raise InputError(f"This is {folds * trials:,} fits in all, and the limit is {MAX_FITS:,}. {fix}", "split")
    nbytes, memory = 8 * folds * data.rows, usable_memory()
    if nbytes > memory:
        sizes = f"would take {gibibytes(nbytes)}, and {gibibytes(memory)} of memory are at hand"
        raise InputError(f"The row numbers of {folds:,} folds {sizes}. {fix}", "split")


def _gap_in_time(given: list[Pair], ordered: bool | None, warn: Callable[[str], None]) -> int | None:
    """If the rows are in order of time, return how many the given folds leave out before their held-out rows."""
    given = [(train, held_out) for train, held_out in given if len(train) and len(held_out)]
    gaps = [int(held_out[0] - train[-1]) - 1 for train, held_out in given]
    if ordered or (ordered is None and len(gaps) > 1 and min(gaps) >= 0):
        return max(0, min(gaps, default=0))
    by_size = sorted(given, key=lambda pair: len(pair[0]))
    grows = [np.isin(np.union1d(*a), b[0]).all() for a, b in itertools.pairwise(by_size)]
    if ordered is None and grows and all(grows):
        warn(
            "Each given fold trains on all the rows of the one before, as folds in time do, but the rows are not in "
            "that order. So split.inner, split.nested and split.test mix earlier and later rows. Sort the rows by "
            "time, or set split.ordered to false."
        )
    return None


def _check_fold(fold: FoldId, train: np.ndarray, held_out: np.ndarray, groups: np.ndarray | None) -> None:
    if not len(train) or (not len(held_out) and fold != ALL):
        side = "held-out" if len(train) else "training"
        raise InputError(f"Fold {fold} is empty: it has no {side} rows. Use fewer folds or more data.", "split")
    if len(np.unique(held_out)) < len(held_out):
        raise InputError(f"Fold {fold} holds a row out twice. List each held-out row once.", "split")
    shared = np.intersect1d(train, held_out)
    if len(shared):
        message = f"Fold {fold} both trains on and holds out rows {listing(shared)}. Keep each on one side."
        raise InputError(message, "split")
    if groups is not None and len(shared := np.intersect1d(groups[train], groups[held_out])):
        raise InputError(
            f"Fold {fold} has the groups {listing(shared)} on both sides. Use folds that keep each group whole, "
            "such as split.kind: group, or remove data.groups.",
            "split",
        )


def _warn_of_rare_classes(data: Description, rows: np.ndarray, folds: int, warn: Callable[[str], None]) -> None:
    strata, classes = data.targets.strata, data.targets.classes
    if strata is None or classes is None:
        return
    counts = np.bincount(strata[rows][strata[rows] != data.targets.ignore_index], minlength=len(classes))
    rare = [f"{classes[index]} ({counted(int(n), 'row')})" for index, n in enumerate(counts) if 0 < n < folds]
    if rare:
        warn(
            f"Some classes have fewer rows than the {folds} folds: {listing(rare)}. Some folds will hold none "
            "of them out, and metrics such as roc_auc are undefined there."
        )


def _given_folds(
    config: Config, source: Source, loader: PartLoader, splitter: Splitter, rows: np.ndarray
) -> list[Pair]:
    """Return the given folds, cut down to `rows`."""
    split, total = config.split, source.description.rows
    if split.column is not None:
        if config.data.path is None:
            raise InputError("split.column names an array, so data.path must name its file.", "split.column")
        with open_data(config.data, loader) as file:
            column = read_labels(file, split.column, total, "split.column")[rows]
        # As in scikit-learn's PredefinedSplit, -1 marks rows that are never held out.
        return [(rows[column != fold], rows[column == fold]) for fold in np.unique(column).tolist() if fold != -1]
    assert split.path is not None
    pairs: Any
    if is_object(split.path):
        pairs = loader.object(split.path, "split.path")
        if hasattr(pairs, "split"):
            seed_globals(split.seed, Purpose.SPLIT)  # for a splitter that shuffles without a random_state
            first = source.inputs[0].values if isinstance(source, ArraySource) else None
            features = None if first is None or isinstance(first, np.memmap) else first[rows]
            return splitter.apply(pairs, rows, "split.path", features)
    else:
        with open_arrays(locate(split.path, loader, "split.path"), "split.path") as file:
            train, held_out = (np.atleast_2d(file.read(name, "split.path")) for name in ("train_idx", "test_idx"))
        if len(train) != len(held_out):
            message = f"train_idx has {len(train)} folds and test_idx {len(held_out)}. Store one fold per row."
            raise InputError(message, "split.path")
        pairs = zip(train, held_out, strict=True)
    return [(_checked(train, rows, total), _checked(held_out, rows, total)) for train, held_out in pairs]


def _checked(indices: Any, rows: np.ndarray, total: int) -> np.ndarray:
    indices = np.asarray(indices)
    if indices.dtype.kind not in "iuf" or not np.isin(indices, np.arange(-1, total)).all():
        message = f"Fold indices must be row numbers from 0 to {total - 1}, or -1 to pad a shorter fold."
        raise InputError(message, "split.path")
    indices = np.sort(indices[indices >= 0].astype(np.int64))
    return indices[np.isin(indices, rows)]

"""Draws an experiment's test set, folds and inner splits, and refuses any that would leak."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from parallel_trainer.config.data import Split
from parallel_trainer.config.schema import Config
from parallel_trainer.data.source import Description, Source
from parallel_trainer.data.splitting.folds import ALL, NO_ROWS, FoldId, FoldRows, Splits
from parallel_trainer.data.splitting.given_folds import given_folds
from parallel_trainer.data.splitting.splitters import Pair, Splitter, default_kind
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.machine import gibibytes, usable_memory
from parallel_trainer.support.seeds import Purpose, entropy
from parallel_trainer.support.text import counted, listing

MAX_FITS = 1_000_000

_TEST, _REPEAT, _INNER, _NESTED = range(4)


def resolve_split(split: Split, data: Description) -> Split:
    """Fill in the kind and the number of folds, and check that they suit the data."""
    if data.validation is not None:
        return split.model_copy(update={"kind": "holdout"})
    strata = data.strata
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
        data.strata,
        data.groups,
        "data.path" if config.sequences else config.data.groups,
        split.gap if split.kind == "time_series" else None,
    )

    def seed(*indices: int) -> int:
        return entropy(split.seed, Purpose.SPLIT, *indices) % 2**32

    _check_size(split, data, trials)
    rows, test = np.arange(data.rows), NO_ROWS
    if split.kind == "given" and (split.inner or split.nested or (isinstance(split.test, float) and split.test)):
        gap = _gap_in_time(given_folds(config, source, loader, splitter, rows), split.ordered, warn)
        splitter = replace(splitter, gap_in_time=gap)
    if isinstance(split.test, float) and split.test:
        rows, test = splitter.carve(rows, split.test, seed(_TEST), "split.test")

    def draw(repeat: int) -> list[Pair]:
        # The first repeat is scikit-learn's with shuffle=True and random_state=split.seed.
        state = seed(_REPEAT, repeat) if repeat else split.seed
        if data.validation is not None:
            return [(np.setdiff1d(rows, data.validation), np.intersect1d(rows, data.validation))]
        if split.kind == "given":
            return given_folds(config, source, loader, splitter, rows)
        if split.kind == "leave_one_group_out":
            return splitter.one_group_out(rows)
        if split.holdout:
            return [splitter.carve(rows, split.holdout, state, "split.holdout")]
        return splitter.folds(rows, split.folds or 0, state, "split.folds")

    drawn = [pair for repeat in range(split.repeats) for pair in draw(repeat)]
    if not drawn:
        raise InputError("The given folds hold no row out. Give at least one fold.", "split")
    pairs = {FoldId(number): pair for number, pair in enumerate(drawn, 1)}
    for fold, (train, _) in list(pairs.items()) if split.nested else ():
        nested = splitter.folds(train, split.nested or 0, seed(_NESTED, fold.number), "split.nested")
        pairs |= {FoldId(fold.number, number): pair for number, pair in enumerate(nested, 1)}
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
    cure = "Use fewer folds, repeats, nested folds or trials."
    if folds * trials > MAX_FITS:
        raise InputError(f"This is {folds * trials:,} fits in all, and the limit is {MAX_FITS:,}. {cure}", "split")
    if (nbytes := 8 * folds * data.rows) > (memory := usable_memory()):
        sizes = f"would take {gibibytes(nbytes)}, and {gibibytes(memory)} of memory are at hand"
        raise InputError(f"The row numbers of {folds:,} folds {sizes}. {cure}", "split")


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
    if len(shared := np.intersect1d(train, held_out)):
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
            "of them out, and figures such as roc_auc are undefined there."
        )

"""Draws an experiment's test set, folds and inner splits, and refuses any that would leak.

The kinds of split are scikit-learn's. The user may also give folds: as a column, as index arrays, or as a splitter.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from parallel_trainer.config.data import Split
from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import is_object
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.balancing import Strata, strata_of
from parallel_trainer.data.folds import ALL, NO_ROWS, FoldId, FoldRows, Splits
from parallel_trainer.data.formats.open import open_arrays
from parallel_trainer.data.loading import locate, open_data
from parallel_trainer.data.row_metadata import read_labels, read_stratum
from parallel_trainer.data.source import Description, Source
from parallel_trainer.data.splitter import Pair, Splitter, default_kind
from parallel_trainer.data.times import read_times
from parallel_trainer.data.units import blocks_in_time, units_of
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.machine import gibibytes, usable_memory
from parallel_trainer.support.seeds import Purpose, entropy, seed_globals
from parallel_trainer.support.text import counted, listing

MAX_FITS = 1_000_000

_MOST_STRATIFIED = 1000  # targets
_TEST, _REPEAT, _INNER, _NESTED, _MEMBERS = range(5)


def resolve_split(split: Split, data: Description) -> Split:
    """Fill in the kind and the number of folds, and check that they suit the data."""
    if data.validation is not None:
        return split.model_copy(update={"kind": "holdout"})
    strata = NO_ROWS if split.stratify else data.targets.strata
    kind = split.kind or split.implied_kind or default_kind(strata, data.groups)
    if data.groups is not None and kind in ("kfold", "stratified", "time_series"):
        raise InputError(
            f"A {kind} split would ignore data.groups and put a group on both sides. "
            f"Set split.kind to {default_kind(strata, data.groups)}, or remove data.groups.",
            "split.kind",
        )
    if data.groups is None and "group" in kind:
        raise InputError(f"A {kind} split needs groups. Set data.groups to their array.", "split.kind")
    if strata is None and "stratified" in kind and not _target_columns(data):
        other = default_kind(None, data.groups)
        raise InputError(
            f"A {kind} split needs a few targets for each row. Set split.stratify, or split.kind to {other}.",
            "split.kind",
        )
    if kind == "holdout":
        return split.model_copy(update={"kind": kind, "holdout": split.holdout or 0.2})
    counts_itself = kind in ("given", "leave_one_group_out")
    return split.model_copy(update={"kind": kind, "folds": None if counts_itself else split.folds or 5})


def draw_splits(
    config: Config,
    source: Source,
    loader: PartLoader,
    warn: Callable[[str], None],
    trials: int = 1,
    *,
    inner_of_all: bool = True,
) -> Splits:
    """Draw the splits of a resolved config. Without `inner_of_all`, the final model keeps all its rows."""
    split, data = config.split, source.description

    def seed(*indices: int) -> int:
        return entropy(split.seed, Purpose.SPLIT, *indices) % 2**32

    _check_size(split, data, trials)
    rows, test = data.labelled, NO_ROWS
    units, notes = units_of(source, split.group_duplicates)
    as_given = _splitter(config, data, None, None)
    whole = _given_folds(config, source, loader, as_given, rows) if split.kind == "given" else []
    cuts_again = split.inner or split.bag or split.nested or (isinstance(split.test, float) and split.test)
    splitter = _splitter(config, data, units, _balanced(config, data, loader))
    splitter = _in_time(splitter, config, data, loader, whole, notes, cuts_again=bool(cuts_again))
    if isinstance(split.test, float) and split.test:
        rows, test = splitter.carve(rows, split.test, seed(_TEST), "split.test")

    def draw(repeat: int) -> list[Pair]:
        # The first repeat is scikit-learn's with shuffle=True and random_state=split.seed.
        state = seed(_REPEAT, repeat) if repeat else split.seed
        if data.validation is not None:
            return [(np.setdiff1d(rows, data.validation), np.intersect1d(rows, data.validation))]
        if split.kind == "given":
            return _given_folds(config, source, loader, as_given, rows) if len(test) else whole
        if split.kind == "leave_one_group_out":
            return splitter.one_group_out(rows)
        if split.holdout:
            return [splitter.carve(rows, split.holdout, state, "split.holdout")]
        return splitter.folds(rows, split.folds or 0, state, "split.folds")

    with _saying(notes if units is not None else []):
        drawn = [pair for repeat in range(split.repeats) for pair in draw(repeat)]
    if not drawn:
        raise InputError("The given folds hold no row out. Give at least one fold.", "split")
    if units is not None and (split.kind == "given" or data.validation is not None):
        notes = _kept_as_given(drawn, units, notes, warn)
    pairs = {FoldId(number): pair for number, pair in enumerate(drawn, 1)}
    if split.nested:
        for outer, (train, _) in enumerate(drawn, 1):
            nested = splitter.folds(train, split.nested, seed(_NESTED, outer), "split.nested")
            pairs |= {FoldId(outer, number): pair for number, pair in enumerate(nested, 1)}
    pairs[ALL] = rows, NO_ROWS
    folds = {}
    for fold, (train, held_out) in pairs.items():
        _check_fold(fold, train, held_out, data.groups)
        folds[fold] = FoldRows(train, held_out)
        if split.inner and (inner_of_all or fold != ALL):
            state = seed(_INNER, *fold.address)
            rest, inner = splitter.with_two_classes(*splitter.carve(train, split.inner, state, "split.inner"), state)
            folds[fold] = _with_inner(fold, FoldRows(train, held_out), rest, inner, data)
        if split.bag:
            for number, pair in enumerate(splitter.members(train, split.bag, seed(_MEMBERS, *fold.address)), 1):
                member = fold._replace(member=number)
                folds[member] = _with_inner(member, FoldRows(train, held_out), *pair, data)
    if splitter.gap_in_time is not None and data.groups is None:
        times = np.arange(data.rows) if splitter.times is None else splitter.times
        units = blocks_in_time(times, sum(len(held_out) for _, held_out in drawn))
    return Splits(folds, test, units, [*notes, *_rare_classes(data, rows, split.folds or 0)])


def _with_inner(fold: FoldId, whole: FoldRows, rest: np.ndarray, inner: np.ndarray, data: Description) -> FoldRows:
    _check_fold(fold, rest, inner, data.groups)
    return FoldRows(rest, whole.held_out, inner, whole.train[~np.isin(whole.train, np.concatenate([rest, inner]))])


def splitter_within(config: Config, source: Source, loader: PartLoader, splits: Splits) -> Splitter:
    """Return what cuts a fold's training rows as `splits` were cut."""
    data, units = source.description, units_of(source, config.split.group_duplicates).first_rows
    folds = (splits.rows(FoldId(number), with_inner=False) for number in range(1, splits.count + 1))
    pairs = [(own.train, own.held_out) for own in folds]
    splitter = _splitter(config, data, units, _balanced(config, data, loader))
    return _in_time(splitter, config, data, loader, pairs, [], cuts_again=True)


def _splitter(config: Config, data: Description, units: np.ndarray | None, balanced: Strata | None) -> Splitter:
    name = "data.path" if config.sequences else config.data.groups
    splitter = Splitter(config.split, data.targets.strata, data.groups, name, balanced=balanced)
    if units is None:
        return splitter
    return replace(splitter, originals=units) if data.groups is None else replace(splitter, groups=data.groups[units])


def _balanced(config: Config, data: Description, loader: PartLoader) -> Strata | None:
    """Return the strata of a split that scikit-learn cannot stratify."""
    names, classes, key = config.split.stratify, data.targets.strata, "split.stratify"
    if not names:
        return (
            strata_of(_target_columns(data), []) if classes is None and "stratified" in str(config.split.kind) else None
        )
    if config.data.path is None or config.sequences:
        raise InputError(f"{key} names columns or arrays, so data.path must name their file.", key)
    with open_data(config.data, loader) as file:
        columns = [read_stratum(file, name, data.rows, is_label=name in config.data.categorical) for name in names]
    return strata_of(_target_columns(data) if classes is None else [classes.astype(str)], columns)


def _target_columns(data: Description) -> list[np.ndarray]:
    values = data.targets.values
    return (
        []
        if values is None or values.ndim > 2 or values[0].size > _MOST_STRATIFIED
        else [*values.reshape(data.rows, -1).T]
    )


def _in_time(
    splitter: Splitter,
    config: Config,
    data: Description,
    loader: PartLoader,
    folds: list[Pair],
    notes: list[str],
    *,
    cuts_again: bool,
) -> Splitter:
    """Have the splitter follow time if the split does. `folds` count only if they are given."""
    split, given = config.split, [pair for pair in folds if all(map(len, pair))]
    if split.kind == "time_series":
        return replace(splitter, gap_in_time=split.gap, times=_times(config, data, loader, notes))
    if split.kind != "given":
        return splitter
    splitter = replace(splitter, times=_times(config, data, loader, notes) if split.time else None)
    splitter = replace(splitter, gap_in_time=_gap_in_time(given, splitter, data.labelled, cuts_again=cuts_again))
    if splitter.gap_in_time is not None:
        splitter = splitter if split.time else replace(splitter, times=_times(config, data, loader, notes))
        _check_order(given, splitter.times)
        if cuts_again:
            notes.append("The given folds follow time, so the splits within them do too (split.ordered).")
    return splitter


@contextmanager
def _saying(notes: list[str]) -> Iterator[None]:
    """Rows that were joined may be why there are too few."""
    try:
        yield
    except InputError as error:
        raise InputError("\n".join([str(error), *notes]), error.key) from None


def _kept_as_given(drawn: list[Pair], units: np.ndarray, notes: list[str], warn: Callable[[str], None]) -> list[str]:
    """Return the notes that still hold."""
    parted = np.unique(np.concatenate([held_out[np.isin(units[held_out], units[train])] for train, held_out in drawn]))
    if not len(parted):
        return notes
    warn(
        f"The folds are kept as given, but {counted(parted, 'held-out row')} ({listing(parted)}) are copies of a "
        "training row, or of its group under another spelling. So the scores are optimistic."
    )
    return [note for note in notes if "on one side" not in note]


def _times(config: Config, data: Description, loader: PartLoader, notes: list[str]) -> np.ndarray | None:
    name = config.split.time
    if name is False or (name is None and (config.data.path is None or config.sequences)):
        return None
    if config.data.path is None or config.sequences:
        raise InputError("split.time names a column or an array, so data.path must name its file.", "split.time")
    with open_data(config.data, loader) as file:
        times, note = read_times(file, name, data.rows)
    notes += [note] if note else []
    return times


def _check_size(split: Split, data: Description, trials: int) -> None:
    groups = len(np.unique(data.groups)) if split.kind == "leave_one_group_out" and data.groups is not None else 1
    folds = (split.folds or groups) * split.repeats * (1 + (split.nested or 0)) * (1 + (split.bag or 0))
    fix = "Use fewer folds, repeats, nested folds or trials."
    if folds * trials > MAX_FITS:
        raise InputError(f"This is {folds * trials:,} fits in all, and the limit is {MAX_FITS:,}. {fix}", "split")
    nbytes, memory = 8 * folds * data.rows, usable_memory()
    if nbytes > memory:
        sizes = f"would take {gibibytes(nbytes)}, and {gibibytes(memory)} of memory are at hand"
        raise InputError(f"The row numbers of {folds:,} folds {sizes}. {fix}", "split")


def _gap_in_time(given: list[Pair], splitter: Splitter, rows: np.ndarray, *, cuts_again: bool) -> int | None:
    """If the given folds follow time, return how many rows they leave out before their held-out rows."""
    ordered, places = splitter.config.ordered, np.zeros(rows.max() + 1, np.int64)
    places[splitter.in_time(rows)] = np.arange(len(rows))
    gaps = [int(places[held_out].min() - places[train].max()) - 1 for train, held_out in given]
    if ordered or (ordered is None and (splitter.config.time or (len(gaps) > 1 and min(gaps) >= 0))):
        return max(0, min(gaps, default=0))
    steps = itertools.pairwise(sorted(given, key=lambda pair: len(pair[0])))
    if ordered is None and cuts_again and len(given) > 1 and all(np.isin(np.union1d(*a), b[0]).all() for a, b in steps):
        raise InputError(
            "Each given fold trains on all the rows of the one before, as folds in time do, but the rows are not in "
            "that order. So an inner, nested or test split would mix earlier and later rows. Set split.time to the "
            "column that orders them, or split.ordered to false.",
            "split",
        )
    return None


def _check_order(given: list[Pair], times: np.ndarray | None) -> None:
    for number, (train, held_out) in enumerate(given, 1):
        if times is not None and times[train].max() > times[held_out].min():
            raise InputError(
                f"The given folds are in time, but fold {number} trains on later dates than it holds out. Sort the "
                "rows by date before the folds are drawn or, if time does not matter, set split.ordered to false.",
                "split",
            )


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


def _rare_classes(data: Description, rows: np.ndarray, folds: int) -> Iterator[str]:
    strata, classes = data.targets.strata, data.targets.classes
    if strata is None or classes is None:
        return
    counts = np.bincount(strata[rows][strata[rows] != data.targets.ignore_index], minlength=len(classes))
    rare = [f"{classes[index]} ({counted(int(n), 'row')})" for index, n in enumerate(counts) if 0 < n < folds]
    if rare:
        yield (
            f"Some classes have fewer rows than the {folds} folds: {listing(rare)}. Metrics that need every class are "
            "summed up on all held-out rows at once."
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

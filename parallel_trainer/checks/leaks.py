"""Finds held-out rows that a model has already seen: as duplicates of training rows, or through its warm start."""

from collections.abc import Iterator

import numpy as np

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.folds import NO_ROWS, FoldId, Splits
from parallel_trainer.runtime.arrays import row_blocks
from parallel_trainer.storage.run.data_digests import input_hashes
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial

_MOST_VALUES = 2**24  # larger data is not read again for this
_NOTABLE_SHARE = 0.01  # of the held-out rows
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 1000, 200
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_CHANCE_MATCHES = 1  # that short hashes may give between unrelated data


def duplicate_warnings(trial: Trial, splits: Splits) -> Iterator[str]:
    """Rows of a few categories repeat by chance, and are no leak."""
    source = trial.source
    if not isinstance(source, ArraySource) or sum(entry.values.size for entry in source.inputs) > _MOST_VALUES:
        return
    rows = source.description.rows
    matrices = [entry.values.reshape(rows, -1) for entry in source.inputs]
    _, twins = np.unique(sum(map(_row_hashes, matrices)), return_inverse=True)
    if twins.max() + 1 == rows:
        return
    scored, leaked = np.zeros(rows, bool), np.zeros(rows, bool)
    for fold, sides in splits.folds.items():
        unseen = sides.held_out if fold.number else splits.test
        scored[unseen] = True
        leaked[unseen] |= np.isin(twins[unseen], twins[sides.train])
    by_chance = rows**2 * np.prod([_chance_of_a_match(matrix) for matrix in matrices])
    if leaked.sum() > max(2, _NOTABLE_SHARE * scored.sum(), 10 * by_chance):
        yield (
            f"{counted(int(leaked.sum()), 'held-out row')} of {scored.sum():,} have the very inputs of a training row, "
            f"such as rows {listing(np.flatnonzero(twins == twins[leaked.argmax()]), limit=4)}, so scores will be too "
            "good. Remove the duplicates, or keep them together with data.groups."
        )


def _row_hashes(matrix: np.ndarray) -> np.ndarray:
    factors = np.random.default_rng(matrix.shape[1]).integers(2**63, size=matrix.shape[1], dtype=np.uint64) | 1
    hashes = np.empty(len(matrix), np.uint64)
    for block in row_blocks(matrix):
        bits = matrix[block].astype(np.float64).view(np.uint64)
        bits = (bits ^ bits >> 32) * _MIXER
        hashes[block] = ((bits ^ bits >> 29) * factors).sum(axis=1)
    return hashes


def _chance_of_a_match(matrix: np.ndarray) -> float:
    """Return how often two rows would agree if the columns were independent."""
    sample = matrix[:: max(1, len(matrix) // _SAMPLE_ROWS), :: max(1, matrix.shape[1] // _SAMPLE_COLUMNS)]
    counts = (np.unique(column, return_counts=True)[1] for column in sample.T)
    return float(np.prod([(own * (own - 1)).sum() / (len(sample) * (len(sample) - 1)) for own in counts]))


def leak_warning(fold: Fold, splits: Splits, run: RunFolder, file_of: tuple[int, FoldId] | None) -> str | None:
    """The warm start came from `run`; `file_of` is the trial and the fold, if it is one of that run's files."""
    config = fold.config.warm_start
    assert config is not None
    trial, source = file_of or (config.trial or 1, FoldId.parse(str(config.fold or fold.id)))
    seen, is_certain = _as_our_rows(run, trial, source, fold.trial)
    groups = fold.trial.source.description.groups
    if groups is not None:
        seen = np.flatnonzero(np.isin(groups, groups[seen]))
    sides = {f"fold {fold.id}'s held-out rows": fold.rows.held_out, "the test rows": splits.test}
    found = [f"{count} of {name}" for name, rows in sides.items() if (count := len(np.intersect1d(seen, rows)))]
    if not found:
        return None
    subject = "The warm start" if is_certain else "If its rows are these, in this order, the warm start"
    or_groups = "" if groups is None else ", or on their groups"
    return (
        f"{subject} was trained on {' and '.join(found)}{or_groups}, so the score will be "
        "too good. Give both runs the same folds, as split.kind: kfold or given does, and start each fold from its "
        "own: name the run folder, and leave warm_start.fold unset."
    )


def _as_our_rows(run: RunFolder, number: int, fold: FoldId, trial: Trial) -> tuple[np.ndarray, bool]:
    """Return the rows of this trial that a fold of the other run trained on, and whether that is certain."""
    splits, digest = run.splits(), run.record["trials"][number - 1]["data"]
    trained, data = splits.folds[fold].train, trial.source.description
    if digest == data.digest:
        return trained, True
    # The targets may differ, and the rows may be fewer, more, or in another order. Their inputs tell them.
    ours, theirs = input_hashes(trial), input_hashes((run.path, digest))
    if ours is not None and theirs is not None:
        if np.array_equal(ours, theirs):
            return trained, True
        values, counts = np.unique(theirs, return_counts=True)
        same = np.flatnonzero(np.isin(ours, np.intersect1d(values[counts == 1], theirs[trained])))
        if len(same) > _CHANCE_MATCHES:
            return same, True
    everything = [splits.test, *(side for rows in splits.folds.values() for side in (rows.train, rows.inner))]
    return trained if 1 + max(rows.max(initial=0) for rows in everything) == data.rows else NO_ROWS, False

"""Warns of data that trains without an error, but may not give the score that was meant."""

from collections.abc import Iterator

import numpy as np

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.folds import Splits
from parallel_trainer.data.row_metadata import spelling_variants
from parallel_trainer.runtime.arrays import row_blocks
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.fold.trial import Trial

_MOST_VALUES = 2**24  # larger data is not read again for this
_NOTABLE_SHARE = 0.01  # of the held-out rows
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 1000, 200
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def name_warnings(trial: Trial, *, classes_are_listed: bool) -> Iterator[str]:
    data = trial.source.description
    groups = np.zeros(0) if data.groups is None else np.unique(data.groups)
    if groups.dtype.kind == "U" and (variants := spelling_variants(map(str, groups))):
        yield (
            f"The groups {variants} count as two, so their rows can fall on both sides of a split. If they are one, "
            "spell them alike."
        )
    if groups.dtype.kind == "f" and np.abs(groups).max(initial=0) >= 2 ** (np.finfo(groups.dtype).nmant + 1):
        yield "The groups are floats too large to hold every digit, so some may have become one. Store them as text."
    texts = [label for label in data.targets.classes or () if isinstance(label, str)]
    if not classes_are_listed and (variants := spelling_variants(texts)):
        yield f"The labels {variants} count as two classes. Spell them alike, or list every class in data.classes."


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

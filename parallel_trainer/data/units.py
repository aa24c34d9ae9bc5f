"""Which rows must stay on one side of every split: those of a group, however it is spelt, and copies of a row."""

import math
from typing import NamedTuple

import numpy as np

from parallel_trainer.data.source import Source
from parallel_trainer.support.text import counted


class Units(NamedTuple):
    first_rows: np.ndarray | None  # for each row, the first of its unit. None where the groups say all
    notes: list[str]


def units_of(source: Source, group_duplicates: bool | None) -> Units:
    data, ties, notes = source.description, [], []
    if data.groups is not None and data.group_keys is not None:
        ties.append(_first_with(data.group_keys))
        is_variant = data.groups != data.groups[ties[0]]
        if is_variant.any():
            row = int(is_variant.argmax())
            notes.append(
                f'Groups that are spelt nearly alike, such as "{data.groups[ties[0][row]]}" and "{data.groups[row]}", '
                "stay on one side of each split."
            )
    hashes = source.row_hashes if group_duplicates is not False else None
    originals = hashes.originals(always=bool(group_duplicates)) if hashes else None
    is_parted = (
        None if originals is None else ties[0] != ties[0][originals] if ties else originals != np.arange(data.rows)
    )
    if originals is not None and is_parted is not None and is_parted.any():
        ties.append(originals)
        row, whole = int(is_parted.argmax()), ", and so do their groups" if data.groups is not None else ""
        notes.append(
            f"The data has {counted(int(is_parted.sum()), 'row')} with the very inputs of an earlier one, as row {row} "
            f"has those of row {originals[row]}. They stay on one side of each split{whole} (split.group_duplicates)."
        )
    return Units(_joined(ties) if notes else None, notes)


def blocks_in_time(times: np.ndarray, scored: int) -> np.ndarray:
    """Number runs of neighbouring rows, which are resampled as one since they depend on each other.

    Of the `scored` rows, as many are in a block as there are blocks. Rows of one time are never parted.
    """
    return np.searchsorted(np.sort(times), times) // math.isqrt(scored)


def _first_with(labels: np.ndarray) -> np.ndarray:
    _, first, which = np.unique(labels, return_index=True, return_inverse=True)
    return first[which]


def _joined(ties: list[np.ndarray]) -> np.ndarray:
    """A tie names a row for each row. Return the first row that each is tied to, through any others."""
    if len(ties) == 1:
        return ties[0]
    from scipy.sparse import coo_array, csgraph

    rows = len(ties[0])
    edges = coo_array((np.ones(2 * rows), (np.tile(np.arange(rows), 2), np.concatenate(ties))), shape=(rows, rows))
    return _first_with(csgraph.connected_components(edges, directed=False)[1])

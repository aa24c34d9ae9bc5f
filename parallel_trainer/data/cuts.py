"""How rows are cut into batches and shards. The cuts depend on the config alone, never on the workers."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # an export does without pydantic
    from parallel_trainer.config.schema import Train


def cuts(rows: int, size: int, *, join_single: bool = True) -> list[int]:
    """Return the boundaries of pieces of `size` rows, from 0 to `rows`.

    A last piece of one row joins the piece before it, because BatchNorm fails on one row.
    """
    starts = list(range(0, rows, size))
    if join_single and size > 1 and rows > 1 and rows % size == 1:
        starts.pop()
    return [*starts, rows]


def cut(rows: np.ndarray, size: int, *, join_single: bool = True) -> list[np.ndarray]:
    return [rows[start:stop] for start, stop in itertools.pairwise(cuts(len(rows), size, join_single=join_single))]


def batch_cuts(rows: int, config: Train) -> list[int]:
    """Return the boundaries of an epoch's batches."""
    return cuts(rows - rows % config.batch_size if config.drop_last else rows, config.batch_size)

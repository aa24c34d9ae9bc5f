"""Finds scored rows that a model has already seen: in its training data, or through its warm start."""

import numpy as np

from parallel_trainer.config.schema import Config
from parallel_trainer.data.row_hashes import RowHashes, Seen
from parallel_trainer.data.source import Source
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing


def overlap(seen: Seen, source: Source, rows: np.ndarray, of_such_rows: RowHashes | None = None) -> str | None:
    """Say what a model has seen of these rows. `of_such_rows` shows what chance gives, if more than `source` does."""
    data, hashes = source.description, source.row_hashes
    if data.groups is not None and data.group_keys is not None:
        shared = np.unique(data.groups[rows][np.isin(data.group_keys[rows], seen.groups)])
        if len(shared):
            return f"{len(shared):,} of the groups ({listing(shared, limit=4)})"
    count = hashes and len(rows) and seen.copies_among(hashes.values[rows], of_such_rows or hashes)
    return f"{count:,} of the {counted(rows, 'row')}" if count else None


def refuse_overlap(config: Config, problem: str, fix: str, key: str) -> str:
    """Return a warning in place of the refusal, if the config allows it."""
    if not config.split.allow_overlap:
        other = "If those only happen to be alike, or this is meant, set split.allow_overlap to true."
        raise InputError(f"{problem}, so the score would be too good. {fix} {other}", key)
    return f"{problem}, so the score may be too good (split.allow_overlap)."

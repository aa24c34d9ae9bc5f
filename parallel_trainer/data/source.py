"""What training needs from data, wherever it comes from, and the digest that identifies it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import xxhash

from parallel_trainer.config.data import Channels
from parallel_trainer.data.row_hashes import RowHashes, Seen, group_keys
from parallel_trainer.data.targets import Targets
from parallel_trainer.runtime.arrays import row_blocks
from parallel_trainer.runtime.preprocessing import Encoding, Scaling

Scalings = Sequence[Scaling | Encoding | None]
"""A fold's preprocessing: an entry for each input and then, if they are scaled, one for the targets."""


@dataclass(frozen=True)
class Description:
    rows: int
    input_shapes: tuple[tuple[int, ...], ...]
    channels: Channels
    targets: Targets
    groups: np.ndarray | None
    digest: str
    weights: np.ndarray | None = None  # float64, finite and at least 0; part of the digest
    ids: np.ndarray | None = None  # numbers or text; part of no digest
    validation: np.ndarray | None = None  # rows that came from a source of their own, to be the only fold
    stored_digest: str | None = None  # of all frames or items, where `digest` covers only some
    unlabelled: np.ndarray | None = None  # rows without a target. They hold another row's, and belong in no split
    notes: Sequence[str] = ()  # on how the file was read
    has_targets: bool = True  # False for rows that are only to be predicted
    group_codes: np.ndarray | None = None  # such as "007", where `groups` has their numbers

    @property
    def group_names(self) -> np.ndarray | None:
        """The groups as the user wrote them."""
        return self.groups if self.group_codes is None else self.group_codes

    @property
    def labelled(self) -> np.ndarray:
        rows = np.arange(self.rows)
        return rows if self.unlabelled is None else np.delete(rows, self.unlabelled)

    @functools.cached_property
    def group_keys(self) -> np.ndarray | None:
        return None if self.groups is None else group_keys(self.groups)


class Source(Protocol):
    description: Description

    warnings: list[str]

    slow: bool
    """Whether `fetch` waits on a disk. It then draws no random numbers, and may run ahead on a thread."""

    def check_unchanged(self) -> None:
        """Raise StorageError if values that were read may not have been those that were hashed."""

    @property
    def row_hashes(self) -> RowHashes | None:
        """Of each row's inputs. None for frames, which go with their videos."""

    def fit(self, rows: np.ndarray) -> Scalings:
        """Fit a fold's preprocessing on its training rows."""

    def fetch(self, rows: np.ndarray, training: bool, seed: int) -> Any:
        """Read rows. `seed` is for generators of the source's own."""

    def assemble(self, fetched: Any, scalings: Scalings, dtype: torch.dtype) -> tuple[Any, Any]:
        """Turn what `fetch` gave into `(inputs, target)`, which the caller may overwrite."""

    def restore(self, rows: np.ndarray, outputs: Any, targets: Any, scalings: Scalings) -> tuple[Any, Any]:
        """Bring a scored shard's outputs and targets, as arrays or dicts of them, back to the user's units."""


def seen_in(source: Source, rows: np.ndarray) -> Seen:
    hashes = {"rows": source.row_hashes.values if source.row_hashes else None, "groups": source.description.group_keys}
    return Seen(**{name: np.unique(own[rows]) for name, own in hashes.items() if own is not None})


def values_digest(*arrays: np.ndarray | None) -> str:
    """Return a digest that is the same for equal numbers of any width, or equal text."""
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(repr(None if array is None else array.shape).encode())
        if array is not None:
            for block in row_blocks(array):
                if array.dtype.kind == "U":
                    digest.update("".join(f"{text}\0" for text in array[block].flat).encode())
                else:
                    digest.update(np.ascontiguousarray(array[block], dtype="<f8").data)
    return digest.hexdigest()

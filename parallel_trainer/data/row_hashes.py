"""Tells rows by a hash of their inputs, to find copies: within the data, or of rows that a model has trained on.

Rows of a few categories are equal by chance, and are no leak. So equal rows count as copies only where there are far
more of them than independent columns would give.
"""

import base64
import functools
import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import xxhash

SAMPLE_ROWS = 1000

_SAMPLE_COLUMNS = 2000
_BEYOND_CHANCE = 10  # times as many
_FEWEST_DISTINCT = 20
_NOTABLE_SHARE = 0.01  # of the scored rows
_MOST_KEPT = 2**15  # hashes in a file of weights
_NONE = np.zeros(0, np.uint64)


@dataclass(frozen=True)
class RowHashes:
    values: np.ndarray  # uint64, for each row
    sample: Sequence[np.ndarray] | None  # the inputs of some rows, as matrices; None if they are no arrays of one shape

    @functools.cached_property
    def chance(self) -> float:
        """How often two rows would be equal if the columns were independent."""
        return 0.0 if self.sample is None else float(np.prod([_chance_of_a_match(own) for own in self.sample]))

    @functools.cached_property
    def is_a_design(self) -> bool:
        """Whether the rows are a few settings, each tried many times, whose columns may go together."""
        rows, distinct = len(self.values), len(np.unique(self.values))
        repeats_often = rows > (2 if distinct < _FEWEST_DISTINCT else 4) * distinct
        return repeats_often and (distinct < _FEWEST_DISTINCT or rows**2 * self.chance > 1e-3)

    def originals(self, *, always: bool = False) -> np.ndarray | None:
        """Return, for each row, the first one with its inputs; None unless there are copies."""
        rows = len(self.values)
        _, first, which, counts = np.unique(self.values, return_index=True, return_inverse=True, return_counts=True)
        is_common = counts > (rows if always else rows / 5)  # a kind of row, such as an empty text
        counts = counts[~is_common]
        copies, pairs = (counts - 1).sum(), (counts * (counts - 1)).sum()
        if not copies or not (always or (copies > 2 and pairs > _BEYOND_CHANCE * rows**2 * self.chance)):
            return None
        if self.is_a_design and not always:
            return None
        return np.where(is_common[which], np.arange(rows), first[which])


def hashes_of(matrix: np.ndarray, *, is_padded: bool = False) -> np.ndarray:
    """Hash rows as float32, so that a copy is known in whichever type it is stored, and however far it is padded."""
    content = as_float32(matrix)
    rows = (row.tobytes().rstrip(b"\0") for row in content) if is_padded else content
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(content))


def as_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.add(values, 0.0, dtype=np.float32, casting="unsafe", order="C")  # which turns −0 into 0


def _chance_of_a_match(matrix: np.ndarray) -> float:
    stride = 1 + matrix.shape[1] // _SAMPLE_COLUMNS
    columns = np.sort(np.nan_to_num(matrix[:, ::stride].astype(np.float64)), axis=0)
    places = np.arange(1, len(columns))[:, None]
    run_starts = np.maximum.accumulate(np.where(columns[1:] != columns[:-1], places, 0), axis=0)
    # Half a pair more, since a small sample may show none.
    return float(np.prod(((places - run_starts).sum(axis=0) + 0.5) / (places.sum() + 0.5)) ** stride)


def group_keys(groups: np.ndarray) -> np.ndarray:
    """Return a hash for each row's group, which is the same however its name is spelt or stored."""
    names, which = np.unique(groups, return_inverse=True)
    keys = (xxhash.xxh3_64_intdigest(_plainest(str(name)).encode(errors="replace")) for name in names.tolist())
    return np.fromiter(keys, np.uint64, len(names))[which]


def _plainest(name: str) -> str:
    """Leave out letter case, spaces, a closing full stop, a dash or zeros before a number, and a closing ".0"."""
    name = "".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"^([^\W\d_]*)(?:(?<=.)[-_])?0*(?=\d)", r"\1", re.sub(r"\.0?$", "", name))


@dataclass(frozen=True)
class Seen:
    """The rows and the groups that a model has been trained on. Of very many, only the lowest hashes are kept."""

    rows: np.ndarray = field(default_factory=lambda: _NONE)
    groups: np.ndarray = field(default_factory=lambda: _NONE)

    def __or__(self, other: Self) -> "Seen":
        return Seen(np.union1d(self.rows, other.rows), np.union1d(self.groups, other.groups))

    def as_text(self) -> str:
        lowest = {name: np.unique(hashes)[:_MOST_KEPT].astype("<u8") for name, hashes in vars(self).items()}
        return json.dumps({name: base64.b64encode(hashes.tobytes()).decode() for name, hashes in lowest.items()})

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(**{name: np.frombuffer(base64.b64decode(own), "<u8") for name, own in json.loads(text).items()})

    def copies_among(self, hashes: np.ndarray, of_such_rows: RowHashes) -> int:
        """Count the rows that it has seen, unless they are too few to matter, or no more than chance gives."""
        count = int(np.isin(hashes, self.rows).sum())
        kept = float(self.rows.max()) / 2**64 if len(self.rows) == _MOST_KEPT else 1
        if count <= _NOTABLE_SHARE * kept * len(hashes) or of_such_rows.is_a_design:
            return 0
        return count if count > _BEYOND_CHANCE * len(hashes) * len(self.rows) * of_such_rows.chance else 0

"""Folds as arrays of row numbers, each in ascending order."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import fold_name

NO_ROWS = np.zeros(0, dtype=np.int64)


class FoldId(NamedTuple):
    """Fold 0 is the final model, of every row. `nested` numbers the folds within a fold, and `member` a bag's."""

    number: int
    nested: int = 0
    member: int = 0

    @property
    def label(self) -> int | Literal["all"]:
        return self.number or "all"

    @property
    def bag(self) -> "FoldId":
        """The fold that it is a member of, or itself."""
        return self._replace(member=0)

    @property
    def address(self) -> tuple[int, ...]:
        """Its part in the address of a random stream."""
        return self if self.member else self[:2]

    @property
    def folder_name(self) -> str:
        return f"fold-{self}".replace(" ", "-")

    def __str__(self) -> str:
        return fold_name(self.label, self.nested, self.member)

    @classmethod
    def parse(cls, text: str) -> "FoldId":
        fold, _, member = text.replace("-", " ").partition(" member ")
        return (ALL if fold == "all" else cls(*map(int, fold.split("."))))._replace(member=int(member or 0))


ALL = FoldId(0)


@dataclass(frozen=True)
class FoldRows:
    train: np.ndarray
    held_out: np.ndarray
    inner: np.ndarray = field(default_factory=lambda: NO_ROWS)  # picks the epoch in place of `held_out`
    between: np.ndarray = field(default_factory=lambda: NO_ROWS)  # left out for the sake of `inner`, in a split in time


@dataclass(frozen=True)
class Splits:
    folds: dict[FoldId, FoldRows]
    test: np.ndarray
    units: np.ndarray | None = None  # a number for the rows that are resampled as one, unless those are the groups
    notes: Sequence[str] = ()  # on how they were drawn

    @property
    def count(self) -> int:
        """The number of ordinary folds, over all repeats."""
        return max(fold.number for fold in self.folds)

    def members(self, fold: FoldId) -> list[FoldId]:
        """Return those that a trial which bags has for this fold."""
        each = (fold._replace(member=number) for number in itertools.count(1))
        return list(itertools.takewhile(self.folds.__contains__, each))

    def rows(self, fold: FoldId, *, with_inner: bool) -> FoldRows:
        """A trial in which scores choose nothing trains on the inner rows too."""
        own = self.folds[fold]
        if with_inner or not len(own.inner):
            return own
        return FoldRows(np.sort(np.concatenate([own.train, own.inner, own.between])), own.held_out)


def pick_fold(label: int | Literal["all"], count: int) -> FoldId:
    if label == "all":
        return ALL
    if type(label) is not int or not 1 <= label <= count:
        raise InputError(f"There is no fold {label}: folds are numbered 1 to {count}.")
    return FoldId(label)

"""Endless streams of rows. A stream is a pure function of its generator, so its place is one number."""

import itertools
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np

from parallel_trainer.data.targets import Targets
from parallel_trainer.support.errors import InputError

Item = TypeVar("Item")


class Stream(Generic[Item]):
    """Gives a stream's items by their place. It finds a place by running the stream from its start."""

    def __init__(self, start: Callable[[], Iterator[Item]]) -> None:
        self._start = start
        self._items: Iterator[Item] | None = None
        self._position = 0

    def __getitem__(self, position: int) -> Item:
        if self._items is None or position < self._position:
            self._items, self._position = self._start(), 0
        item = next(itertools.islice(self._items, position - self._position, None))
        self._position = position + 1
        return item


def passes(rows: np.ndarray, size: int, rng: np.random.Generator | None) -> Iterator[np.ndarray]:
    """Yield `size` rows at a time, shuffling them again whenever they run out, also within a batch."""
    waiting = rows[:0]
    while True:
        while len(waiting) < size:
            waiting = np.concatenate([waiting, rows if rng is None else rng.permutation(rows)])
        yield waiting[:size]
        waiting = waiting[size:]


def with_replacement(rows: np.ndarray, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        yield rng.choice(rows, size)


def balanced(
    rows: np.ndarray, size: int, rng: np.random.Generator, targets: Targets, background_weight: float
) -> Iterator[np.ndarray]:
    """Draw a class, and then the next row of that class's shuffled list."""
    if (strata := targets.strata) is not None:
        members = [strata[rows] == index for index in range(len(targets.classes or ()))]
    elif targets.task == "multilabel" and targets.values is not None:
        members = list(targets.values[rows].reshape(len(rows), -1).T > 0.5)
    else:
        raise InputError("The balanced sampler needs classes or labels. Use permuted.", "sampler")
    members.append(~np.any(members, axis=0))
    weights = np.array([1.0] * (len(members) - 1) + [background_weight]) * np.any(members, axis=1)
    if not weights.any():
        raise InputError("No training row has a label. Set sampler.background_weight above 0.", "sampler")
    lists = [passes(rows[member], 1, rng) for member in members]
    while True:
        yield np.concatenate([next(lists[drawn]) for drawn in rng.choice(len(lists), size, p=weights / weights.sum())])

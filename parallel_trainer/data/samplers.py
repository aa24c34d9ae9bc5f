"""The order of training: endless streams of rows, and the seven samplers of windows.

A stream is a pure function of its generator, so its place is one number.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from parallel_trainer.config.schema import Train
from parallel_trainer.config.sequences import Sampler
from parallel_trainer.data.targets import Targets
from parallel_trainer.runtime.arrays import cuts
from parallel_trainer.runtime.windows import Cutter, Windows
from parallel_trainer.support.errors import InputError

Item = TypeVar("Item")


def batch_cuts(rows: int, config: Train) -> list[int]:
    """Return the boundaries of an epoch's batches."""
    short = rows % config.batch_size if config.drop_last and rows > config.batch_size else 0
    return cuts(rows - short, config.batch_size)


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
    strata = targets.strata
    if strata is not None:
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


@dataclass(frozen=True)
class WindowSampler:
    """`rows` are the frames of whole videos, in ascending order. Each sampler is the method of its name."""

    config: Sampler
    cutter: Cutter
    boundary: bool
    rows: np.ndarray
    size: int  # of a batch
    targets: Targets
    rng: np.random.Generator
    shuffle: bool = True

    def batches(self) -> Iterator[Windows]:
        return getattr(self, self.config.name)()

    @property
    def batches_per_pass(self) -> int:
        """The default length of an epoch."""
        if self.config.name == "sequential":
            count = sum(math.ceil(len(video) / self.cutter.length) for video in self._videos)
        elif self.config.name == "uniformly_spaced":
            count = len(self._videos) * (self.config.windows or 1)
        elif self.config.name in ("permuted", "balanced"):
            count = len(self._eligible(self.rows))
        else:
            count = sum(len(self._strided(video)) for video in self._videos)
        return math.ceil(count / self.size)

    def permuted(self) -> Iterator[Windows]:
        starts = self._eligible(self.rows)
        if self.config.replacement:
            stream = with_replacement(starts, self.size, self.rng)
        else:
            stream = passes(starts, self.size, self.rng if self.shuffle else None)
        return (self._drawn(self.cutter.starting(rows)) for rows in stream)

    def balanced(self) -> Iterator[Windows]:
        ends = self._eligible(self.rows, ending=True)
        stream = balanced(ends, self.size, self.rng, self.targets, self.config.background_weight)
        return (self._drawn(self.cutter.ending(rows)) for rows in stream)

    def sequential(self) -> Iterator[Windows]:
        videos, length = self._shuffled_videos(), self.cutter.length
        ahead, seeds = [self.rows[:0]] * self.size, np.zeros(self.size, np.int64)
        while True:
            continues = np.array([len(frames) > 0 for frames in ahead])
            for slot in np.flatnonzero(~continues):
                ahead[slot], seeds[slot] = next(videos), self._seeds(1)[0]
            counts = np.arange(length) < np.array([[len(frames)] for frames in ahead])
            yield Windows(
                self.cutter.starting(np.array([frames[0] for frames in ahead])), counts, seeds.copy(), continues
            )
            ahead = [frames[length:] for frames in ahead]

    def sequential_batch(self) -> Iterator[Windows]:
        if self.config.at_end == "next":
            starts = self._sequential_starts()
            while True:
                yield self._drawn(self.cutter.starting(np.fromiter(starts, np.int64, self.size)))
        for video in map(self._strided, self._shuffled_videos()):
            for first in range(0, len(video), self.size):
                slots = np.arange(first, first + self.size)
                batch = self._drawn(self.cutter.starting(video.take(slots, mode="clip")))
                batch.counts[slots >= len(video)] = False
                yield batch

    def replay_memory(self) -> Iterator[Windows]:
        starts, memory = self._sequential_starts(), deque[int](maxlen=self.config.memory_size)
        while True:
            memory.extend(itertools.islice(starts, self.size))
            yield self._recalled(list(memory))

    def adaptive_memory(self) -> Iterator[Windows]:
        arrivals, spacing = enumerate(self._sequential_starts()), 1
        memory: list[int] = []  # every `spacing`-th window so far
        while True:
            for number, start in itertools.islice(arrivals, self.size):
                if number % spacing == 0:
                    memory.append(start)
                if len(memory) > (self.config.memory_size or 1):
                    memory, spacing = memory[::2], 2 * spacing
            yield self._recalled(memory)

    def uniformly_spaced(self) -> Iterator[Windows]:
        count = self.config.windows or 1
        each = (self._eligible(video, ending=True) for video in self._videos)
        ends = np.concatenate([own[np.linspace(len(own) - 1, 0, count).round().astype(int)[::-1]] for own in each])
        return (Windows.of(self.cutter.ending(rows)) for rows in passes(ends, self.size, None))

    @property
    def _videos(self) -> list[np.ndarray]:
        return np.split(self.rows, np.flatnonzero(np.diff(self.cutter.bounds(self.rows)[0])) + 1)

    def _shuffled_videos(self) -> Iterator[np.ndarray]:
        videos = self._videos
        return (videos[at] for (at,) in passes(np.arange(len(videos)), 1, self.rng))

    def _eligible(self, rows: np.ndarray, *, ending: bool = False) -> np.ndarray:
        return rows if self.boundary else self.cutter.fitting(rows, ending=ending)

    def _strided(self, video: np.ndarray) -> np.ndarray:
        return self._eligible(video)[:: self.config.stride or self.cutter.length * abs(self.cutter.step)]

    def _sequential_starts(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self._strided(video).tolist() for video in self._shuffled_videos())

    def _recalled(self, memory: list[int]) -> Windows:
        return self._drawn(self.cutter.starting(self.rng.choice(memory, self.size, replace=len(memory) < self.size)))

    def _drawn(self, frames: np.ndarray) -> Windows:
        return Windows.of(frames, self._seeds(len(frames)))

    def _seeds(self, count: int) -> np.ndarray:
        return self.rng.integers(2**62, size=count)

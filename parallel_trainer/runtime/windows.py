"""Windows of frames. No window leaves its video."""

from typing import Any, NamedTuple

import numpy as np

CENTRE = -1  # in place of a seed: the central crop, unmirrored


class Windowing(NamedTuple):
    """The keys of `sequences` that a trained model is run by, as preprocessing.json holds them."""

    every: int
    length: int
    step: int
    crop: int | list[int] | None
    colours: str
    axes: list[int] | None
    per_step: bool
    truncate: int | None
    remember: str
    reinitialise_every: int | None
    streaming: bool


class Windows(NamedTuple):
    """The sequences of a batch, or of a shard."""

    frames: np.ndarray  # (sequences, steps) row numbers
    counts: np.ndarray  # (sequences, steps): False where a step is padding
    seeds: np.ndarray  # (sequences,) for the crop and the flip
    continues: np.ndarray  # (sequences,): it goes on from the one before it in its batch slot
    carried: Any = None  # the model's state for each sequence, as arrays

    @classmethod
    def of(cls, frames: np.ndarray, seeds: np.ndarray | None = None) -> "Windows":
        seeds = np.full(len(frames), CENTRE) if seeds is None else seeds
        return cls(frames, np.ones(frames.shape, bool), seeds, np.zeros(len(frames), bool))

    def cut(self, sequences: slice) -> "Windows":
        return Windows(self.frames[sequences], self.counts[sequences], self.seeds[sequences], self.continues[sequences])

    @property
    def request(self) -> np.ndarray:
        """What a sequence source is asked to fetch: each window's frames, and then its seed."""
        return np.column_stack([self.frames, self.seeds])


class Cutter(NamedTuple):
    starts: np.ndarray  # each video's first row, and then the number of rows
    length: int
    step: int

    def bounds(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and the last row of each row's video."""
        videos = self.starts.searchsorted(rows, side="right")
        return self.starts[videos - 1], self.starts[videos] - 1

    def starting(self, rows: np.ndarray) -> np.ndarray:
        """Return the windows that begin at these rows. A position outside repeats the last frame inside."""
        return self._walk(rows, self.step)

    def ending(self, rows: np.ndarray) -> np.ndarray:
        """Return the windows that end at these rows. A position outside repeats the first frame inside."""
        return self._walk(rows, -self.step)[:, ::-1]

    def covering(self, video: np.ndarray) -> np.ndarray:
        """Return windows that follow one another over one video's rows. The last is padded with its last frame."""
        return video.take(np.arange(0, len(video), self.length)[:, None] + np.arange(self.length), mode="clip")

    def fitting(self, rows: np.ndarray, *, ending: bool = False) -> np.ndarray:
        """Return those of the rows at which a whole window begins, or ends."""
        return rows[self._room(rows, -self.step if ending else self.step) >= self.length - 1]

    def _room(self, rows: np.ndarray, step: int) -> np.ndarray:
        first, last = self.bounds(rows)
        return (last - rows if step > 0 else rows - first) // abs(step)

    def _walk(self, rows: np.ndarray, step: int) -> np.ndarray:
        return rows[:, None] + step * np.minimum(np.arange(self.length), self._room(rows, step)[:, None])


def cropped(sequence: np.ndarray, seed: int, height: int, width: int, *, flip: bool) -> np.ndarray:
    down, across = sequence.shape[-2] - height, sequence.shape[-1] - width
    top, left, mirrored = down // 2, across // 2, 0
    if seed != CENTRE:
        top, left, mirrored = np.random.default_rng(seed).integers([down + 1, across + 1, 1 + flip])
    return sequence[..., top : top + height, left : left + width][..., :: -1 if mirrored else 1]

"""Arrays that are known by their shape and not yet read. Each is read once, in the order in which it lies."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

PICKLE_ADVICE = (
    "Unpickling can run any code. Save it as plain numbers or text or, if you trust the file, set "
    "data.allow_pickle to true."
)

_TILE_BYTES = 32 * 2**20

Fill = Callable[[np.ndarray], Iterator[int]]
Tile = tuple[slice, ...]


@dataclass(frozen=True)
class LazyArray:
    shape: tuple[int, ...]
    dtype: np.dtype
    fill: Fill
    """Writes the values into an array of this shape, and yields how many it has added as it goes."""
    recipe: str
    """What is taken from the files, and how."""
    files: Sequence[Path]
    """Every file that the values come from."""
    mapped: np.ndarray | None = None
    """A memory map, if the file holds the values just as they are needed."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def read(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        for _ in self.fill(array):
            pass
        return array

    def transpose(self, axes: Sequence[int]) -> "LazyArray":
        if list(axes) == sorted(axes):
            return self
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in axes),
            fill=lambda out: self.fill(out.transpose(np.argsort(axes))),
            recipe=f"{self.recipe}, axes {list(axes)}",
            mapped=None,
        )


def by_tiles(read: Callable[[Tile], np.ndarray], chunk: Sequence[int] | None = None) -> Fill:
    """Return a `fill` that takes whole chunks at a time, so that none is unpacked twice."""

    def fill(out: np.ndarray) -> Iterator[int]:
        for tile in tiles(out.shape, chunk or [1] * out.ndim, out.itemsize):
            out[tile] = values = read(tile)
            yield values.size

    return fill


def tiles(shape: Sequence[int], chunk: Sequence[int], itemsize: int) -> Iterator[Tile]:
    """Cover an array, in row-major order, with tiles of bounded size that are made of whole chunks."""
    sizes = list(map(min, chunk, shape))
    for axis in reversed(range(len(shape))):
        room = max(1, _TILE_BYTES // (math.prod(sizes) * itemsize))
        sizes[axis] = min(shape[axis], sizes[axis] * room)
        if sizes[axis] < shape[axis]:
            break
    cuts = [
        [slice(start, min(start + size, length)) for start in range(0, length, size)]
        for length, size in zip(shape, sizes, strict=True)
    ]
    return itertools.product(*cuts)


def joined(parts: Sequence[LazyArray]) -> LazyArray:
    """Put arrays with rows of one shape one after another."""

    def fill(out: np.ndarray) -> Iterator[int]:
        start = 0
        for part in parts:
            yield from part.fill(out[start : start + part.shape[0]])
            start += part.shape[0]

    return LazyArray(
        (sum(part.shape[0] for part in parts), *parts[0].shape[1:]),
        np.result_type(*(part.dtype for part in parts)),
        fill,
        "; ".join(part.recipe for part in parts),
        [file for part in parts for file in part.files],
    )

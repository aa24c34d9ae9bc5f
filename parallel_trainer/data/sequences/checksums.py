"""A checksum of every frame's stored bytes, which shows a change in any of them without decoding them all."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from parallel_trainer.data.formats.cache import realise
from parallel_trainer.data.formats.file_watch import FileWatch, rewritten
from parallel_trainer.data.formats.lazy_array import LazyArray
from parallel_trainer.data.sequences.frames import Video
from parallel_trainer.data.sequences.lmdb_store import LmdbFrames
from parallel_trainer.data.sequences.stores import FrameFolders

_BLOCK = 1000  # frames
_MANY = 10_000  # the checksums of more frames are cached, until a file changes


class CheckedStore:
    """Gives a frame only as it was when the run began."""

    slow = True

    def __init__(self, store: FrameFolders | LmdbFrames, cache: bool | str) -> None:
        self.lengths = store.lengths
        self._store = store
        self._watch = FileWatch(map(str, store.files) if isinstance(store, LmdbFrames) else ())  # it is mapped
        ends = list(itertools.accumulate(store.lengths.values()))
        lazy = LazyArray((ends[-1],), np.dtype(np.uint64), self._fill, "checksums", store.files)
        joined = np.asarray(realise(lazy, f"the checksums of {store.path}", ends[-1] <= _MANY, cache))
        self.checksums = dict(zip(store.lengths, np.split(joined, ends[:-1]), strict=True))

    def read(self, video: str, frame: int) -> np.ndarray:
        self._watch.check()
        stored = self._store.stored(video, frame)
        if xxhash.xxh3_64_intdigest(stored) != int(self.checksums[video][frame]):
            raise rewritten(f'Frame {frame + 1} of "{video}" in {self._store.path}')
        return self._store.decode(video, frame, stored)

    def _fill(self, out: np.ndarray) -> Iterator[int]:
        each = (self._store.stored(video, frame) for video, length in self.lengths.items() for frame in range(length))
        for start in range(0, len(out), _BLOCK):
            block = list(map(xxhash.xxh3_64_intdigest, itertools.islice(each, _BLOCK)))
            out[start : start + _BLOCK] = block
            yield len(block)


def checked(videos: Sequence[Video], cache: bool | str) -> list[Video]:
    """Have the videos that lie on disk read through a `CheckedStore`."""
    stores = {
        store: CheckedStore(store, cache) if isinstance(store, FrameFolders | LmdbFrames) else store
        for store in dict.fromkeys(video.store for video in videos)
    }
    return [video._replace(store=stores[video.store]) for video in videos]


def stored_digest(videos: Sequence[Video]) -> str:
    digest = xxhash.xxh3_128()
    for name, store, frames, _ in videos:
        if isinstance(store, CheckedStore):
            digest.update(store.checksums[name][:: frames.step].tobytes())
        else:
            for frame in frames:
                digest.update(store.read(name, frame).tobytes())
    return digest.hexdigest()

"""All the frames of some videos, end to end: a frame is a row, and its video is its group.

A checksum of every frame's stored bytes shows a change in any of them, without decoding them all.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from pydantic import TypeAdapter, ValidationError

from parallel_trainer.config import yaml_text
from parallel_trainer.config.built_in import CLIPS
from parallel_trainer.config.sequences import Recordings, Sequences
from parallel_trainer.data.formats.cache import FileWatch, realise, rewritten
from parallel_trainer.data.formats.lazy_array import LazyArray
from parallel_trainer.data.sequences.stores import (
    FrameFolders,
    InMemory,
    LmdbFrames,
    Store,
    check_labels,
    read_by_video,
)
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

_BLOCK = 1000  # frames
_MANY = 10_000  # the checksums of more frames are cached, until a file changes
_CLIPS, _FRAMES, _SIDE = 12, 40, 16  # of the built-in clips


class Video(NamedTuple):
    name: str
    store: Store
    frames: range  # those of the store's that are kept
    labels: np.ndarray | None  # a row for each of them


class Frames:
    """Reads as a NumPy array does, as far as `shape`, `ndim` and `take` go."""

    def __init__(self, videos: Sequence[Video], colours: str) -> None:
        self.videos = videos
        self.starts = np.cumsum([0, *(len(video.frames) for video in videos)])  # each video's first row, and the end
        self._first = np.atleast_1d(videos[0].store.read(videos[0].name, 0))
        self._reverses = colours == "bgr"
        self.shape = (int(self.starts[-1]), *self._first.shape)
        self.ndim = len(self.shape)

    def video_of(self, rows: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(rows, side="right") - 1

    def take(self, rows: np.ndarray, axis: int = 0) -> np.ndarray:
        """A frame that is asked for several times is decoded once."""
        distinct, places = np.unique(rows, return_inverse=True)
        numbers = self.video_of(distinct)
        pieces = [self._read(self.videos[at], distinct[numbers == at] - self.starts[at]) for at in np.unique(numbers)]
        found = np.concatenate(pieces)
        return (found[:, ::-1] if self._reverses else found)[places.reshape(rows.shape)]

    def _read(self, video: Video, places: np.ndarray) -> np.ndarray:
        frames, store = places * video.frames.step, video.store
        if isinstance(store, InMemory):
            found = store.read(video.name, frames)
            self._check_shape(video, 0, found.shape[1:] or (1,))
            return found.reshape(-1, *self._first.shape)
        images = [store.read(video.name, frame) for frame in frames.tolist()]
        for frame, image in zip(frames, images, strict=True):
            self._check_shape(video, frame, image.shape)
        return np.stack(images)

    def _check_shape(self, video: Video, frame: int, shape: tuple[int, ...]) -> None:
        if shape != self._first.shape:
            raise InputError(
                f'Frame {frame + 1} of "{video.name}" has the shape {shape}, but the first of '
                f'"{self.videos[0].name}" has {self._first.shape}. Bring all frames to one size.'
            )


def open_videos(
    recordings: Recordings, folder: Path, config: Sequences, label_count: int | None, *, labelled: bool
) -> list[Video]:
    """Return a source's videos, in sorted order, after the config's filters."""
    store, labels = _opened(recordings, folder, config, label_count, labelled)
    videos = [
        Video(name, store, range(0, length, config.every), None if labels is None else labels[name][:: config.every])
        for name, length in store.lengths.items()
    ]
    return _with_positives(videos, config) if labelled and config.only_labels else videos


def _opened(
    recordings: Recordings, folder: Path, config: Sequences, label_count: int | None, labelled: bool
) -> tuple[Store, dict[str, np.ndarray] | None]:
    if recordings.path == CLIPS:
        frames, made = _generated_clips()
        return InMemory(frames), made
    recordings, folder = _looked_up(recordings, folder, config)
    path, index, labels_path = (
        name and folder / Path(name).expanduser() for name in (recordings.path, recordings.index, recordings.labels)
    )
    store = _store(Path(path or ""), Path(index) if index else None)
    if not store.lengths:
        raise InputError(f"{path} holds no video. Give a folder of frame folders, an LMDB database or an HDF5 file.")
    labels = None
    if labelled and labels_path:
        labels = read_by_video(labels_path)
        check_labels(labels, store.lengths, labels_path)
    elif labelled and isinstance(store, LmdbFrames):
        labels = store.labels(label_count or store.label_count)
    elif labelled:
        raise InputError(f"{path} has no labels. Set sequences.labels to an HDF5 file with a dataset for each video.")
    return store, labels


def _looked_up(recordings: Recordings, folder: Path, config: Sequences) -> tuple[Recordings, Path]:
    """Return the source that a name stands for in the catalogue, and the folder that its paths start from."""
    if config.catalogue is None:
        return recordings, folder
    path = folder / Path(config.catalogue).expanduser()
    try:
        named = TypeAdapter(dict[str, Recordings]).validate_python(
            yaml_text.parse(yaml_text.read_text(path), str(path)).value
        )
    except ValidationError:
        raise InputError(f"{path} must map each name to a path, or to path, labels and index.") from None
    if recordings.path not in named and not (folder / recordings.path).exists():
        raise InputError(f'"{recordings.path}" is neither a path nor one of the names in {path}: {listing(named)}.')
    if recordings.path not in named:
        return recordings, folder
    found = named[recordings.path]
    labels = found.labels or (recordings.labels and str(folder / recordings.labels))
    return found.model_copy(update={"labels": labels}), path.parent


def _store(path: Path, index: Path | None) -> Store:
    if not path.exists():
        raise InputError(f"{path} does not exist. Paths in a config are relative to its folder.")
    if (path / "data.mdb").exists() or path.suffix in (".mdb", ".lmdb"):
        return LmdbFrames(path.resolve(), index and index.resolve())
    if index:
        raise InputError(f"{path} is not an LMDB database, so it has no use for an index. Remove that.")
    return FrameFolders(path) if path.is_dir() else InMemory(read_by_video(path))


def _with_positives(videos: list[Video], config: Sequences) -> list[Video]:
    kept, columns = [], config.only_labels
    for video in videos:
        assert video.labels is not None
        if video.labels.ndim != 2 or max(columns) >= video.labels.shape[1]:
            raise InputError(
                f'The labels of "{video.name}" have no column {max(columns)}. Correct sequences.only_labels.'
            )
        if video.labels[:, columns].any():
            kept.append(video if config.all_columns else video._replace(labels=video.labels[:, columns]))
    if not kept:
        raise InputError(f"No video has one of the labels {listing(columns)}. Correct sequences.only_labels.")
    return kept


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


def _generated_clips() -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return frames (time, 3, height, width) of squares that drift over noise, and labels for the colours in view."""
    rng = np.random.RandomState(0)  # the one generator whose stream NumPy promises to keep
    frames, labels = {}, {}
    for name in (f"clip-{number:02d}" for number in range(1, _CLIPS + 1)):
        frames[name] = rng.randint(128, size=(_FRAMES, 3, _SIDE, _SIDE)).astype(np.uint8)
        labels[name] = (rng.random_sample((_FRAMES // 5, 3)) < 0.3).repeat(5, axis=0).astype(np.uint8)
        corners = (rng.randint(-1, 2, size=(_FRAMES, 3, 2)).cumsum(axis=0) + _SIDE // 2).clip(2, _SIDE - 6)
        for time, colour in np.argwhere(labels[name]):
            top, left = corners[time, colour]
            frames[name][time, colour, top : top + 4, left : left + 4] += 100
    return frames, labels

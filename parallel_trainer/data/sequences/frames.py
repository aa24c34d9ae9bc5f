"""All the frames of some videos, end to end: a frame is a row, and its video is its group."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from parallel_trainer.config import yaml_text
from parallel_trainer.config.built_in import CLIPS
from parallel_trainer.config.sequences import Recordings, Sequences
from parallel_trainer.data.sequences.generated import generated_clips
from parallel_trainer.data.sequences.lmdb_store import LmdbFrames
from parallel_trainer.data.sequences.stores import FrameFolders, InMemory, Store, check_labels, read_by_video
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing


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
        frames, made = generated_clips()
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
    return found.model_copy(
        update={"labels": found.labels or (recordings.labels and str(folder / recordings.labels))}
    ), path.parent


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

"""Where frames lie: in folders of images, in memory, or in LMDB.

A store lists its videos in sorted order, and reads one frame at a time.
"""

import functools
import io
import re
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

_FRAME = re.compile(r"(?:.*\D)?(\d+)\.(?:png|jpe?g)", re.IGNORECASE)

# The fields of each of LMDB's messages, numbered from 1. A type in capitals is protobuf's own.
_MESSAGES = {
    "Image": {"channels": "INT32", "height": "INT32", "width": "INT32", "data": "BYTES"},
    "VideoFrame": {"video_name": "STRING", "frame_index": "INT64", "image": "Image"},
    "Label": {"name": "STRING", "id": "INT32"},
    "LabeledVideoFrame": {"frame": "VideoFrame", "label": "Label"},
}


class Store(Protocol):
    lengths: dict[str, int]
    """The number of frames in each video."""

    slow: bool

    def read(self, video: str, frame: int) -> np.ndarray:
        """Return a frame, counted from 0. An image is (channels, height, width), in RGB."""


class FrameFolders:
    """`<root>/<video>/frame0001.png`, and so on from 1."""

    slow = True

    def __init__(self, root: Path) -> None:
        folders = sorted((path for path in root.iterdir() if path.is_dir() and path.name[0] not in "._"), key=str)
        self._files = {folder.name: _frames_in(folder) for folder in folders}
        self.lengths = {video: len(files) for video, files in self._files.items()}
        self.path, self.files = root, [path for files in self._files.values() for path in files]

    def read(self, video: str, frame: int) -> np.ndarray:
        return self.decode(video, frame, self.stored(video, frame))

    def stored(self, video: str, frame: int) -> bytes:
        try:
            return self._files[video][frame].read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the frame {error.filename}: {error.strerror}. Extract it again.") from None

    def decode(self, video: str, frame: int, stored: bytes) -> np.ndarray:
        from PIL import Image

        path = self._files[video][frame]
        try:
            with Image.open(io.BytesIO(stored)) as image:
                return np.asarray(image.convert("RGB")).transpose(2, 0, 1)
        except Image.UnidentifiedImageError:
            raise InputError(f"Cannot read the frame {path}: it is no image. Extract it again.") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot read the frame {path}: {error}. Extract it again.") from None


class InMemory:
    """An array for each recording, with time as its first axis."""

    slow = False

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = arrays
        self.lengths = {video: len(array) for video, array in self._arrays.items()}

    def read(self, video: str, frame: int | slice | np.ndarray) -> np.ndarray:
        return self._arrays[video][frame]


def read_by_video(path: Path) -> dict[str, np.ndarray]:
    """Return every dataset of an HDF5 file by its name, in sorted order."""
    arrays: dict[str, np.ndarray] = {}
    try:
        with h5py.File(path, "r", locking=False) as file:
            file.visititems(
                lambda name, item: arrays.update({name: item[()]}) if isinstance(item, h5py.Dataset) else None
            )
    except OSError as error:
        cause = "it does not exist" if not path.exists() else error
        raise InputError(f"Cannot read {path} as HDF5: {cause}. Give a file with one dataset for each video.") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or not array.size:
            raise InputError(f'"{name}" in {path} must hold numbers, with a row for each frame.')
        if not np.isfinite(array).all():
            frame = np.argwhere(~np.isfinite(array))[0][0]
            raise InputError(f'"{name}" in {path} has NaN or infinity, first in row {frame}. Fill or cut it.')
    return {name: arrays[name].astype(arrays[name].dtype.newbyteorder("="), copy=False) for name in sorted(arrays)}


def _check_numbers(video: object, numbers: list[int]) -> None:
    """Refuse frame numbers that are not 1, 2, 3, …"""
    if not numbers:
        raise InputError(f"{video} has no frame. Name them frame0001.png or frame0001.jpg, and so on; or remove it.")
    for expected, found in enumerate(sorted(numbers), 1):
        if found != expected:
            extra = f"has frame {found} twice" if found else "has a frame 0"
            fault = f"lacks frame {expected}" if found > expected else extra
            raise InputError(f"{video} {fault}. Frames must be numbered from 1, without gaps. Extract them again.")


def _frames_in(folder: Path) -> list[Path]:
    matches = (_FRAME.fullmatch(path.name) for path in folder.iterdir() if path.name[0] != ".")
    numbered = sorted((int(match[1]), match[0]) for match in matches if match)
    _check_numbers(folder, [number for number, _ in numbered])
    return [folder / name for _, name in numbered]


def check_labels(labels: dict[str, np.ndarray], lengths: dict[str, int], source: object) -> None:
    if missing := [video for video in lengths if video not in labels]:
        raise InputError(f"{source} has no labels for {listing(missing)}. It has: {listing(labels)}. Add them.")
    for video, length in lengths.items():
        if len(labels[video]) != length:
            raise InputError(
                f'"{video}" has {length:,} frames, but {len(labels[video]):,} rows of labels in {source}. '
                "Give one row for each frame."
            )


class LmdbFrames:
    """Keys are `<video>-<n>`, n from 1, and values are `LabeledVideoFrame` messages.

    `index` is a copy of the database without the images' bytes, which is much faster to scan.
    """

    slow = True

    def __init__(self, path: Path, index: Path | None) -> None:
        self.path, self.files = path, [path / "data.mdb" if path.is_dir() else path]
        found: dict[str, dict[int, list[int]]] = {}
        with _opened(index or path).begin() as transaction:
            for key, value in transaction.cursor():
                video, _, number = key.decode(errors="replace").rpartition("-")
                if not video or not number.isdecimal():
                    raise InputError(f"{index or path} has the key {key[:60]!r}. Keys must be <video>-<frame number>.")
                found.setdefault(video, {})[int(number)] = [label.id for label in _parsed(value, key, path).label]
        for video, frames in found.items():
            _check_numbers(f'"{video}" in {index or path}', list(frames))
        self._ids = {video: [ids for _, ids in sorted(found[video].items())] for video in sorted(found)}
        self.lengths = {video: len(frames) for video, frames in self._ids.items()}
        self.label_count = 1 + max((id_ for frames in self._ids.values() for ids in frames for id_ in ids), default=-1)
        if index:
            self._check_indexed_frames()

    def _check_indexed_frames(self) -> None:
        with _opened(self.path).begin() as transaction:
            seek = transaction.cursor().set_key
            for video, length in self.lengths.items():
                numbers = [n if seek(f"{video}-{n}".encode()) else n + 1 for n in range(1, length + 1)]
                _check_numbers(f'"{video}" in {self.path}', numbers)

    def labels(self, count: int) -> dict[str, np.ndarray]:
        if count < max(1, self.label_count):
            raise InputError(
                f"{self.path} has {self.label_count} label ids. Set sequences.label_count to 1 or more, and no fewer."
            )
        arrays = {video: np.zeros((len(frames), count), np.uint8) for video, frames in self._ids.items()}
        for video, frames in self._ids.items():
            for row, ids in zip(arrays[video], frames, strict=True):
                row[ids] = 1
        return arrays

    def read(self, video: str, frame: int) -> np.ndarray:
        return self.decode(video, frame, self.stored(video, frame))

    def stored(self, video: str, frame: int) -> bytes:
        with _opened(self.path).begin() as transaction:
            return transaction.get(f"{video}-{frame + 1}".encode(), b"")

    def decode(self, video: str, frame: int, stored: bytes) -> np.ndarray:
        key = f"{video}-{frame + 1}".encode()
        image = _parsed(stored, key, self.path).frame.image
        pixels = np.frombuffer(image.data, np.uint8)
        if not pixels.size or pixels.size != image.channels * image.height * image.width:
            raise InputError(
                f"{key.decode()} in {self.path} holds no whole image. A copy without images goes in sequences.index."
            )
        return pixels.reshape(image.channels, image.height, image.width)[::-1]


@functools.cache
def message_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="video_frames.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (name, kind) in enumerate(fields.items(), 1):
            typed = {"type": f"TYPE_{kind}"} if kind.isupper() else {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
            message.field.add(
                name=name, number=number, label="LABEL_REPEATED" if name == "label" else "LABEL_OPTIONAL", **typed
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("LabeledVideoFrame"))


def _parsed(value: bytes, key: bytes, path: Path) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return message_class().FromString(value)
    except DecodeError:
        raise InputError(f"{key!r} in {path} is not a LabeledVideoFrame message. Write the database again.") from None


@functools.cache
def _opened(path: Path) -> Any:
    """Opened once: LMDB forbids a second time. Without locks, forked workers may go on reading through it."""
    try:
        import google.protobuf  # noqa: F401
        import lmdb
    except ImportError:
        raise InputError("Reading LMDB needs extra packages: pip install lmdb protobuf") from None
    try:
        return lmdb.open(str(path), subdir=path.is_dir(), readonly=True, lock=False, readahead=False, max_spare_txns=0)
    except lmdb.Error as error:
        raise InputError(f"Cannot open {path} as LMDB: {error}. Check the path.") from None

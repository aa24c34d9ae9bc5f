"""Frames and labels in LMDB: keys `<video>-<n>`, n from 1, and values that are `LabeledVideoFrame` messages."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.data.sequences.stores import check_numbers
from parallel_trainer.support.errors import InputError

# The fields of each message, numbered from 1. A type in capitals is protobuf's own.
_MESSAGES = {
    "Image": {"channels": "INT32", "height": "INT32", "width": "INT32", "data": "BYTES"},
    "VideoFrame": {"video_name": "STRING", "frame_index": "INT64", "image": "Image"},
    "Label": {"name": "STRING", "id": "INT32"},
    "LabeledVideoFrame": {"frame": "VideoFrame", "label": "Label"},
}


class LmdbFrames:
    """`index` is a copy of the database without the images' bytes, which is much faster to scan."""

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
            check_numbers(f'"{video}" in {index or path}', list(frames))
        self._ids = {video: [ids for _, ids in sorted(found[video].items())] for video in sorted(found)}
        self.lengths = {video: len(frames) for video, frames in self._ids.items()}
        self.label_count = 1 + max((id_ for frames in self._ids.values() for ids in frames for id_ in ids), default=-1)
        with _opened(path).begin() as transaction:
            for video, length in self.lengths.items() if index else ():
                seek = transaction.cursor().set_key
                check_numbers(
                    f'"{video}" in {path}', [n + (not seek(f"{video}-{n}".encode())) for n in range(1, length + 1)]
                )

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

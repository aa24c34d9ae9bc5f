"""Where frames lie. A store lists its videos in sorted order, and reads one frame at a time."""

import io
import re
from pathlib import Path
from typing import Protocol

import h5py
import numpy as np

from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

_FRAME = re.compile(r"(?:.*\D)?(\d+)\.(?:png|jpe?g)", re.IGNORECASE)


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


def check_numbers(video: object, numbers: list[int]) -> None:
    """Refuse frame numbers that are not 1, 2, 3, …"""
    if not numbers:
        raise InputError(f"{video} has no frame. Name them frame0001.png or frame0001.jpg, and so on; or remove it.")
    for expected, found in enumerate(sorted(numbers), 1):
        if found != expected:
            fault = (
                f"lacks frame {expected}"
                if found > expected
                else f"has frame {found} twice"
                if found
                else "has a frame 0"
            )
            raise InputError(f"{video} {fault}. Frames must be numbered from 1, without gaps. Extract them again.")


def _frames_in(folder: Path) -> list[Path]:
    matches = (_FRAME.fullmatch(path.name) for path in folder.iterdir() if path.name[0] != ".")
    numbered = sorted((int(match[1]), match[0]) for match in matches if match)
    check_numbers(folder, [number for number, _ in numbered])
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

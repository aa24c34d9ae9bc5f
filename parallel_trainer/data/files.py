"""Opens a data file as named arrays. The kind of file is told by its content, not by its name."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from parallel_trainer.config.built_in import DIGITS
from parallel_trainer.data import hdf5
from parallel_trainer.data.arrays import plain
from parallel_trainer.errors import InputError, listing, suggest

Location = Path | str | Mapping[str, Any]
"""A file, the name of a built-in data set, or arrays that are already in memory."""


class Container(Protocol):
    def names(self) -> list[str]: ...

    def load(self, name: str, preload: bool | None) -> Any:
        """Return an array, as a memory map if it is to stay on disk. Raises KeyError if there is none."""


class ArrayFile:
    """Reads arrays from a container, and explains what is wrong with them."""

    def __init__(self, container: Container, label: str) -> None:
        self.label = label
        self._container = container

    def names(self) -> list[str]:
        return self._container.names()

    def has(self, name: str) -> bool:
        return name.lstrip("/") in self.names()

    def read(self, name: str, key: str, *, preload: bool | None = True) -> np.ndarray:
        """Return the array called `name`, which the config key `key` asked for."""
        try:
            values = self._container.load(name, preload)
            return values if isinstance(values, np.memmap) else plain(values, name)
        except KeyError:
            advice = suggest(name, self.names())
            advice = advice if advice.startswith("Did") else f"Set {key} to one of them."
            message = f'{self.label} has no array "{name}". It has: {listing(self.names(), limit=30)}. {advice}'
            raise InputError(message, key) from None
        except InputError as error:
            raise InputError(f"{self.label}: {error}", key) from None
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            cure = "Save it as plain numbers or text." if "pickle" in str(error) else "The file may be damaged."
            raise InputError(f'Cannot read "{name}" from {self.label}: {error}. {cure}', key) from None


@contextmanager
def open_arrays(location: Location, key: str) -> Iterator[ArrayFile]:
    if isinstance(location, Mapping):
        yield ArrayFile(_InMemory(location), "the data")
    elif location == DIGITS:
        yield ArrayFile(_InMemory(_digits()), DIGITS)
    else:
        path = Path(location)
        try:
            with path.open("rb") as file:
                head = file.read(8)
        except OSError as error:
            message = f"Cannot open {path}: {error.strerror}. Paths in a config are relative to its folder."
            raise InputError(message, key) from None
        if head.startswith(b"PK") and zipfile.is_zipfile(path):
            with np.load(path, allow_pickle=False) as archive:
                yield ArrayFile(_InMemory(archive), str(path))
        elif hdf5.is_hdf5(path):
            with hdf5.open_file(path, key) as container:
                yield ArrayFile(container, str(path))
        elif head.startswith(b"PK"):
            raise InputError(f"{path} is an archive that is cut off or damaged. Copy or save it again.", key)
        else:
            raise InputError(f"{path} is neither HDF5 nor NPZ. Save the arrays with h5py or numpy.savez.", key)


class _InMemory:
    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays

    def names(self) -> list[str]:
        return sorted(self._arrays)

    def load(self, name: str, preload: bool | None) -> Any:
        return np.asarray(self._arrays[name])


def _digits() -> dict[str, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return {"x": digits.images[:, None], "y": digits.target}

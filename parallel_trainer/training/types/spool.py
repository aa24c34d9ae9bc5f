"""Joins shards' outputs as they arrive, and moves them to a nameless file once they outgrow memory."""

import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from parallel_trainer.runtime.predicting import join, ragged
from parallel_trainer.support import private_api
from parallel_trainer.support.environment import return_free_memory
from parallel_trainer.support.errors import InputError, StorageError

MEMORY_BYTES = 32 * 2**20


class Spool:
    """Gives what `join` would give for all the pieces added."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._fields: dict[str, Spool] = {}
        self._pieces: list[np.ndarray] = []
        self._shapes: list[tuple[int, ...]] = []
        self._nbytes = 0
        self._file: IO[bytes] | None = None

    def add(self, piece: Any) -> None:
        if isinstance(piece, dict):
            for key, item in piece.items():
                self._fields.setdefault(key, Spool(self._folder)).add(item)
        elif piece is not None:
            if not self._shapes:
                self._dtype = piece.dtype
            if piece.dtype != self._dtype:
                raise InputError(f"One shard gave {self._dtype} values and another {piece.dtype}. Give one type.")
            self._pieces.append(piece)
            self._shapes.append(piece.shape)
            self._nbytes += piece.nbytes
            if self._nbytes > MEMORY_BYTES:
                self._spill()

    def joined(self) -> Any:
        if self._fields:
            return {key: field.joined() for key, field in self._fields.items()}
        if self._file is None:
            return join(self._pieces)
        with self._file:
            values = np.memmap(self._file, self._dtype, "c")
        if len({shape[1:] for shape in self._shapes}) == 1:
            return values.reshape(-1, *self._shapes[0][1:])
        return ragged(values, self._shapes)

    def _spill(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.writelines(np.ascontiguousarray(piece).data for piece in self._pieces if piece.size)
            self._file.flush()
        except OSError as error:
            where = self._folder or tempfile.gettempdir()
            raise StorageError(f"Cannot hold the outputs in {where}: {error.strerror}. Free some space.") from None
        self._pieces.clear()
        return_free_memory()


def in_blocks(array: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield runs of rows. Of an array on disk, each is dropped from this process's memory after its turn."""
    step = max(1, MEMORY_BYTES * len(array) // max(1, array.nbytes))
    for start in range(0, len(array), step):
        yield slice(start, start + step), array[start : start + step]
        release(array)


def release(array: np.ndarray) -> None:
    """Drop the pages of an array on disk, and with them whatever was written to this process's copy."""
    mapping = private_api.memory_map(array)
    if mapping is not None:
        mapping.madvise(mmap.MADV_DONTNEED)

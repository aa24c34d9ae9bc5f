"""Where a large array stays while it is trained on: in a memory map, which all processes share.

An entry of the cache is `<what>-<version>.npy`. `what` digests the files' paths and what is taken from them, and
`version` their sizes and times of change, so a stale entry is never opened. An entry is built under a lock in a
temporary file, synced, and then renamed: a reader sees it whole or not at all, and concurrent runs build it once.

A file of the user's that is mapped directly is watched instead: a write would change the values that were hashed.
"""

import math
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from filelock import Timeout
from numpy.lib import format as npy

from parallel_trainer.data.formats.lazy_array import LazyArray
from parallel_trainer.support.errors import InputError, StorageError
from parallel_trainer.support.locks import file_lock
from parallel_trainer.support.machine import gibibytes, usable_memory
from parallel_trainer.support.text import plain_text

PRELOAD_BYTES = 256 * 2**20
VARIABLE, SIZE_VARIABLE = "PARALLEL_TRAINER_CACHE", "PARALLEL_TRAINER_CACHE_GIB"

_DEFAULT_GIB = 100
_ENTRY = "-".join(["[0-9a-f]" * 16] * 2) + ".np[yz]"
_MANY_FILES = 10_000  # opening more than these takes long, however small they are
_FORMAT = 1  # raise it when a reader gives other values for the same file


def realise(stored: LazyArray, label: str, preload: bool | None, cache: bool | str) -> np.ndarray:
    """Return the values: in memory if they are few, or else mapped from the file itself or from the cache."""
    if preload is None:
        preload = stored.nbytes <= PRELOAD_BYTES and len(stored.files) <= _MANY_FILES
    if preload and stored.nbytes > (memory := usable_memory()):
        raise InputError(
            f"{gibibytes(stored.nbytes)} of values do not fit the {gibibytes(memory)} of memory at hand. Inputs can "
            "stay on disk, unless data.preload is true; targets cannot."
        )
    if preload:
        return stored.read()
    if stored.mapped is not None:
        return stored.mapped
    if cache is not False:
        return _cached(stored, label, cache_folder() if cache is True else Path(cache))
    with _writing(Path(tempfile.gettempdir()), stored), tempfile.TemporaryFile() as file:
        _write(file, stored, f"Unpacking {label}")
        return np.memmap(file, stored.dtype, "r", shape=stored.shape)


def cache_folder() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "parallel-trainer"


def fits_in_memory(nbytes: int) -> bool:
    """Tell whether the system is likely to keep this much of a memory map at hand."""
    return nbytes <= usable_memory() // 2


def _cached(stored: LazyArray, label: str, folder: Path) -> np.ndarray:
    what = _digest([_FORMAT, stored.recipe, *(file.absolute() for file in stored.files)])
    version = _version(stored)
    entry = folder / f"{what}-{version}.npy"
    found = _open(entry, stored)
    if found is not None:
        return found
    temporary = folder / f".{what}.partial"
    with _writing(folder, stored):
        folder.mkdir(parents=True, exist_ok=True)
        lock = file_lock(folder / f".{what}.lock")
        try:
            held = lock.acquire(timeout=1)
        except Timeout:
            _say(f"Waiting for another run, which is caching {label}.")
            held = lock.acquire()
    with held:
        found = _open(entry, stored)
        if found is not None:
            return found
        try:
            with _writing(folder, stored):
                for stale in folder.glob(f"{what}-*.npy"):
                    stale.unlink()  # a run that has it mapped keeps its values
                _make_room(folder, stored.nbytes)
                with temporary.open("w+b") as file:
                    header = {"descr": stored.dtype.str, "fortran_order": False, "shape": stored.shape}
                    npy.write_array_header_1_0(file, header)
                    _write(file, stored, f"Caching {label} in {folder}")
                    os.fsync(file.fileno())
                if _version(stored) != version:
                    raise InputError("the data changed while it was read. Try again once it has been written.")
                temporary.replace(entry)
        finally:
            temporary.unlink(missing_ok=True)
        return np.load(entry, mmap_mode="r")


def _make_room(folder: Path, needed: int) -> None:
    """Drop the entries that were used longest ago, until a new one fits the limit or is alone."""
    try:
        limit = float(os.environ.get(SIZE_VARIABLE, _DEFAULT_GIB)) * 2**30
    except ValueError:
        raise InputError(f'{SIZE_VARIABLE} is "{os.environ[SIZE_VARIABLE]}". Set it to a number of GiB.') from None
    entries = []
    for path in folder.glob(_ENTRY):
        with suppress(FileNotFoundError):  # another run has dropped it
            entries.append((path.stat().st_mtime, path.stat().st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        needed += size
        if needed > limit:
            path.unlink(missing_ok=True)


def _open(entry: Path, stored: LazyArray) -> np.ndarray | None:
    with suppress(OSError, ValueError, EOFError):
        array = np.load(entry, mmap_mode="r")
        if (array.shape, array.dtype) == (stored.shape, stored.dtype):
            with suppress(OSError):  # a cache that is only read keeps no order of use
                os.utime(entry)
            return array
    return None


def _write(file: IO[bytes], stored: LazyArray, title: str) -> None:
    file.flush()
    offset = file.tell()
    if hasattr(os, "posix_fallocate"):  # or a full disk would show as a bus error, halfway
        os.posix_fallocate(file.fileno(), 0, offset + stored.nbytes)
    out = np.memmap(file, stored.dtype, "r+", offset, stored.shape)
    title = f"{title} ({stored.nbytes / 2**20:,.0f} MiB)"
    try:
        _follow(stored.fill(out), math.prod(stored.shape), title)
    except OSError as error:
        raise _Unreadable(error) from None


def _follow(steps: Iterable[int], total: int, title: str) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    _say(f"{title}.")
    console, columns = Console(stderr=True), (BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, disable=hidden) as bar:
        task = bar.add_task("", total=total)
        for count in steps:
            bar.update(task, advance=count, refresh=True)


def _version(stored: LazyArray) -> str:
    # The time of change, unlike that of modification, cannot be set back by a copy that keeps dates.
    stats = (file.stat() for file in stored.files)
    return _digest((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)


def _digest(items: Iterable[object]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(list(items)).encode())


def _say(text: str) -> None:
    print(plain_text(text), file=sys.stderr, flush=True)


class _Unreadable(ValueError):
    """A fault of the data's file, as opposed to one of the cache's disk."""


@contextmanager
def _writing(folder: Path, stored: LazyArray) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot unpack {stored.nbytes / 2**20:,.0f} MiB of data into {folder}: {error.strerror}. "
            f"Set data.cache or {VARIABLE} to a folder with room, or data.preload to true."
        ) from None


class FileWatch:
    def __init__(self, paths: Iterable[str]) -> None:
        self._before = {path: os.stat(path) for path in paths}  # noqa: PTH116

    def check(self) -> None:
        """A file that was deleted, or replaced by another, stays mapped as it was."""
        for path, before in self._before.items():
            with suppress(FileNotFoundError):
                now = os.stat(path)  # noqa: PTH116
                is_written = (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
                if is_written and now.st_ino == before.st_ino:
                    raise rewritten(path)


def rewritten(path: object) -> StorageError:
    return StorageError(
        f"{path} was written while it was trained on. Nothing that came of its new values was saved. "
        "Put the old ones back and run the same command to go on; or train on the new ones."
    )

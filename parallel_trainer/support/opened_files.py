"""The files that the user's code reads and writes, other than those that it imports.

`user_code` reports them. A file that a library opens in C is seen only if that is h5py, or pyarrow for Parquet.
"""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import xxhash


class Version(NamedTuple):
    """What changes when a file is written. The time of change cannot be set back by a copy that keeps dates."""

    size: int
    modified: int
    changed: int
    inode: int


class Content(NamedTuple):
    digest: str
    version: Version


known: dict[Path, Content | None] = {}
"""What each file held when it was first read. None for one that the code writes too, such as a cache or a log."""

on_open: Callable[[Path, Content | None], None] | None = None
"""Told of a file that is new to `known`, or differs from it."""

is_exempt: Callable[[Path, bool], bool] | None = None
"""Asked of each file, and whether it is written. One that is the code's own scratch does not count."""

_listing: list[tuple[str, Version]] | None = None


def version_of(path: str | bytes | Path) -> Version:
    found = os.stat(path)  # noqa: PTH116
    return Version(found.st_size, abs(found.st_mtime_ns), abs(found.st_ctime_ns), found.st_ino)


def content_of(path: Path, last: Content | None = None) -> Content | None:
    """Return None unless it is a file that can be read. If it is still of the `last` version, it is not read again."""
    with suppress(OSError):
        version = version_of(path)
        if last is not None and version == last.version:
            return last
        if stat.S_ISREG(path.stat().st_mode):
            with path.open("rb") as file:
                return Content(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest(), version)
    return None


def note(path: Path, *, is_written: bool = False) -> None:
    """Note that the user's code opens a file."""
    if is_exempt is not None and is_exempt(path, is_written):
        return
    if is_written:
        note_content(path, None)
    elif (path not in known or known[path]) and (now := content_of(path, known.get(path))):
        note_content(path, now)


def note_content(path: Path, now: Content | None) -> None:
    last = known.get(path)
    if path in known and last is None:
        return
    if on_open is not None and not (last and now and last.digest == now.digest):
        on_open(path, now)
    known[path] = now


@contextmanager
def listing_reads() -> Iterator[list[tuple[str, Version]]]:
    """Yield a list that gets every file that is opened to be read, and every folder that is listed, by any code."""
    global _listing
    listed: list[tuple[str, Version]] = []
    _listing = listed
    try:
        yield listed
    finally:
        _listing = None


def list_read(path: str | bytes | os.PathLike[str]) -> None:
    if _listing is not None:
        with suppress(OSError):
            _listing.append((os.fsdecode(path), version_of(os.fspath(path))))

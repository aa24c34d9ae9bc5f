"""Files that expect to be killed: each is written under a temporary name, synced, and then renamed."""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from parallel_trainer.runtime.columns import write_columns
from parallel_trainer.support.errors import InputError, StorageError

_FIXES: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Make the folder writable, or copy it to one that is"),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Lower --threads, or raise the limit on open files with `ulimit -n`"),
    errno.EFBIG: "Raise the limit on a file's size with `ulimit -f`, or use another file system",
    errno.ENAMETOOLONG: "Choose a shorter path",
}


@contextmanager
def storing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a plain message."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is whole. "
            f"{_FIXES.get(error.errno, 'Check the folder and its disk')}, then run the same command again."
        ) from None


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


@contextmanager
def writing(path: Path, *, keep_old_as: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is whole."""
    temporary = path.with_name(f".{path.name}.partial")
    with storing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        except Exception:
            temporary.unlink(missing_ok=True)
            raise
        if keep_old_as is not None and path.exists():
            path.replace(keep_old_as)
        temporary.replace(path)
    with suppress(OSError):  # not every file system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """Yield a folder that becomes `path`, which is absent or empty, once it is whole."""
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.partial")
    shutil.rmtree(temporary, ignore_errors=True)  # that a crash has left
    try:
        with storing(path):
            temporary.mkdir(parents=True)
        yield temporary
        with storing(path):
            temporary.replace(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_csv(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    with writing(path) as file:
        write_columns(file, columns)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> InputError:
    cause = error.strerror if isinstance(error, OSError) and error.strerror else error
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return InputError(f"Cannot read {path}: {cause}. {_FIXES[error.errno]}.")
    return InputError(f"Cannot read {path}: {cause}. Restore it from a copy, or train again with --fresh.")


def as_lines(values: Iterable[Any]) -> str:
    return "".join(json.dumps(value) + "\n" for value in values)


def whole_lines(path: Path) -> list[Any]:
    """Read a file of JSON lines, as far as they are whole: a crash may have cut the last one short."""
    lines = []
    with suppress(FileNotFoundError, ValueError):
        for line in path.read_bytes().splitlines():
            lines.append(json.loads(line))
    return lines

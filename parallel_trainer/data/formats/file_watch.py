"""Notices when a file that is mapped into memory is written, which changes the values that were hashed."""

import os
from collections.abc import Iterable
from contextlib import suppress

from parallel_trainer.support.errors import StorageError


class FileWatch:
    def __init__(self, paths: Iterable[str]) -> None:
        self._before = {path: os.stat(path) for path in paths}  # noqa: PTH116

    def check(self) -> None:
        """A file that was deleted, or replaced by another, stays mapped as it was."""
        for path, before in self._before.items():
            with suppress(FileNotFoundError):
                now = os.stat(path)  # noqa: PTH116
                if now.st_ino == before.st_ino and (now.st_size, now.st_mtime_ns) != (
                    before.st_size,
                    before.st_mtime_ns,
                ):
                    raise rewritten(path)


def rewritten(path: object) -> StorageError:
    return StorageError(
        f"{path} was written while it was trained on. Nothing that came of its new values was saved. "
        "Put the old ones back and run the same command to go on; or train on the new ones."
    )

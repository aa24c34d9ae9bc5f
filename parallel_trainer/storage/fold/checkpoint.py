"""Checkpoints: one file each, checksummed, with the one before kept as a fallback.

Each holds only the newest lines of the history. Older ones are written once, to a file that the two share.
"""

import itertools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from parallel_trainer.interface.results import HistoryLine
from parallel_trainer.runtime.weights import from_stored
from parallel_trainer.storage import migrate
from parallel_trainer.storage.files.atomic import as_lines, storing, unreadable
from parallel_trainer.storage.files.tensors import write_tensors
from parallel_trainer.training.types.fingerprint import hash_tensors

Saved = tuple[dict[str, Tensor], dict[str, Any]]
"""A fold's tensors, which are mapped from their file, and the rest of its state as plain data."""

_KEY = "parallel_trainer"
_OLDER = "older_history"
_HISTORY_BLOCK = 50  # lines


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.newest = folder / "checkpoint.safetensors"
        self.previous = folder / "checkpoint-previous.safetensors"
        self._older = _OlderHistory(folder / "checkpoint-history.jsonl")

    def exist(self) -> bool:
        return self.newest.exists() or self.previous.exists()

    def files(self) -> list[Path]:
        """Those that were set aside as damaged too."""
        return sorted(self.newest.parent.glob("checkpoint*"))

    def save(self, tensors: Mapping[str, Tensor], progress: Mapping[str, Any]) -> None:
        history = progress["history"]
        older = len(history) // _HISTORY_BLOCK * _HISTORY_BLOCK
        if older:
            mark = self._older.append(history[self._older.count : older])
            progress = {**progress, "history": history[older:], _OLDER: mark}
        note = json.dumps({"checksum": _checksum(tensors, progress), "progress": progress})
        write_tensors(self.newest, tensors, {_KEY: note}, keep_old_as=self.previous)

    def load(self, warn: Callable[[str], None]) -> Saved | None:
        """Return the newest whole checkpoint. A damaged one is set aside, so that it never displaces a good one."""
        for path in filter(Path.exists, (self.newest, self.previous)):
            saved = read_checkpoint(path)
            if saved and self._complete(saved):
                return saved
            with storing(path):
                path.replace(path.with_suffix(".damaged"))
            fallback = "the checkpoint before it" if self.previous.exists() else "the start"
            damaged = self._older.path if saved else path
            warn(f"{damaged} is damaged. Going on from {fallback}, which gives the same result.")
        return None

    def peek(self) -> Saved | None:
        """As `load`, but it changes nothing."""
        each = map(read_checkpoint, filter(Path.exists, (self.newest, self.previous)))
        return next((saved for saved in each if saved and self._complete(saved)), None)

    def _complete(self, saved: Saved) -> bool:
        """Put the older lines back into a checkpoint's history. False if they are damaged."""
        older = self._older.read(saved[1].pop(_OLDER, None))
        saved[1]["history"][:0] = older or []
        return older is not None


def epoch_reached(progress: Mapping[str, Any]) -> int:
    """Return the latest epoch that a saved fold has begun."""
    current = progress["epoch"] + 1 if progress["batch"] or progress["phase"] else progress["epoch"]
    return max([current, *(line["epoch"] for line in progress["history"])])


class _OlderHistory:
    """A file that only grows. A checkpoint names its share by a mark: the number of lines, and their checksum."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count, self._size, self._digest = 0, 0, xxhash.xxh3_128()

    def append(self, lines: list[HistoryLine]) -> tuple[int, str]:
        content = as_lines(lines).encode()
        if content:
            with storing(self.path), self.path.open("ab") as file:
                file.truncate(self._size)  # of lines whose checkpoint was never written, or is damaged
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            self.count, self._size = self.count + len(lines), self._size + len(content)
            self._digest.update(content)
        return self.count, self._digest.hexdigest()

    def read(self, mark: tuple[int, str] | None) -> list[HistoryLine] | None:
        """Return None if the lines are damaged. Otherwise the next ones will follow these."""
        if mark is None:
            return []
        try:
            with self.path.open("rb") as file:
                content = b"".join(itertools.islice(file, mark[0]))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise unreadable(self.path, error) from None
        digest = xxhash.xxh3_128(content)
        if digest.hexdigest() != mark[1]:
            return None
        self.count, self._size, self._digest = mark[0], len(content), digest
        return list(map(json.loads, content.splitlines()))


def read_checkpoint(path: Path) -> Saved | None:
    """Return what was saved, or None if the file is damaged."""
    try:
        path.open("rb").close()  # safetensors calls any file that it cannot open missing
        with safe_open(path, "pt") as file:
            note = json.loads(file.metadata()[_KEY])
            tensors = from_stored({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        is_whole = note["checksum"] == _checksum(tensors, note["progress"])
        return (tensors, migrate.progress(note["progress"])) if is_whole else None
    except OSError as error:
        raise unreadable(path, error) from None
    except (SafetensorError, ValueError, LookupError, TypeError):
        return None


def _checksum(tensors: Mapping[str, Tensor], progress: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_128(json.dumps(progress).encode())
    hash_tensors(digest, tensors)
    return digest.hexdigest()

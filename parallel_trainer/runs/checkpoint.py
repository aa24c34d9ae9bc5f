"""Checkpoints: one file each, checksummed, with the one before kept as a fallback."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError
from torch import Tensor

from parallel_trainer.runs.atomic import storing, unreadable, write_bytes
from parallel_trainer.runs.tensor_files import decode, encode
from parallel_trainer.training.fingerprint import hash_tensors

Saved = tuple[dict[str, Tensor], dict[str, Any]]
"""A fold's tensors, and the rest of its state as plain data."""

_KEY = "parallel_trainer"  # one key only: safetensors writes several in a random order


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.newest = folder / "checkpoint.safetensors"
        self.previous = folder / "checkpoint-previous.safetensors"

    def exist(self) -> bool:
        return self.newest.exists() or self.previous.exists()

    def save(self, tensors: Mapping[str, Tensor], progress: Mapping[str, Any]) -> None:
        note = json.dumps({"checksum": _checksum(tensors, progress), "progress": progress})
        write_bytes(self.newest, encode(tensors, {_KEY: note}), keep_old_as=self.previous)

    def load(self, warn: Callable[[str], None]) -> Saved | None:
        """Return the newest whole checkpoint. A damaged one is set aside, so that it never displaces a good one."""
        for path in filter(Path.exists, (self.newest, self.previous)):
            if (saved := read_checkpoint(path)) is not None:
                return saved
            with storing(path):
                path.replace(path.with_suffix(".damaged"))
            fallback = "the checkpoint before it" if self.previous.exists() else "the start"
            warn(f"{path} is damaged. Going on from {fallback}, which gives the same result.")
        return None


def read_checkpoint(path: Path) -> Saved | None:
    """Return what was saved, or None if the file is damaged."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    try:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        note = json.loads(header["__metadata__"][_KEY])
        tensors = decode(content)
        return (tensors, note["progress"]) if note["checksum"] == _checksum(tensors, note["progress"]) else None
    except (SafetensorError, ValueError, LookupError, TypeError):
        return None


def _checksum(tensors: Mapping[str, Tensor], progress: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_128(json.dumps(progress).encode())
    hash_tensors(digest, tensors)
    return digest.hexdigest()

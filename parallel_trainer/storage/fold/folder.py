"""One fold's folder: where its files lie, whose it is, and whether they are as they were written.

Only the holder of its lock writes to it. result.json is written last, with the checksums of the files that it speaks
for, so a fold is either finished and whole or known not to be.
"""

import functools
import hashlib
import json
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

import xxhash
from filelock import Timeout

from parallel_trainer.interface.results import HistoryLine, StepLine
from parallel_trainer.runtime.transformer import FILE as TRANSFORMER_FILE
from parallel_trainer.storage import migrate
from parallel_trainer.storage.files.atomic import (
    as_lines,
    read_json,
    storing,
    unreadable,
    whole_lines,
    write_json,
    write_text,
)
from parallel_trainer.storage.files.tensors import Weights, damaged_frozen_files, write_weights
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.locks import file_lock, is_locked

KEPT_FIX = "The fold has been trained further since. Restore the file, or sweep all folds to that many epochs."

# A process that was just killed may hold the lock for a moment longer.
_LOCK_TIMEOUT_SECONDS = 1.0


class Reuse(TypedDict):
    """Where a fold was taken from."""

    run: str
    result: dict[str, Any] | None  # that it had there, if it was finished, with the metrics that must come out again


class FoldHeld(InputError):
    """Another command is training the fold."""


def _inside(name: str) -> functools.cached_property[Path]:
    """A search makes thousands of these folders, and uses few of each one's paths."""
    return functools.cached_property(lambda folder: folder.path / name)


class FoldFolder:
    identity_file = _inside("identity.json")
    result_file = _inside("result.json")
    reuse_file = _inside("reused.json")
    weights = _inside("weights.safetensors")
    best_weights = _inside("best.safetensors")
    predictions = _inside("predictions.h5")
    test_predictions = _inside("test-predictions.h5")
    preprocessing = _inside("preprocessing.json")
    transformer = _inside(TRANSFORMER_FILE)
    history_file = _inside("history.jsonl")
    steps_file = _inside("steps.jsonl")
    users_files = _inside("files")  # of a `fit`
    output_file = _inside("output.log")  # and what that has printed

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def result_parts(self) -> list[Path]:
        """The files that result.json speaks for, as far as they exist."""
        model = self.weights, self.best_weights, self.preprocessing, self.transformer
        return [path for path in (*model, self.predictions, self.test_predictions) if path.exists()]

    @contextmanager
    def locked(self, while_held: Callable[[str], None] | None = None, pid: int | None = None) -> Iterator[None]:
        """Hold the fold. The lock ends with its holder, so none is ever stale.

        If another holds it, refuse; or else wait, and tell `while_held` again and again who that is. Others are told
        `pid`, by default this process's.
        """
        with storing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock, holder = file_lock(self.path / ".lock"), self.path / ".holder"
        # A lease that is no longer renewed must be watched until it lapses.
        patience = _LOCK_TIMEOUT_SECONDS + 1.1 * getattr(lock, "lease_duration", 0)
        try:
            while not lock.is_locked:
                with storing(self.path), suppress(Timeout):
                    lock.acquire(timeout=patience)
                    holder.write_text(f"process {pid or os.getpid()} on {socket.gethostname()}")
                if not lock.is_locked:
                    (while_held or _refuse)(f"{self.path} is being trained by {_named_in(holder)}.")
            yield
        finally:
            if lock.is_locked:
                holder.unlink(missing_ok=True)
                lock.release()

    def result(self) -> dict[str, Any] | None:
        """Return None too for a file that is cut off or garbled, so that the fold is ended again."""
        try:
            return json.loads(self.result_file.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            raise unreadable(self.result_file, error) from None

    def reuse(self) -> Reuse | None:
        return read_json(self.reuse_file) if self.reuse_file.exists() else None

    @property
    def reused_from(self) -> str | None:
        reuse = self.reuse()
        return reuse["run"] if reuse else None

    @property
    def is_held(self) -> bool:
        """Whether a command is training the fold."""
        return (self.path / ".holder").exists() and is_locked(self.path / ".lock")

    @property
    def is_kept(self) -> bool:
        return self.path.name.startswith("epochs-")

    def kept(self, epochs: int) -> "FoldFolder":
        """Where the result of `epochs` epochs stays once the fold is trained further."""
        return FoldFolder(self.path / f"epochs-{epochs}")

    def kept_epochs(self) -> list[int]:
        names = (path.name.removeprefix("epochs-") for path in self.path.glob("epochs-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def history(self) -> list[HistoryLine]:
        return whole_lines(self.history_file)

    def write_history(self, lines: Iterable[HistoryLine]) -> None:
        write_text(self.history_file, as_lines(lines))

    def append_history(self, line: HistoryLine) -> None:
        # Not synced: the checkpoint holds the history too, and a resume writes this file again from it.
        with storing(self.history_file), self.history_file.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def snapshot(self, epoch: int) -> Path:
        return self.path / "snapshots" / f"epoch-{epoch:04d}.safetensors"

    def write_snapshot(self, weights: Weights, history: list[HistoryLine]) -> None:
        """Save the last epoch's weights, with these lines of the history as the file's metadata."""
        scores = [{key: value for key, value in line.items() if key != "seconds"} for line in history]
        write_weights(self.snapshot(history[-1]["epoch"]), weights, {"history": json.dumps(scores)})

    def prune_snapshots(self, epoch: int, keep_last: int | None) -> None:
        """Delete the oldest, and those past `epoch`, which a regime has rolled back."""
        epochs = self.snapshot_epochs()
        reached = [number for number in epochs if number <= epoch]
        for number in set(epochs) - set(reached[-keep_last:] if keep_last else reached):
            self.snapshot(number).unlink()

    def snapshot_epochs(self) -> list[int]:
        names = (path.stem.removeprefix("epoch-") for path in self.path.glob("snapshots/epoch-*.safetensors"))
        return sorted(int(name) for name in names if name.isdecimal())


class StepLog:
    """steps.jsonl: a line for every few optimizer steps. No checkpoint holds these, so a resume cuts the file back."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def lines(self) -> list[StepLine]:
        return whole_lines(self._path)

    def keep_up_to(self, step: int) -> None:
        if self._path.exists():
            write_text(self._path, as_lines(line for line in self.lines() if line["step"] <= step))

    def append(self, lines: list[StepLine]) -> None:
        with storing(self._path), self._path.open("a") as file:
            file.write(as_lines(lines))

    def sync(self) -> None:
        """Call it before a checkpoint is written, which then speaks for these lines."""
        with storing(self._path), suppress(FileNotFoundError), self._path.open("rb") as file:
            os.fsync(file.fileno())


def mark_as_of(folder: FoldFolder, experiment: str) -> None:
    if not folder.identity_file.exists():
        write_json(folder.identity_file, _identity(folder, experiment))


def is_of(folder: FoldFolder, experiment: str) -> bool | None:
    """None if the folder does not say."""
    return read_json(folder.identity_file) == _identity(folder, experiment) if folder.identity_file.exists() else None


def refuse_foreign(folder: FoldFolder, experiment: str) -> None:
    if is_of(folder, experiment) is False:
        raise InputError(f"{folder.path} was trained for another experiment, trial or fold. Move it out of this run.")


def checksums(folder: FoldFolder) -> dict[str, str]:
    """Return what result.json notes of the files that hold a fold's result."""
    return {path.name: _checksum(path) for path in folder.result_parts}


def damaged_files(folder: FoldFolder, among: list[Path] | None = None) -> list[Path]:
    """Return the files of a finished fold that are missing or have changed, of all or `among` these."""
    result = folder.result()
    if result is None:
        return [folder.result_file] if folder.result_file.exists() else []
    if result.get("status") != "finished":
        return []
    expected = {folder.path / name: checksum for name, checksum in migrate.result_files(result).items()}
    asked = among or list(expected)
    damaged = [path for path, checksum in expected.items() if path in asked and not _is_intact(path, checksum)]
    if folder.weights in asked and not damaged:
        damaged = damaged_frozen_files(folder.weights)[:1]
    if among is None and lacks_history(folder, result["epochs"]):
        damaged.append(folder.history_file)
    return damaged


def lacks_history(folder: FoldFolder, epochs: int) -> bool:
    """It goes by the last line, since a warm start may begin at any epoch."""
    return [line["epoch"] for line in folder.history()[-1:]] != [epochs]


def _named_in(holder: Path) -> str:
    with suppress(FileNotFoundError):
        return holder.read_text()
    return "another process"


def _refuse(held: str) -> None:
    raise FoldHeld(f"{held} Wait for it, or pick another fold.")


def _identity(folder: FoldFolder, experiment: str) -> dict[str, str]:
    return {"experiment": experiment, "place": f"{folder.path.parent.name}/{folder.path.name}"}


def _is_intact(path: Path, checksum: str | None) -> bool:
    if not path.exists():
        return False
    return _checksum(path) == checksum if checksum else path.stat().st_size > 0


def _checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None

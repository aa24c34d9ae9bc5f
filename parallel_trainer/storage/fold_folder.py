"""One fold's folder. Only the holder of its lock writes to it, and result.json is written last."""

import json
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

from filelock import Timeout

from parallel_trainer.errors import InputError
from parallel_trainer.interface.results import HistoryLine
from parallel_trainer.locks import file_lock, is_locked
from parallel_trainer.storage.atomic import as_lines, read_json, storing, unreadable, whole_lines, write_text
from parallel_trainer.storage.weight_files import Weights, write_weights

# A process that was just killed may hold the lock for a moment longer.
_LOCK_TIMEOUT_SECONDS = 1.0


class Reuse(TypedDict):
    """Where a fold was taken from."""

    run: str
    result: dict[str, Any] | None  # that it had there, if it was finished, with the figures that must come out again


class FoldHeld(InputError):
    """Another command is training the fold."""


class FoldFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity_file = path / "identity.json"
        self.result_file = path / "result.json"
        self.reuse_file = path / "reused.json"
        self.weights = path / "weights.safetensors"
        self.best_weights = path / "best.safetensors"
        self.predictions = path / "predictions.h5"
        self.test_predictions = path / "test-predictions.h5"
        self.preprocessing = path / "preprocessing.json"
        self.history_file = path / "history.jsonl"
        self.steps_file = path / "steps.jsonl"

    @property
    def result_parts(self) -> list[Path]:
        """The files that result.json speaks for, as far as they exist."""
        files = (self.weights, self.best_weights, self.preprocessing, self.predictions, self.test_predictions)
        return [path for path in files if path.exists()]

    @contextmanager
    def locked(self, while_held: Callable[[str], None] | None = None) -> Iterator[None]:
        """Hold the fold. The lock ends with its holder, so none is ever stale.

        If another holds it, refuse; or else wait, and tell `while_held` again and again who that is.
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
                    holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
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
        return reuse["run"] if (reuse := self.reuse()) else None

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
        for number in set(epochs) - set([number for number in epochs if number <= epoch][-(keep_last or 0) :]):
            self.snapshot(number).unlink()

    def snapshot_epochs(self) -> list[int]:
        names = (path.stem.removeprefix("epoch-") for path in self.path.glob("snapshots/epoch-*.safetensors"))
        return sorted(int(name) for name in names if name.isdecimal())


def _named_in(holder: Path) -> str:
    with suppress(FileNotFoundError):
        return holder.read_text()
    return "another process"


def _refuse(held: str) -> None:
    raise FoldHeld(f"{held} Wait for it, or pick another fold.")

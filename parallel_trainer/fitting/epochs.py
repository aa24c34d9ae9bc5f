"""`fold.epochs` and `fold.log`: a fit's history, its checkpoints, and going on from one.

An epoch's line is written when the next epoch begins, or with the result. So the last line is never taken for a rung.
The code before a loop runs again on a resume, and so does an earlier loop.
"""

import gc
import hashlib
import inspect
import json
import math
import os
import statistics
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import nn

from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.fitting.encoding import as_tensor
from parallel_trainer.fitting.loop_state import LoopState
from parallel_trainer.fitting.objects import CannotSave, Handle
from parallel_trainer.interface.results import HistoryLine, MetricValues
from parallel_trainer.runtime.weights import dense_state
from parallel_trainer.storage.fold.checkpoint import Saved
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import group_of, prefixed
from parallel_trainer.support.user_code import users_frames
from parallel_trainer.training.types.fingerprint import hash_tensors

_MOST_BYTES_OF_FILES = 2**30

# Every epoch is saved, unless that has taken longer than this and this share of the time.
_FREE_SECONDS, _SHARE_OF_SAVING = 0.1, 0.02


class Paused(BaseException):
    """Unwinds a fit that has reached its rung. It passes through the user's `except Exception`."""


class StartAgain(BaseException):
    """Says why the checkpoint is of no use."""


@dataclass(frozen=True)
class Hooks:
    folder: Path  # of the user's files
    seed: Callable[[int], None]  # an epoch, by its number
    on_line: Callable[[HistoryLine, int | None], bool]  # with the epochs in all. Returns whether to pause
    on_resume: Callable[[], None]
    save: Callable[[dict[str, torch.Tensor], dict[str, Any]], None] | None
    say: Callable[[str], None]
    every_seconds: float | None


class Epochs:
    def __init__(self, hooks: Hooks, saved: Saved | None) -> None:
        self.history: list[HistoryLine] = []
        self.has_resumed = False
        self.left_by: BaseException | None = None  # which a bare `except` may have caught
        self._hooks, self._saved = hooks, saved
        self._values: dict[str, list[float]] | None = None  # of the epoch that has begun
        self._modules: list[nn.Module] = []
        self._loops, self._is_in_loop = 0, False
        self._total: int | None = None
        self._started = self._epoch_started = self._saved_at = time.monotonic()
        self._saving_seconds = 0.0

    def log(self, values: Mapping[str, Any]) -> None:
        if not self._loops and self._end_line():
            self._leave(Paused())
        self._values = self._values or {}
        for name, value in values.items():
            try:
                self._values.setdefault(LOGGED + name, []).append(float(value.detach() if _has_graph(value) else value))
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"fold.log was given a {type(value).__name__} as {name}. Give one number.") from None

    def loop(self, count: int, objects: Sequence[Any]) -> "Loop":
        return Loop(self._run(count, objects), count)

    def last_line(self, scores: MetricValues) -> HistoryLine:
        """`scores` are those of the inner rows."""
        line = self.history.pop() if self._values is None and self.history else self._line()
        self.history.append({**line, "validation": (line["validation"] or {}) | scores, "best": True})
        return self.history[-1]

    def _run(self, count: int, objects: Sequence[Any]) -> Iterator[int]:
        if self._is_in_loop:
            raise InputError("fold.epochs was called inside another fold.epochs. Use range for the inner loop.", "fit")
        self._loops, self._is_in_loop = self._loops + 1, True
        try:
            pauses = self._end_line()
            self._modules = [own for own in objects if isinstance(own, nn.Module)]
            self._total = len(self.history) + count
            state = self._state(objects)
            first = self._resume(state)
            for epoch in range(first, count):
                if epoch > first:
                    pauses = self._end_line()
                    state = self._save_if_due(state, epoch, is_due=pauses)
                if pauses:
                    self._leave(Paused())
                self._values = {}
                self._hooks.seed(len(self.history) + 1)
                yield epoch
        finally:
            self._is_in_loop = False

    def _state(self, objects: Sequence[Any]) -> LoopState | None:
        if self._hooks.save is None:
            return None
        try:
            if wrapper := _counting_wrapper():
                raise CannotSave(f"{wrapper} counts its epochs too")
            return LoopState(users_frames(), objects)
        except CannotSave as reason:
            self._cannot_save(reason)
            return None

    def _resume(self, state: LoopState | None) -> int:
        """Return the epoch to go on with."""
        if self._saved is None or self._saved[1]["loop"] != self._loops:
            return 0
        (tensors, progress), self._saved, folder = self._saved, None, self._hooks.folder
        if state is None or state.form != progress["form"]:
            self._leave(StartAgain("the code before its loop has made other objects this time"))
        self.has_resumed = True
        moved = progress["state"].replace(*(json.dumps(own)[1:-1] for own in (progress["folder"], str(folder))))
        state.restore(group_of(tensors, "state"), json.loads(moved))
        for log in state.logs:
            log.flush()
        for at, name in enumerate(progress["files"]):
            if (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(tensors[f"files/{at}"].numpy().tobytes())
        for log in state.logs:
            log.seek(0, os.SEEK_END)
        self.history[:] = progress["history"]
        self._hooks.on_resume()
        return int(progress["next"])

    def _save_if_due(self, state: LoopState | None, epoch: int, *, is_due: bool) -> LoopState | None:
        """Return None once there is no use in trying. An earlier checkpoint still holds."""
        hooks, now = self._hooks, time.monotonic()
        if hooks.every_seconds is None:
            is_due |= self._saving_seconds < _FREE_SECONDS + _SHARE_OF_SAVING * (now - self._started)
        if state is None or hooks.save is None:
            return None
        if not is_due and (hooks.every_seconds is None or now - self._saved_at < hooks.every_seconds):
            return state
        try:
            tensors, entries = state.saved()
            for log in state.logs:
                log.flush()
            files = _files_in(hooks.folder)
        except CannotSave as reason:
            self._cannot_save(reason)
            return None
        contents = {str(at): as_tensor(path.read_bytes()) for at, path in enumerate(files)}
        progress = {"epoch": len(self.history), "batch": 0, "phase": 0, "scores": {}, "history": self.history}
        progress |= {"loop": self._loops, "next": epoch, "form": state.form, "state": json.dumps(entries)}
        progress |= {"folder": str(hooks.folder), "files": [str(path.relative_to(hooks.folder)) for path in files]}
        hooks.save(prefixed(state=tensors, files=contents), progress)
        self._saved_at = time.monotonic()
        self._saving_seconds += self._saved_at - now
        return state

    def _leave(self, reason: BaseException) -> NoReturn:
        self.left_by = self.left_by or reason
        raise self.left_by

    def _cannot_save(self, reason: CannotSave) -> None:
        self._hooks.say(f"From here on the loop's state cannot be saved, so a stop would cost these epochs: {reason}.")

    def _end_line(self) -> bool:
        """Return whether to pause."""
        if self.left_by is not None:
            raise self.left_by
        if self._values is None:
            return False
        self.history.append(self._line())
        self._values = None
        return self._hooks.on_line(self.history[-1], self._total)

    def _line(self) -> HistoryLine:
        means = {name: statistics.fmean(own) for name, own in (self._values or {}).items()}
        digest = hashlib.sha256(repr(means).encode())
        for module in self._modules:
            hash_tensors(digest, dense_state(module))
        started, self._epoch_started = self._epoch_started, time.monotonic()
        return {
            "epoch": len(self.history) + (self._values is not None),  # 0 for a fit that has told of none
            "regime": 1,
            "steps": 0,
            "lr": None,
            "train": {},
            "validation": {name: mean if math.isfinite(mean) else None for name, mean in means.items()},
            "best": False,
            "fingerprint": digest.hexdigest(),
            "seconds": {"total": round(self._epoch_started - started, 6)},
        }


class Loop(Handle):
    """It has a length, for progress bars."""

    def __init__(self, epochs: Iterator[int], count: int) -> None:
        self._epochs, self._count = epochs, count

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        return next(self._epochs)

    def __len__(self) -> int:
        return self._count


def _has_graph(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _counting_wrapper() -> str | None:
    """Name an iterator such as `enumerate` around the loop that is running. No variable leads to its count."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inner: list[Any] = [next(frame for frame in frames if frame.f_code is Loop.__next__.__code__).f_locals["self"]]
    for _ in range(3):  # through a progress bar or two
        outer = [own for own in gc.get_referrers(*inner) if own is not inner]
        inner = [own for own in outer if isinstance(own, types.GeneratorType)]
        tuples = [own for own in outer if type(own) is tuple]  # as `zip` holds its iterators
        for own in [*outer, *(gc.get_referrers(*tuples) if tuples else ())]:
            if isinstance(own, Iterator) and not isinstance(own, types.GeneratorType):
                return type(own).__name__
        if not inner:
            break
    return None


def _files_in(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    if sum(path.stat().st_size for path in files) > _MOST_BYTES_OF_FILES:
        raise CannotSave(f"fold.dir holds more than {_MOST_BYTES_OF_FILES >> 30} GiB")
    return files

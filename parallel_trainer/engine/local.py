"""A fold on this machine: inline while it uses one worker, and on processes in the rounds that use more.

How many of its workers a fold uses does not change the result, so that follows measured time.
"""

import time
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from parallel_trainer.engine.devices import build_flat_model
from parallel_trainer.engine.inline import Host, InlineEngine
from parallel_trainer.engine.workers.coordinator import ProcessEngine
from parallel_trainer.engine.workers.shared_memory import SharedFile
from parallel_trainer.interface.events import Notice
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.support.environment import ALL_WORKERS, is_set
from parallel_trainer.support.text import counted
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.types.reduction import GradientSum
from parallel_trainer.training.types.shards import Clock, Round, Scored, Shard


class LocalEngine:
    """Owns the fold's model and its memory. With `isolate`, even a single worker is a process of its own."""

    def __init__(self, fold: Fold, host: Host, fork_server: ForkServer | None, *, isolate: bool = False) -> None:
        self.clock = Clock()
        self._weights = SharedFile()
        self.flat_model = build_flat_model(fold, host.gpus[0] if host.gpus else None, self._weights.tensor)
        self._host = host
        self._place, self._workers = (0, 0), 1
        self.isolate = isolate
        self._processes = fork_server and ProcessEngine(
            fold, self.flat_model, self._weights, fork_server, host, self.clock
        )
        self._inline = InlineEngine(fold, self.flat_model, host, self.clock)
        self._own = None if isolate or host.gpus else self._inline  # which then computes beside the workers
        is_timed = self._own is not None and not is_set(ALL_WORKERS)
        self._placement = Placement(self.clock, lambda text: host.emit(Notice(text))) if is_timed else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._processes:
            self._processes.close()
        self._inline.close()
        self.flat_model.layout.blocks.close()
        self._weights.close()

    def gradients(self, round_: Round, upcoming: Round) -> list[GradientSum]:
        self.flat_model.layout.blocks.threads = self._host.cores
        if (place := (round_[0][0].epochs_run, round_[0][0].batch)) != self._place:  # not for a batch's later passes
            offered, self._place = self._host.workers, place
            self._workers = self._placement.workers(offered) if self._placement else offered
        workers = self._workers
        if self._processes and (self.isolate or workers > 1):
            return self._processes.gradients(round_, upcoming, workers, self._own)
        return self._inline.gradients(round_, upcoming)

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        if self._processes and (self.isolate or self._host.workers > 1):
            return self._processes.evaluate(shards, self._host.workers, self._own)
        return self._inline.evaluate(shards)

    @property
    def why_not_traced(self) -> str | None:
        """Of the shards that this process has computed."""
        return self._inline.runner.why_not_traced

    def worker_pids(self) -> list[int]:
        return self._processes.pids() if self._processes else []


_TIMED_ROUNDS = 16
_LONG_SECONDS = 0.005  # beside such a round, handing shards over costs nothing
_LITTLE_WAITING = 0.15  # of a round. With less, fewer workers cannot be faster
_FIRST_REST_SECONDS = 0.25


class Placement:
    """Times rounds on all workers, then on half as many and so on while that is faster, and again ever more rarely."""

    def __init__(self, clock: Clock, say: Callable[[str], None]) -> None:
        self._clock, self._say = clock, say
        self._offered = self._trying = self._chosen = 0
        self._starts: list[tuple[float, float]] = []  # the time, and that spent waiting
        self._seconds: dict[int, float] = {}  # of a round, by the number of workers
        self._rest_seconds, self._rests_until = _FIRST_REST_SECONDS, 0.0

    def workers(self, offered: int) -> int:
        """Call it as each round begins."""
        if offered == 1:
            return 1
        now = time.perf_counter()
        if offered != self._offered or (not self._trying and now > self._rests_until):
            self._offered, self._trying, self._seconds, self._starts = offered, offered, {}, []
        if self._trying:
            self._starts.append((now, self._clock.waiting))
            if len(self._starts) > _TIMED_ROUNDS:
                self._end_try(now)
        return self._trying or self._chosen

    def _end_try(self, now: float) -> None:
        seconds, waiting = np.median(np.diff(self._starts, axis=0), axis=0)
        self._seconds[self._trying], self._starts = seconds, []
        best = min(self._seconds, key=self._seconds.__getitem__)
        if best == self._trying > 1 and _LITTLE_WAITING * seconds < waiting and seconds < _LONG_SECONDS:
            self._trying //= 2
            return
        if best != (self._chosen or self._offered):
            cause = "shards this small cost less than handing them over" if best < self._offered else "that is faster"
            self._say(f"Going on with {best} of {counted(self._offered, 'worker')} for a fold: {cause}.")
        self._trying, self._chosen = 0, best
        self._rests_until, self._rest_seconds = now + self._rest_seconds, 2 * self._rest_seconds

"""How many of its workers a fold uses. That does not change the result, so it follows measured time."""

import math
import time

import numpy as np

from parallel_trainer.engine.inline import Host
from parallel_trainer.interface.events import Notice
from parallel_trainer.support.environment import ALL_WORKERS, is_set
from parallel_trainer.support.text import counted
from parallel_trainer.training.types.shards import Clock, Round

_TIMED_ROUNDS = 16
_LONG_SECONDS = 0.005  # beside such a shard, handing it over costs nothing
_LITTLE_WAITING = 0.15  # of a round. With less, fewer workers cannot be faster
_FIRST_REST_SECONDS = 0.25


class Placement:
    """Times rounds on all workers, then on half as many and so on while that is faster, and again ever more rarely."""

    def __init__(self, clock: Clock, host: Host, *, is_timed: bool, most_rest_seconds: float = math.inf) -> None:
        self._clock, self._host = clock, host
        self._is_timed, self._most_rest_seconds = is_timed and not is_set(ALL_WORKERS), most_rest_seconds
        self._place, self._workers = (0, 0), 1
        self._offered = self._trying = self._chosen = 0
        self._starts: list[tuple[float, float]] = []  # the time, and that spent waiting
        self._seconds: dict[int, float] = {}  # of a round, by the number of workers
        self._rest_seconds, self._rests_until = _FIRST_REST_SECONDS, 0.0

    def workers(self, offered: int, round_: Round) -> int:
        """A batch's later passes and turns stay with its workers."""
        if (place := (round_[0][0].epochs_run, round_[0][0].batch)) != self._place:
            self._place, self._workers = place, self._next(offered) if self._is_timed and offered > 1 else offered
        return self._workers

    def _next(self, offered: int) -> int:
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
        if best == self._trying > 1 and _LITTLE_WAITING * seconds < waiting and seconds - waiting < _LONG_SECONDS:
            self._trying //= 2
            return
        if best != (self._chosen or self._offered):
            cause = "shards this small cost less than handing them over" if best < self._offered else "that is faster"
            self._host.emit(Notice(f"Going on with {best} of {counted(self._offered, 'worker')} for a fold: {cause}."))
        self._trying, self._chosen = 0, best
        self._rests_until, self._rest_seconds = (
            now + self._rest_seconds,
            min(2 * self._rest_seconds, self._most_rest_seconds),
        )

"""How many of its workers a fold uses. That moves no bit, so it follows measured time."""

import time
from collections.abc import Callable

import numpy as np

from parallel_trainer.text import counted
from parallel_trainer.training.protocol import Clock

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

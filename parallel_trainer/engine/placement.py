"""How many of its workers a fold uses. That moves no bit, so it follows measured time."""

import itertools
import statistics
import time
from collections.abc import Callable

from parallel_trainer.text import counted

_WARM_UP_ROUNDS = 12  # in which workers start, and record their shards
_TIMED_ROUNDS = 24
_LONG_SECONDS = 0.01  # beside such a round, handing shards over costs nothing
_FIRST_REST_SECONDS = 2.0


class Placement:
    """Times rounds on all workers, then on half as many and so on while that is faster, and again now and then."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._offered = self._trying = self._chosen = 0
        self._starts: list[float] = []
        self._seconds: dict[int, float] = {}  # of a round, by the number of workers
        self._rest_seconds, self._rests_until = _FIRST_REST_SECONDS, 0.0

    def workers(self, offered: int) -> int:
        """Call it as each round begins."""
        now = time.perf_counter()
        if offered != self._offered or (not self._trying and now > self._rests_until):
            self._offered, self._trying, self._seconds, self._starts = offered, offered, {}, []
        if not self._trying or offered == 1:
            return self._chosen if offered > 1 else 1
        self._starts.append(now)
        if len(self._starts) > _WARM_UP_ROUNDS + _TIMED_ROUNDS:
            self._end_try(now)
        return self._trying or self._chosen

    def _end_try(self, now: float) -> None:
        timed, self._starts = self._starts[_WARM_UP_ROUNDS:], []
        self._seconds[self._trying] = statistics.median(b - a for a, b in itertools.pairwise(timed))
        best = min(self._seconds, key=self._seconds.__getitem__)
        if best == self._trying > 1 and self._seconds[best] < _LONG_SECONDS:
            self._trying //= 2
            return
        if best != (self._chosen or self._offered):
            cause = "shards this small cost less than handing them over" if best < self._offered else "that is faster"
            self._say(f"Going on with {best} of {counted(self._offered, 'worker')} for a fold: {cause}.")
        self._trying, self._chosen = 0, best
        self._rests_until, self._rest_seconds = now + self._rest_seconds, 2 * self._rest_seconds

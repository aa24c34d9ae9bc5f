"""Where a fold's time goes, as the average worker spent it."""

import operator
import time

from parallel_trainer.training.types.shards import Clock

_WARM_UP_STEPS = 10


class Timer:
    """Adds up an epoch's seconds in laps, so that the time of other folds in between does not count."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._steps = 0  # in this process
        self._steady_steps, self._steady_seconds = 0, dict.fromkeys(("total", "reading", "computing"), 0.0)
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter(), self._clock.reading, self._clock.waiting

    def lap(self, seconds: dict[str, float], steps: int) -> None:
        """Add the time since the last lap, in which these steps were taken, to an epoch's `seconds`."""
        then = self._started
        self.start()
        total, reading, waiting = map(operator.sub, self._started, then)
        spent = {"total": total, "reading": reading, "computing": total - reading - waiting, "waiting": waiting}
        for name, value in spent.items():
            seconds[name] = seconds.get(name, 0) + value
        if steps and self._steps >= _WARM_UP_STEPS:
            self._steady_steps += steps
            for name in self._steady_seconds:
                self._steady_seconds[name] += spent[name]
        self._steps += steps

    def end_epoch(self, seconds: dict[str, float], epochs_left: int) -> None:
        """Add the time that is left, and the mean time of the epoch's steps apart from a process's first ten."""
        self.lap(seconds, 0)
        if self._steady_steps:
            seconds |= {f"step_{name}": value / self._steady_steps for name, value in self._steady_seconds.items()}
        seconds["left"] = seconds["total"] * epochs_left
        self._steady_steps, self._steady_seconds = 0, dict.fromkeys(self._steady_seconds, 0.0)

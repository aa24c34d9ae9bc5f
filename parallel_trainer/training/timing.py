"""Where a fold's time goes, as the average worker spent it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from parallel_trainer.training.protocol import Clock
from parallel_trainer.training.state import Progress

_WARM_UP_STEPS = 10


class Timer:
    def __init__(self, progress: Progress, clock: Clock, epochs: int) -> None:
        self._progress, self._clock, self._epochs = progress, clock, epochs
        self._steps = 0  # in this process

    @contextmanager
    def epoch(self) -> Iterator[None]:
        """Add the time that passes to the epoch's. It is kept if the epoch is cut short, too."""
        started = self._now()
        self._steady, self._steady_from = started, self._steps
        try:
            yield
        finally:
            seconds = self._progress.seconds
            for name, spent in self._since(started).items():
                seconds[name] = seconds.get(name, 0) + spent
            seconds["left"] = seconds["total"] * (self._epochs - self._progress.epoch - 1)

    def count(self, steps: int) -> None:
        warming_up, self._steps = self._steps < _WARM_UP_STEPS, self._steps + steps
        if warming_up:
            self._steady, self._steady_from = self._now(), self._steps

    def end_steps(self) -> None:
        """Note the mean time of this epoch's steps, apart from a process's first ten."""
        if steps := self._steps - self._steady_from:
            spent = self._since(self._steady)
            self._progress.seconds |= {
                f"step_{name}": spent[name] / steps for name in ("total", "reading", "computing")
            }

    def _now(self) -> tuple[float, float, float]:
        return time.perf_counter(), self._clock.reading, self._clock.waiting

    def _since(self, then: tuple[float, float, float]) -> dict[str, float]:
        total, reading, waiting = (now - earlier for now, earlier in zip(self._now(), then, strict=True))
        return {"total": total, "reading": reading, "computing": total - reading - waiting, "waiting": waiting}


def add_computing_time(progress: Progress, seconds: float) -> None:
    """Count time that was spent on the epoch's steps outside the loop, as a stack's is."""
    for name in ("total", "computing"):
        progress.seconds[name] = progress.seconds.get(name, 0) + seconds
        progress.seconds[f"step_{name}"] = progress.seconds[name] / max(1, progress.batch)
    progress.seconds.setdefault("step_reading", 0.0)

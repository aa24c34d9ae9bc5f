"""When a silent process counts as hung, and how often the work of a lost one is tried again."""

import signal
from collections import Counter
from collections.abc import Hashable
from typing import Literal

TICK_SECONDS = 0.1

_WARNING_SECONDS = 30.0


class Watchdog:
    """Counts ticks of waiting rather than reading a clock, so a laptop's sleep or a Ctrl-Z hangs nobody."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._warned = False
        self.reset()

    def reset(self) -> None:
        self._sign: object = None
        self._silent_seconds = 0.0

    def tick(self, sign_of_life: object, seconds: float = TICK_SECONDS) -> Literal["fine", "slow", "hung"]:
        """Note that time has passed. Any change in `sign_of_life` counts as progress. "slow" is said once."""
        if sign_of_life != self._sign:
            self._sign, self._silent_seconds = sign_of_life, 0.0
        self._silent_seconds += seconds
        if not self._warned and self._silent_seconds >= min(_WARNING_SECONDS, self._timeout_seconds / 2):
            self._warned = True
            return "slow"
        return "hung" if self._silent_seconds >= self._timeout_seconds else "fine"

    @property
    def warning(self) -> str:
        return (
            f"has made no progress for {self._silent_seconds:.1f} s. It will be replaced after "
            f"{self._timeout_seconds:g} s (workers.timeout_seconds)."
        )

    @property
    def hang(self) -> str:
        return f"made no progress for {self._timeout_seconds:g} s"


SHARD_TRIES = 3
"""A shard is short, so one that loses this many workers in a row is itself the cause."""

FOLD_TRIES = 10
"""A try at a fold may cover hours, and goes on from the checkpoint that the last one left."""


class Retries:
    def __init__(self, tries: int) -> None:
        self._tries = tries
        self._losses: Counter[Hashable] = Counter()

    def should_retry(self, work: Hashable) -> bool:
        """Count a lost try, and tell whether another is left."""
        self._losses[work] += 1
        return self._losses[work] < self._tries

    def losses(self, work: Hashable) -> int:
        return self._losses[work]

    def reset(self) -> None:
        self._losses.clear()

    @property
    def exhausted(self) -> str:
        return f"It was the last of {self._tries} tries."


def describe_exit(code: int) -> str:
    """Say how a process ended. A negative code is a signal's number."""
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}"

"""Decides when a silent worker counts as hung."""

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

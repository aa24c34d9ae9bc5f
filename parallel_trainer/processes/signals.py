"""What reaches a process from the terminal.

The first SIGINT or SIGTERM asks for a checkpoint and a stop, and a second Ctrl-C leaves at once. A debugger needs the
terminal, which only the process that the user started has.
"""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, Self

from parallel_trainer.support.errors import NO_DEBUGGER, Stopped, TrainingError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """While entered, turns the signals into a request that `check` acts on."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._earlier = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def check(self) -> None:
        if self.signal_number is not None:
            raise Stopped(self.signal_number)

    def _handle(self, number: int, frame: object) -> None:
        if self.signal_number is None:
            self.signal_number = number
            _say("Saving, then stopping. Press Ctrl-C again to leave at once.")
        elif number == signal.SIGINT:
            exit_immediately(number)


@contextmanager
def raising_on_stop_signals() -> Iterator[None]:
    """For work with nothing to save, but something to clean up: a signal raises `Stopped` wherever it finds us."""

    def raise_stopped(number: int, frame: object) -> NoReturn:
        raise Stopped(number)

    earlier = {number: signal.signal(number, raise_stopped) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def exit_immediately(number: int, frame: object = None) -> NoReturn:
    """Exit without cleaning up: files are replaced atomically, and workers die with their parent."""
    show_cursor = "\x1b[?25h" if os.isatty(2) else ""
    _say(f"{show_cursor}{Stopped(number)}")
    os._exit(128 + number)


def _say(text: str) -> None:
    with suppress(OSError):  # not print: the handler may have interrupted one
        os.write(2, f"\n{text}\n".encode())


def refuse_breakpoints() -> None:
    """Call it in a process without a terminal. A debugger that PYTHONBREAKPOINT names may need none."""
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _refuse


def _refuse(*args: Any, **kwargs: Any) -> None:
    place = traceback.extract_stack(limit=2)[0]
    raise TrainingError(f"breakpoint() was called at {place.filename}:{place.lineno}. {NO_DEBUGGER}")

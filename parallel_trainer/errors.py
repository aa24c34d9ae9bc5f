"""The ways in which a command ends early, each with its exit status."""

import difflib
import re
import signal
import traceback
from collections.abc import Iterable, Sized
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TrainerError(Exception):
    """An error whose message is all that the user needs: it is shown without a traceback."""

    exit_status = 1


class InputError(TrainerError):
    """The config, the data or the arguments cannot be used as they are.

    `key` is the config key to blame, if there is one; it lets the message gain a file and a line.
    """

    exit_status = 2

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class TrainingError(TrainerError):
    """Training began and could not finish."""


class StorageError(TrainerError):
    """A file of the run could not be written."""


class Stopped(TrainerError):
    """A signal asked the run to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signal_number).name}. Run the same command to continue."


def portable(error: Exception) -> TrainerError:
    """Return an error that can cross a process boundary; an unexpected one keeps its traceback as text."""
    if isinstance(error, TrainerError):
        return error
    report = traceback.TracebackException.from_exception(error)
    ours = [frame.filename.startswith(_PACKAGE) for frame in report.stack]
    if not all(ours):
        del report.stack[: ours.index(False)]
    return TrainingError("".join(report.format()).rstrip())


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the closest of `choices`, or else lists them."""
    names = list(choices)
    lowered = {name.lower(): name for name in names}
    if close := difflib.get_close_matches(word.lower(), lowered, n=1):
        return f'Did you mean "{lowered[close[0]]}"?'
    return f"Choose from: {listing(names, limit=30)}."


def listing(items: Iterable[object], *, limit: int = 8) -> str:
    """Join items with commas, cutting a long list short."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def counted(items: int | Sized, noun: str) -> str:
    """Return "1 row" or "2 rows"."""
    count = len(items) if isinstance(items, Sized) else items
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s")


def plain_text(text: str) -> str:
    """Return text without colour codes and control characters, which a terminal would act on."""
    return _ESCAPES.sub("", text)

"""A short-lived process that imports scikit-learn on another core, while this one imports torch.

Each import takes about as long as a small sweep, and scikit-learn is needed only to draw the splits.
"""

import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from parallel_trainer.environment import die_with_parent, usable_cpus

Result = TypeVar("Result")

_helpers: list[tuple[int, Connection]] = []  # at most one


def begin() -> None:
    """Start the helper, unless it is too late or would have no core of its own."""
    if _helpers or "torch" in sys.modules or "sklearn" in sys.modules or usable_cpus() < 2:
        return
    ours, theirs = Pipe()
    if (pid := os.fork()) == 0:
        try:
            ours.close()
            _serve(theirs)
        finally:
            os._exit(0)
    theirs.close()
    _helpers.append((pid, ours))


def call(function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`: from the helper, or from here if there is none or it fails in any way."""
    for _, connection in _helpers:
        with suppress(OSError, EOFError):
            connection.send((function, arguments))
            return connection.recv()
    end()
    return function(*arguments)


def end() -> None:
    while _helpers:
        pid, connection = _helpers.pop()
        connection.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _serve(connection: Connection) -> None:
    die_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    gc.disable()
    sys.modules["pandas"] = None  # type: ignore[assignment]  # optional to scikit-learn, and a fifth of its import
    import sklearn.datasets
    import sklearn.model_selection  # noqa: F401

    while True:
        function, arguments = connection.recv()
        connection.send(function(*arguments))

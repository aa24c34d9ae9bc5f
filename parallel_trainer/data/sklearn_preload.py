"""A short-lived process that imports scikit-learn on another core, while this one imports torch.

Each import takes about as long as a small sweep, and scikit-learn is needed only to draw the splits and to load its
digits. So this module imports neither torch, NumPy nor pandas.
"""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from parallel_trainer.support.environment import die_with_parent
from parallel_trainer.support.machine import usable_cpus

Result = TypeVar("Result")

_helpers: list[tuple[int, Connection]] = []  # at most one


def start() -> None:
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
    stop()
    return function(*arguments)


def stop() -> None:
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


class SplitterSpec(NamedTuple):
    """A splitter of `sklearn.model_selection`, not yet made."""

    name: str
    options: dict[str, Any]


def split(splitter: Any, features: Any, strata: Any, groups: Any) -> list[tuple[Any, Any]]:
    if isinstance(splitter, SplitterSpec):
        from sklearn import model_selection

        splitter = getattr(model_selection, splitter.name)(**splitter.options)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # we give our own
        return list(splitter.split(features, strata, groups))


def digits() -> dict[str, Any]:
    from sklearn.datasets import load_digits

    found = load_digits()
    return {"x": found.images[:, None], "y": found.target}

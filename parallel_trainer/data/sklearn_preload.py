"""A short-lived process that imports scikit-learn on another core, while this one imports torch.

Each import takes about as long as a small sweep, and scikit-learn is needed only to draw the splits and to load its
digits. So this module imports neither torch, NumPy nor pandas.
"""

import gc
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from parallel_trainer.processes.channel import Channel
from parallel_trainer.processes.forked_call import Fork
from parallel_trainer.support.machine import usable_cpus

Result = TypeVar("Result")

_helpers: list[Fork] = []  # at most one


def start() -> None:
    """Start the helper, unless it is too late or would have no core of its own."""
    if not (_helpers or "torch" in sys.modules or "sklearn" in sys.modules or usable_cpus() < 2):
        _helpers.append(Fork(_serve))


def call(function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`: from the helper, or from here if there is none or it fails in any way."""
    for helper in _helpers:
        with suppress(OSError):
            helper.channel.send((function, arguments))
            return helper.channel.receive()
    stop()
    return function(*arguments)


def stop() -> None:
    while _helpers:
        _helpers.pop().end()


def _serve(channel: Channel) -> None:
    gc.disable()
    sys.modules["pandas"] = None  # type: ignore[assignment]  # optional to scikit-learn, and a fifth of its import
    import sklearn.datasets
    import sklearn.model_selection  # noqa: F401

    while True:
        function, arguments = channel.receive()
        channel.send(function(*arguments))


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

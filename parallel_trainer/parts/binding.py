"""Gives a part that is called with data its `args`. An export holds a copy of this module."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from parallel_trainer.support.seeds import Purpose, seed_globals


def bound(found: Callable[..., Any], args: Mapping[str, Any]) -> Callable[..., Any]:
    """A class is instantiated, and a function keeps the arguments for its calls."""
    if inspect.isclass(found):
        seed_globals(0, Purpose.IMPORT)
        instance: Any = found(**args)
        return instance
    return functools.partial(found, **args) if args else found

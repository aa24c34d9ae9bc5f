"""Makes a scikit-learn estimator of a part: a new one each time, seeded and on fixed threads."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

_SEEDS = "random_state", "random_seed"
_THREADS = "n_jobs", "thread_count"


def is_estimator(value: Any) -> bool:
    return hasattr(value, "fit") and hasattr(value, "get_params")


def estimator_from(given: Any, args: Mapping[str, Any]) -> Any:
    """Return a new estimator from one, from its class or from a function that makes one."""
    if inspect.isclass(given) or not is_estimator(given):
        return given(**args)
    return copy_of(given).set_params(**args)


def copy_of(estimator: Any) -> Any:
    from sklearn.base import clone

    try:
        return clone(estimator)
    except RuntimeError:  # CatBoost copies a list of `cat_features`, which `clone` forbids
        return copy.deepcopy(estimator)


def estimators_in(estimator: Any) -> list[Any]:
    """Return it, and all that it is made of."""
    return [
        own for own in [estimator, *estimator.get_params().values()] if is_estimator(own) and not inspect.isclass(own)
    ]


def settled(estimator: Any, seed: int, threads: int) -> Any:
    """Fill in the seeds that are unset, and the threads that would follow the machine, of every part."""
    for part in estimators_in(estimator):
        given = part.get_params(deep=False)
        names = {*given, *inspect.signature(type(part)).parameters}  # CatBoost lists only those that are set
        if all(given.get(name) is None for name in _SEEDS):
            part.set_params(**dict.fromkeys([name for name in _SEEDS if name in names][:1], seed))
        for name in names.intersection(_THREADS):
            # For scikit-learn itself, None is one thread.
            is_one = given.get(name) is None and type(part).__module__.startswith("sklearn.")
            if (given.get(name) or -1) < 0 and not is_one:
                part.set_params(**{name: threads})
        if "allow_writing_files" in names and given.get("allow_writing_files") is None:
            part.set_params(allow_writing_files=False)  # all folds would share one folder
    return estimator

"""What the data needs of scikit-learn, as functions of plain values, which `aside` can call. No torch is imported."""

import warnings
from typing import Any, NamedTuple

import numpy as np


class Recipe(NamedTuple):
    """A splitter of `sklearn.model_selection`, not yet made."""

    name: str
    options: dict[str, Any]


def split(splitter: Any, features: np.ndarray, strata: Any, groups: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    if isinstance(splitter, Recipe):
        from sklearn import model_selection

        splitter = getattr(model_selection, splitter.name)(**splitter.options)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # we give our own
        return list(splitter.split(features, strata, groups))


def digits() -> dict[str, np.ndarray]:
    from sklearn.datasets import load_digits

    found = load_digits()
    return {"x": found.images[:, None], "y": found.target}

"""A model's estimates in the user's own labels, as the columns of a CSV."""

from typing import Any

import numpy as np

from parallel_trainer.config.data import Data
from parallel_trainer.data.targets import Targets
from parallel_trainer.nested import leaves

_HEADINGS = {
    "rows": "row",
    "folds": "fold",
    "trials": "trial",
    "weights": "weight",
    "targets": "target",
    "predictions": "prediction",
    "probabilities": "probability",
}


def target_labels(values: np.ndarray, targets: Targets) -> np.ndarray:
    """Turn class indices back into labels. An ignored target keeps its value."""
    if targets.classes is None or values.ndim != 1:
        return values
    labels = dict(enumerate(targets.classes))
    return np.array([labels.get(value, value) for value in values.tolist()])


def as_columns(arrays: dict[str, Any], data: Data) -> dict[str, np.ndarray] | None:
    """Spread arrays over named columns; None if a row is more than a short vector."""
    columns: dict[str, np.ndarray] = {}
    for name, heading in _HEADINGS.items():
        for title, array in leaves(arrays.get(name), heading):
            too_deep = name == "probabilities" and array.ndim > 2
            if len(array) != len(arrays["rows"]) or array[0].size > 10_000 or too_deep:
                return None
            table = array.reshape(len(array), -1)
            labels = data.target_names if len(data.target_names) == table.shape[1] else range(table.shape[1])
            labels = arrays["classes"] if name == "probabilities" and "classes" in arrays else labels
            titles = [title] if table.shape[1] == 1 else [f"{title}_{label}" for label in labels]
            columns |= dict(zip(titles, table.T, strict=False))
    if arrays.get("ids") is None:
        return columns
    name = data.id or "id"  # frames have ids of their own
    # The id keeps the user's name even where that is one of ours, such as "row".
    return {name: arrays["ids"]} | {f"{t}_" if t == name else t: column for t, column in columns.items()}

"""A model's estimates in the user's own labels, as the arrays of an HDF5 file or the columns of a CSV."""

from typing import Any

import numpy as np

from parallel_trainer.data.targets import Targets
from parallel_trainer.objectives.readings import decisions


def labelled(estimates: np.ndarray, targets: Targets) -> dict[str, Any]:
    """Return `predictions` and, unless the task is regression, `probabilities` and `classes`."""
    if targets.task == "regression":
        fits = estimates[0].size == targets.outputs
        return {"predictions": estimates.reshape(len(estimates), *targets.shape) if fits else estimates}
    if targets.classes is None:
        return {"predictions": decisions(estimates, targets.task), "probabilities": estimates}
    # A model may have more outputs than there are classes; those have no label to give.
    estimates = estimates[:, : len(targets.classes)]
    classes = np.array(targets.classes)
    return {"predictions": classes[decisions(estimates, targets.task)], "probabilities": estimates, "classes": classes}


def target_labels(values: np.ndarray, targets: Targets) -> np.ndarray:
    """Turn class indices back into labels. An ignored target keeps its value."""
    if targets.classes is None or values.ndim != 1:
        return values
    labels = dict(enumerate(targets.classes))
    return np.array([labels.get(value, value) for value in values.tolist()])


def as_columns(arrays: dict[str, Any]) -> dict[str, np.ndarray] | None:
    """Spread arrays over named columns; None if a row is more than a short vector."""
    singular = {
        "rows": "row",
        "folds": "fold",
        "targets": "target",
        "predictions": "prediction",
        "probabilities": "probability",
    }
    columns = {}
    for name, heading in singular.items():
        if (array := arrays.get(name)) is None:
            continue
        if len(array) != len(arrays["rows"]) or array[0].size > 10_000 or (name == "probabilities" and array.ndim > 2):
            return None
        table = array.reshape(len(array), -1)
        if table.shape[1] == 1:
            columns[heading] = table[:, 0]
        else:
            labels = arrays["classes"] if name == "probabilities" and "classes" in arrays else range(table.shape[1])
            columns |= {f"{heading}_{label}": column for label, column in zip(labels, table.T, strict=False)}
    return columns

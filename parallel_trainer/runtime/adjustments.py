"""What is done to a mean prediction last, in this order: calibration, a threshold, and conformal intervals or sets.

Each was fitted on held-out rows, and is plain data, as export.json holds it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parallel_trainer.runtime.estimates import estimates, labelled

Adjustments = Mapping[str, Any]
"""Any of these:

- `calibration`: a `scale` and a `bias` of the log-probabilities, for each class or label;
- `threshold`: the index of the `positive` one of two classes, and the `value` from which it is given;
- `conformal`: for each target the `radius` of its interval, or the `least` probability of a class in the set.
"""

_SURE = 1e-12  # a probability nearer than this to 0 or 1 is rounding


def adjusted(
    values: np.ndarray, task: str, classes: Sequence[Any] | None, shape: Sequence[int], adjustments: Adjustments
) -> dict[str, Any]:
    """As `labelled`, and with `low` and `high`, or with `sets`: for each class, whether it is in the row's set."""
    if calibration := adjustments.get("calibration"):
        values = calibrated(values, task, calibration)
    found = labelled(values, task, classes, shape)
    if threshold := adjustments.get("threshold"):
        positive = threshold["positive"]
        is_positive = found["probabilities"][:, positive] >= threshold["value"]
        found["predictions"] = found["classes"][np.where(is_positive, positive, 1 - positive)]
    conformal = adjustments.get("conformal")
    if conformal and task == "regression":
        radius = np.reshape(conformal["radius"], found["predictions"].shape[1:])
        found |= {"low": found["predictions"] - radius, "high": found["predictions"] + radius}
    elif conformal:
        found["sets"] = found["probabilities"] >= conformal["least"]
    return found


def log_scores(probabilities: np.ndarray, task: str) -> np.ndarray:
    """Return the logarithms of the classes' probabilities, or the log-odds of each label."""
    logs = np.log(probabilities.clip(min=_SURE))
    return logs - np.log((1 - probabilities).clip(min=_SURE)) if task == "multilabel" else logs


def calibrated(probabilities: np.ndarray, task: str, calibration: Mapping[str, Any]) -> np.ndarray:
    form = probabilities.shape[1:] if task == "multilabel" else (-1, *[1] * (probabilities.ndim - 2))
    scale, bias = (np.reshape(calibration[name], form) for name in ("scale", "bias"))
    return estimates(scale * log_scores(probabilities, task) + bias, task, "logits")

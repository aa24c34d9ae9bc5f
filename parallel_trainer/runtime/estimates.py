"""What a model's raw outputs mean: probabilities and decisions, or values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_trainer.support import elementary
from parallel_trainer.support.errors import InputError

_ROUNDING = 1e-2  # that bfloat16 may leave on a probability


def classes_first(values: Any, class_axis: int | None) -> Any:
    """Bring the classes of outputs for tokens or pixels to axis 1. `class_axis` is `model.class_axis`."""
    return (
        np.moveaxis(values, -1, 1)
        if class_axis == -1 and isinstance(values, np.ndarray) and values.ndim > 2
        else values
    )


def estimates(outputs: Any, task: str, returns: str | None) -> np.ndarray:
    """Return float64 probabilities (classes or labels on axis 1), or values for regression.

    `returns` is `model.returns`. A classifier's single output is that of the second class.
    """
    if not isinstance(outputs, np.ndarray):
        raise InputError(
            "Built-in metrics and predictions need the model to give one array of a fixed shape. "
            "Set model.output to pick it for them and for the loss. If the loss needs all that the model gives, set "
            "metrics to your own functions or to [].",
            "metrics",
        )
    values = outputs.astype(np.float64)
    if task == "regression":
        return values
    if task == "classification" and values.ndim == 1:
        values = values[:, None]
    if returns in ("probabilities", "log_probabilities"):
        return _from_probabilities(elementary.exp(values) if returns == "log_probabilities" else values, task, returns)
    if task == "multilabel":
        return _sigmoid(values)
    if values.shape[1] == 1:
        return _sigmoid(np.concatenate([-values, values], axis=1))
    shares = elementary.exp(values - values.max(axis=1, keepdims=True))
    return shares / shares.sum(axis=1, keepdims=True)


def read_as(task: str, returns: str | None) -> str:
    """Return the task by which outputs become predictions. Raw ones stay as they are, as a regression's do."""
    return "regression" if returns == "raw" else task


def decisions(probabilities: np.ndarray, task: str) -> np.ndarray:
    """Return the index of the likeliest class, or 0 and 1 for each label."""
    return (probabilities > 0.5).astype(np.int64) if task == "multilabel" else probabilities.argmax(axis=1)


def labelled(values: np.ndarray, task: str, classes: Sequence[Any] | None, shape: Sequence[int]) -> dict[str, Any]:
    """Return `predictions` and, unless the task is regression, `probabilities` and `classes`."""
    if task == "regression":
        return {"predictions": values.reshape(len(values), *shape) if values[0].size == np.prod(shape) else values}
    if classes is None:
        return {"predictions": decisions(values, task), "probabilities": values}
    # A model may have more outputs than there are classes; those have no label to give.
    values, labels = values[:, : len(classes)], np.array(classes)
    return {"predictions": labels[decisions(values, task)], "probabilities": values, "classes": labels}


def as_outputs(values: np.ndarray, task: str, returns: str | None, shape: Sequence[int]) -> np.ndarray:
    """Undo `estimates`, for outputs of this shape."""
    if task == "regression":
        return values.reshape(shape)
    is_single = task == "classification" and values.size != np.prod(shape)  # the output for the second class
    chances, others = (values[:, 1], values[:, 0]) if is_single else (values, 1 - values)
    if returns == "probabilities":
        return chances.reshape(shape)
    tiny = np.finfo(np.float64).tiny
    logs = elementary.log(chances.clip(min=tiny))
    are_odds = returns != "log_probabilities" and (is_single or task == "multilabel")
    return (logs - elementary.log(others.clip(min=tiny)) if are_odds else logs).reshape(shape)


def probabilities_warning(outputs: Any, task: str, returns: str | None) -> str | None:
    """Return a warning if outputs that were only assumed to be logits look like probabilities."""
    if returns is not None or task == "regression" or not isinstance(outputs, np.ndarray):
        return None
    sample = outputs[: max(1, 2**20 * len(outputs) // max(1, outputs.size))]
    if sample.size < 16 or sample.min() < 0 or sample.max() > 1:
        return None
    return (
        "The model's outputs are taken as logits, but all lie from 0 to 1. If they are probabilities, the metrics and "
        "predictions are wrong: set model.returns to probabilities. If not, set it to logits."
    )


def _from_probabilities(values: np.ndarray, task: str, returns: str) -> np.ndarray:
    if values.min(initial=0) < -_ROUNDING or values.max(initial=0) > 1 + _ROUNDING:
        message = f"model.returns is {returns}, but some of the model's outputs cannot be. Set it to what they are."
        raise InputError(message, "model.returns")
    values = values.clip(0, 1)
    if task == "multilabel":
        return values
    if values.shape[1] == 1:
        return np.concatenate([1 - values, values], axis=1)
    values = values.clip(min=np.finfo(np.float64).tiny)
    return values / values.sum(axis=1, keepdims=True)  # a sigmoid for each class does not add up to 1


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    """Not SciPy's, whose import costs more than a small fold."""
    return 1 / (1 + elementary.exp(-logits))

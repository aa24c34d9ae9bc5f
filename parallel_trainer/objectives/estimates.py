"""What a model's raw outputs mean: probabilities and decisions, or values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from parallel_trainer.config.data import Task
from parallel_trainer.errors import InputError


def estimates(outputs: Any, task: Task) -> np.ndarray:
    """Return float64 probabilities (classes or labels on axis 1), or values for regression.

    A classifier's single output is the logit of the second class.
    """
    if not isinstance(outputs, np.ndarray):
        raise InputError(
            "Built-in metrics and predictions need the model to give one array of a fixed shape. "
            "Set model.output to pick it, or set metrics to your own functions or to [].",
            "metrics",
        )
    values = outputs.astype(np.float64)
    if task == "regression":
        return values
    if task == "multilabel":
        return _sigmoid(values)
    if values.ndim == 1 or values.shape[1] == 1:
        logits = values[:, None] if values.ndim == 1 else values
        return _sigmoid(np.concatenate([-logits, logits], axis=1))
    shares = np.exp(values - values.max(axis=1, keepdims=True))
    return shares / shares.sum(axis=1, keepdims=True)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    """Not SciPy's, whose import costs more than a small fold."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def decisions(probabilities: np.ndarray, task: Task) -> np.ndarray:
    """Return the index of the likeliest class, or 0 and 1 for each label."""
    return (probabilities > 0.5).astype(np.int64) if task == "multilabel" else probabilities.argmax(axis=1)


@dataclass(frozen=True)
class ScoredRows:
    """Estimates and truth, paired up, one case to a row, without the cases that the loss ignores."""

    task: Task
    estimates: np.ndarray  # (cases, classes or labels or values)
    truth: np.ndarray  # (cases,) class indices for classification; otherwise as `estimates`
    weights: np.ndarray | None = None  # (cases,)

    @property
    def decisions(self) -> np.ndarray:
        return decisions(self.estimates, self.task)


def read(outputs: Any, targets: Any, task: Task, ignore_index: int, weights: np.ndarray | None = None) -> ScoredRows:
    """`weights` are of the rows. A row may hold many cases, such as pixels or tokens."""
    values = estimates(outputs, task)
    if isinstance(targets, np.ndarray) and task != "classification" and values.size == targets.size:
        return ScoredRows(task, values.reshape(len(targets), -1), targets.reshape(len(targets), -1), weights)
    if isinstance(targets, np.ndarray) and task == "classification":
        soft = targets.shape == values.shape and targets.dtype.kind == "f"
        truth = (targets.argmax(axis=1) if soft else targets).reshape(-1).astype(np.int64)
        values = np.moveaxis(values, 1, -1).reshape(-1, values.shape[1])
        counts = truth != ignore_index
        if len(values) == len(truth) and truth[counts].max(initial=0) < values.shape[1]:
            each = None if weights is None else weights.repeat(len(truth) // len(weights))[counts]
            return ScoredRows(task, values[counts], truth[counts], each)
    raise InputError(
        f"Outputs of shape {outputs.shape} cannot be scored as {task} against targets of shape "
        f"{getattr(targets, 'shape', '(not an array)')}. Check the model's last layer and data.task, "
        "or set metrics to your own functions or to [].",
        "metrics",
    )

"""The weighted mean of several models' probabilities or values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_trainer.runtime.adjustments import Adjustments, adjusted
from parallel_trainer.runtime.estimates import as_outputs, classes_first, estimates, read_as
from parallel_trainer.support.nested import as_dicts, leaves


class MeanPrediction:
    """Only the user's loss knows what a dict means, so that is averaged raw."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._totals: dict[str, np.ndarray] = {}
        self._weight = 0.0

    def add(self, outputs: Any, returns: str | None, class_axis: int | None, weight: float = 1.0) -> None:
        """`returns` and `class_axis` are those of the model's config."""
        task, moved = read_as(self._task, returns), classes_first(outputs, class_axis)
        values = moved if isinstance(moved, dict) else estimates(moved, task, returns)
        if not self._totals:
            self._task, self._returns, self._class_axis, self._first = task, returns, class_axis, values
            self._shape, self._dtype = getattr(moved, "shape", ()), getattr(moved, "dtype", None)
        self._weight += weight
        for path, array in leaves(values):
            self._totals[path] = self._totals.get(path, 0) + weight * array.astype(np.float64)

    @property
    def values(self) -> Any:
        means = (
            array if path.endswith(("/offsets", "/shapes")) else self._totals[path] / self._weight  # a ragged layout
            for path, array in leaves(self._first)
        )
        return as_dicts(lambda array: None if array is None else next(means), self._first)

    @property
    def outputs(self) -> Any:
        """The mean as the first model would have given it, so that any metric can score it."""
        values = self.values
        if isinstance(values, dict):
            return values
        outputs = as_outputs(values, self._task, self._returns, self._shape).astype(self._dtype)
        return np.moveaxis(outputs, 1, -1) if self._class_axis == -1 and outputs.ndim > 2 else outputs

    def labelled(
        self, classes: Sequence[Any] | None, shape: Sequence[int], adjustments: Adjustments | None = None
    ) -> dict[str, Any]:
        values = self.values
        if isinstance(values, dict):
            return {"predictions": values}
        return adjusted(values, self._task, classes, shape, adjustments or {})

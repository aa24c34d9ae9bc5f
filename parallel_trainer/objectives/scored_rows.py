"""Estimates beside the truth, as the built-in metrics take them. Targets outside their domain are refused here."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from parallel_trainer.config.data import Task
from parallel_trainer.objectives.counts import Ranking
from parallel_trainer.runtime.estimates import classes_first, decisions, estimates
from parallel_trainer.support.errors import InputError


@dataclass(frozen=True)
class ScoredRows:
    """One case to a row, without the cases that the loss ignores. What is sorted or decided is kept for reuse."""

    task: Task
    estimates: np.ndarray  # (cases, classes or labels or values)
    truth: np.ndarray  # (cases,) class indices for classification; otherwise as `estimates`. A missing label is NaN
    weights: np.ndarray | None = None  # (cases,)
    positive: int = 1  # of two classes, the index of the one that is scored
    folds: np.ndarray | None = None  # (cases,), if the estimates are of several folds' models
    thresholded: np.ndarray | None = None  # decisions that take the place of the likeliest classes
    for_lower_end: bool = False  # of an interval: a metric then leaves out what flatters it on few cases

    @functools.cached_property
    def decisions(self) -> np.ndarray:
        return decisions(self.estimates, self.task) if self.thresholded is None else self.thresholded

    @property
    def width(self) -> int:
        return int(self.estimates.shape[1])

    @property
    def is_binary(self) -> bool:
        return self.task == "classification" and self.width == 2

    @property
    def own_weights(self) -> np.ndarray:
        return np.ones(len(self.truth)) if self.weights is None else self.weights

    @property
    def known(self) -> np.ndarray:
        """For several labels or values: which are not missing."""
        return ~np.isnan(self.truth)

    @property
    def true_decisions(self) -> np.ndarray:
        """The truth in the form of `decisions`. A soft label counts as the nearer of 0 and 1."""
        return (self.truth > 0.5).astype(np.int64) if self.task == "multilabel" else self.truth

    def sides(self, column: int | slice) -> tuple[np.ndarray, np.ndarray]:
        """Return which cases are positives of a class or label, and which negatives. A missing label is neither."""
        if self.task == "multilabel":
            return self.truth[:, column] > 0.5, self.truth[:, column] <= 0.5
        return self.truth == column, self.truth != column

    def ranks_within_folds(self, column: int) -> bool:
        """Whether every fold has both sides of a class, and so is ranked on its own.

        Each fold's model has a scale of its own, which biases a ranking of all rows at once (Forman and Scholz, 2010).
        """
        if self.folds is None:
            return False
        count = len(np.unique(self.folds))
        return all(len(np.unique(self.folds[side & (self.own_weights > 0)])) == count for side in self.sides(column))

    def rankings(self, column: int) -> list[tuple[Ranking, np.ndarray]]:
        """Return one class against the rest, with its cases' total weight: in each fold, or else in all at once."""
        if column not in self._rankings:
            folds = self.folds if self.folds is not None and self.ranks_within_folds(column) else np.zeros(1)
            positive, negative = self.sides(column)
            scores = np.ascontiguousarray(self.estimates[:, column])
            self._rankings[column] = []
            for fold in np.unique(folds):
                sides = [np.flatnonzero(side & (folds == fold)) for side in (positive, negative)]
                self._rankings[column].append((Ranking(scores, *sides), self.own_weights[np.concatenate(sides)].sum()))
        return self._rankings[column]

    def ranking_without_ties(self, column: int) -> Ranking:
        """Rank all cases at once, and those of equal scores in their own order."""
        if column not in self._rankings_without_ties:
            places = np.argsort(-self.estimates[:, column], kind="stable").argsort()
            self._rankings_without_ties[column] = Ranking(-1.0 * places, *map(np.flatnonzero, self.sides(column)))
        return self._rankings_without_ties[column]

    @functools.cached_property
    def _rankings(self) -> dict[int, list[tuple[Ranking, np.ndarray]]]:
        return {}

    @functools.cached_property
    def _rankings_without_ties(self) -> dict[int, Ranking]:
        return {}


def read(
    outputs: Any,
    targets: Any,
    task: Task,
    ignore_index: int,
    weights: np.ndarray | None = None,
    *,
    returns: str | None = None,
    class_axis: int | None = None,
    positive: int = 1,
) -> ScoredRows:
    """`weights` are of the rows. A row may hold many cases, such as pixels or tokens."""
    if np.shape(targets) == np.shape(outputs):  # a probability for each class
        targets = classes_first(targets, class_axis)
    values = estimates(classes_first(outputs, class_axis), task, returns)
    if isinstance(targets, np.ndarray) and task != "classification" and _are_paired(values, targets):
        values, truth = values.reshape(len(targets), -1), targets.reshape(len(targets), -1)
        return ScoredRows(task, values, _labels(truth, ignore_index) if task == "multilabel" else truth, weights)
    if isinstance(targets, np.ndarray) and task == "classification":
        truth = _class_indices(targets, values.shape, ignore_index)
        values = np.moveaxis(values, 1, -1).reshape(-1, values.shape[1])
        counts = truth != ignore_index
        if len(values) == len(truth) and truth[counts].max(initial=0) < values.shape[1]:
            each = None if weights is None else weights.repeat(len(truth) // len(weights))[counts]
            return ScoredRows(task, values[counts], truth[counts], each, positive)
    raise InputError(
        f"Outputs of shape {outputs.shape} cannot be scored as {task} against targets of shape "
        f"{getattr(targets, 'shape', '(not an array)')}. Check data.task, the model's last layer and "
        "model.class_axis. For outputs of another meaning, such as ordinal logits, set metrics to your own or to [].",
        "metrics",
    )


def _are_paired(values: np.ndarray, targets: np.ndarray) -> bool:
    is_flat = min(values.ndim, targets.ndim) <= 2
    return values.size == targets.size and (is_flat or values.squeeze().shape == targets.squeeze().shape)


def _labels(truth: np.ndarray, ignore_index: int) -> np.ndarray:
    truth = np.where(truth == ignore_index, np.nan, truth) if ignore_index not in (0, 1) else truth
    outside = (truth < 0) | (truth > 1)
    if outside.any():
        raise InputError(
            f"The targets hold {truth[outside][0]:g}, but the built-in metrics need labels from 0 to 1. "
            "Give NaN for a missing label, or set data.task.",
            "metrics",
        )
    return truth


def _class_indices(targets: np.ndarray, shape: tuple[int, ...], ignore_index: int) -> np.ndarray:
    if targets.shape == shape and shape[1] > 1:
        if not np.allclose(targets.sum(axis=1), 1, atol=1e-2):
            message = "The task is classification, but some rows' targets do not add up to 1."
            raise InputError(f"{message} If a row may have several labels, set data.task to multilabel.", "data.task")
        return targets.argmax(axis=1).reshape(-1)
    truth = targets.reshape(-1)
    if truth.dtype.kind == "f":
        truth = np.where(np.isnan(truth), ignore_index, truth)
        if shape[1] > 2 and (truth % 1).any():
            message = "The task is classification, but some targets are not whole numbers."
            raise InputError(f"{message} Give class indices, or set data.task.", "data.task")
        truth = truth.round()  # a soft target of two classes
    negative = (truth < 0) & (truth != ignore_index)
    if negative.any():
        raise InputError(
            f"The targets hold {truth[negative][0]:g}, but the built-in metrics need class indices from 0. "
            "Renumber them or, for rows that do not count, set loss.args.ignore_index.",
            "metrics",
        )
    return truth.astype(np.int64)

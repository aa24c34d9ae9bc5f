"""Figures that rank the rows, the areas under curves, for many weightings of the cases at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from parallel_trainer.inference.held_out import Predicted
from parallel_trainer.objectives import metrics
from parallel_trainer.objectives.counts import share
from parallel_trainer.training.fold.trial import Scoring

RANKED = ("roc_auc", "average_precision")


def ranked_titles(scoring: Scoring) -> list[str]:
    return [metric.title for metric, _ in scoring.metrics if metric.name in RANKED]


def ranks_within_folds(predicted: Predicted, column: int) -> bool:
    """Whether every fold has both sides of a class.

    Each fold's model has a scale of its own, which biases a ranking of all rows at once (Forman and Scholz, 2010).
    """
    folds = predicted.folds[predicted.case_rows]
    return all(len(np.unique(folds[side])) == len(np.unique(folds)) for side in _sides(predicted, column))


def has_pooled_ranking(passes: Sequence[Predicted]) -> bool:
    columns = range(passes[0].scored.estimates.shape[1] if passes[0].scored else 0)
    return not all(ranks_within_folds(own, column) for own in passes for column in columns)


def mean_over_folds(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Both are (folds, resamples). A fold counts by how much of it was drawn: a group drawn twice counts twice."""
    shares = shares * np.isfinite(values)
    return share((np.nan_to_num(values) * shares).sum(0), shares.sum(0))


def _sides(predicted: Predicted, column: int) -> tuple[np.ndarray, np.ndarray]:
    """Return which cases are positives, and which are negatives."""
    assert predicted.scored is not None
    known = metrics.known_in(predicted.scored, column) & (predicted.case_weights > 0)
    positive = metrics.positives(predicted.scored, column)
    return known & positive, known & ~positive


class Ranking:
    """One class against the rest, in each fold or else in all at once."""

    def __init__(self, predicted: Predicted, column: int) -> None:
        assert predicted.scored is not None
        folds = predicted.folds[predicted.case_rows] * ranks_within_folds(predicted, column)
        scores, sides = predicted.scored.estimates[:, column], _sides(predicted, column)
        self._tables: list[list[Any]] = []  # they add up each side at each distinct score, highest first
        for fold in np.unique(folds):
            cases = np.flatnonzero(folds == fold)
            places = np.unique(-scores[cases], return_inverse=True)[1]
            shape, own = (places.max() + 1, len(folds)), [side[cases] for side in sides]
            self._tables.append([sparse.csr_array((np.ones(at.sum()), (places[at], cases[at])), shape) for at in own])
        self._sizes = self._by_fold(predicted.case_weights[:, None])[2]

    def __call__(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the area under the ROC curve, and the average precision."""
        areas, precisions, sizes = self._by_fold(weights)
        return mean_over_folds(areas, share(sizes, self._sizes)), mean_over_folds(precisions, share(sizes, self._sizes))

    def _by_fold(self, weights: np.ndarray) -> np.ndarray:
        figures = np.full((3, len(self._tables), weights.shape[1]), np.nan)
        for at, tables in enumerate(self._tables):
            hits, alarms = (table @ weights for table in tables)
            found, raised = hits.cumsum(0), alarms.cumsum(0)
            area = share(np.einsum("ij,ij->j", alarms, found - hits / 2), found[-1] * raised[-1])
            precision = share(np.einsum("ij,ij->j", hits, found / (found + raised).clip(min=1e-300)), found[-1])
            area, precision = area.clip(max=1), precision.clip(max=1)  # which rounding can exceed
            figures[:, at] = area, np.where(np.isnan(area), np.nan, precision), found[-1] + raised[-1]
        return figures

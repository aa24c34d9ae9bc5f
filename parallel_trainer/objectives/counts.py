"""Weighted counts of right and wrong decisions: by class, or at every threshold of a ranking.

Weights are (weightings, cases), and each weighting is counted on its own. A ratio that is undefined is NaN.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from parallel_trainer.support.errors import InputError

ROUNDING = 1e-12  # what sums of weights that should cancel may leave, as a share

_BOUNDED_GOALS = ("sensitivity", "specificity", "precision")


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.full(np.broadcast(part, whole).shape, np.nan), where=whole > 1e-300)


def mean_of_defined(values: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
    """Average over the last axis, without the values that are NaN."""
    return share(np.nansum(values * weights, -1), np.nansum(np.isfinite(values) * weights, -1))


def weighted_sums(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Add up `values` (cases, …) under each weighting. Not by BLAS, whose rounding may depend on its threads."""
    if len(weights) == 1:  # in training. The order of einsum's additions follows the CPU
        return (np.moveaxis(values, 0, -1) * weights[0]).sum(axis=-1)[None]
    return np.einsum("wc,c...->w...", weights, values)


@dataclass(frozen=True)
class Counts:
    """One class against the rest. The arrays broadcast to (weightings, classes or labels or thresholds)."""

    hits: np.ndarray  # true positives
    alarms: np.ndarray  # false positives
    positives: np.ndarray
    negatives: np.ndarray
    arrivals: np.ndarray | int = 1  # of a ranking: how many positive cases first pass at each threshold

    @classmethod
    def by_class(cls, truth: np.ndarray, decisions: np.ndarray, classes: int, weights: np.ndarray) -> Self:
        """`truth` and `decisions` are class indices."""
        is_wrong = truth != decisions

        def right_and_wrong(indices: np.ndarray) -> list[np.ndarray]:
            keys = indices + classes * is_wrong
            return np.hsplit(np.array([np.bincount(keys, own, 2 * classes) for own in weights]), 2)

        (hits, misses), (_, alarms) = right_and_wrong(truth), right_and_wrong(decisions)
        positives = hits + misses
        return cls(hits, alarms, positives, positives.sum(1, keepdims=True) - positives)

    @classmethod
    def by_label(cls, positive: np.ndarray, negative: np.ndarray, decided: np.ndarray, weights: np.ndarray) -> Self:
        """All three are booleans of (cases, labels). A missing label is neither positive nor negative."""
        tables = positive & decided, negative & decided, positive, negative
        return cls(*(weighted_sums(weights, table.astype(np.float64)) for table in tables))

    @property
    def sensitivity(self) -> np.ndarray:
        return share(self.hits, self.positives)

    @property
    def specificity(self) -> np.ndarray:
        rest = 1 - share(self.alarms, self.negatives)
        return np.where(rest < ROUNDING, 0, rest)

    @property
    def precision(self) -> np.ndarray:
        return share(self.hits, self.hits + self.alarms)

    @property
    def precision_of_others(self) -> np.ndarray:
        """Of a ranking: the precision that each positive meets, without itself. It is 0 where no other case passes."""
        own = np.diff(self.hits, prepend=0) / np.maximum(self.arrivals, 1)
        others = self.hits + self.alarms - own
        return np.nan_to_num(share(self.hits - own, np.where(others > ROUNDING * own, others, 0)))

    @property
    def f1(self) -> np.ndarray:
        return share(2 * self.hits, self.hits + self.alarms + self.positives)


class Ranking:
    """Cases sorted once by their score, to be counted at every threshold under any weights.

    `positives` and `negatives` are the indices of the cases on each side. `thresholds` descend from infinity, at which
    no case is taken for a positive, through each distinct score.
    """

    def __init__(self, scores: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> None:
        if np.isnan(scores).any():  # these have no order, so all that follows from it is undefined
            positives = negatives = positives[:0]
        self._sides = [cases[np.argsort(-scores[cases], kind="stable")] for cases in (positives, negatives)]
        self.thresholds = np.r_[np.inf, np.unique(scores[np.concatenate(self._sides)])[::-1]]
        self._passing = [np.searchsorted(-scores[cases], -self.thresholds, "right") for cases in self._sides]

    def counts(self, weights: np.ndarray) -> Counts:
        totals = []
        for cases, passing in zip(self._sides, self._passing, strict=True):
            running = np.zeros((len(weights), 1 + len(cases)))
            np.cumsum(weights.take(cases, axis=1), axis=1, out=running[:, 1:])
            totals.append(running.take(passing, axis=1))
        hits, alarms = totals
        return Counts(hits, alarms, hits[:, -1:], alarms[:, -1:], np.diff(self._passing[0], prepend=0))


@dataclass(frozen=True)
class Goal:
    """What a threshold is chosen for: at least `level` of a metric; the best F1; or, without a metric, `level`."""

    metric: str | None
    level: float = math.nan

    @classmethod
    def parse(cls, given: str | float) -> Self:
        metric, equals, level = (word.strip() for word in str(given).lower().rpartition("="))
        if (equals, level) == ("", "f1"):
            return cls("f1")
        try:
            if (metric in _BOUNDED_GOALS or not equals) and 0 <= float(level) <= 1:
                return cls(metric or None, float(level))
        except ValueError:
            pass
        raise InputError(
            f'--threshold is "{given}". Give f1, a probability, or a goal from 0 to 1, as in sensitivity=0.9, '
            "specificity=0.9 or precision=0.9."
        )

    def __str__(self) -> str:
        return "the best f1" if self.metric == "f1" else f"a {self.metric or 'probability'} of {self.level:g} or more"

    def choose(self, scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
        """Return the highest threshold that gives the sensitivity, or the lowest that keeps the other goals."""
        if self.metric is None:
            return self.level
        ranking = Ranking(scores, *(np.flatnonzero(side & (weights > 0)) for side in (is_positive, ~is_positive)))
        counts = ranking.counts(weights[None].astype(np.float64))
        if not (counts.positives.item() and counts.negatives.item()):
            raise InputError("A threshold needs rows of both classes to be chosen on. Use fewer folds, or more data.")
        thresholds, reached = ranking.thresholds[1:], getattr(counts, self.metric)[0, 1:]
        if self.metric == "f1":
            return float(thresholds[reached.argmax()])
        meeting = thresholds[reached >= self.level - ROUNDING]
        if not len(meeting):
            raise InputError(f"No threshold gives {self}: the most is {reached.max():.3g}. Lower the goal.")
        return float(meeting[0 if self.metric == "sensitivity" else -1])

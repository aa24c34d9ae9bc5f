"""The built-in metrics, with scikit-learn's meanings. Training, `test`, `assess` and `compare` all call these.

Each is named in `METRIC_TRAITS` of config/built_in.py, and has one of two forms:

- A mean over rows takes `ScoredRows`, and returns a value for each case. Its caller weighs and averages them.
- Any other takes `Weighted`, and returns a value for each weighting. Training has one weighting. A resample of the
  bootstrap is only other weights, so `assess` scores many in one call.

A value that is undefined is NaN, but for the ratios that scikit-learn takes as 0. scikit-learn is not called: its input
checks cost more than a small model's epoch, and it would sort the same rows again for each resample.
"""

import functools
from collections.abc import Callable

import numpy as np

from parallel_trainer.objectives.counts import ROUNDING, Counts, mean_of_defined, share, weighted_sums
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.support import elementary
from parallel_trainer.support.errors import InputError


class Weighted:
    """Cases under one or more weightings, with what several metrics need of them.

    `draws` is how often each case is drawn, as (weightings, cases). It multiplies the cases' own weights.
    """

    def __init__(self, scored: ScoredRows, draws: np.ndarray | None = None) -> None:
        self.scored = scored
        self.weights = (np.ones((1, 1)) if draws is None else draws) * scored.own_weights
        self._is_resampled = draws is not None

    def mean(self, values: np.ndarray) -> np.ndarray:
        """From (cases, …) to (weightings, …)."""
        return share(weighted_sums(self.weights, values).T, self._totals).T

    @functools.cached_property
    def counts(self) -> Counts:
        """Of the decisions, for each class or label."""
        scored = self.scored
        if scored.task == "multilabel":
            return Counts.by_label(*scored.sides(slice(None)), scored.decisions == 1, self.weights)
        return Counts.by_class(scored.truth, scored.decisions, scored.width, self.weights)

    def overall(self, by_class: np.ndarray) -> np.ndarray:
        """Return the positive class's value if there are two, and otherwise the macro average.

        0 / 0 counts as 0, as in scikit-learn. But a resample that has no positive says nothing of them.
        """
        if not self.scored.is_binary:
            return self.macro(by_class)
        values, positives = (each[:, self.scored.positive] for each in (by_class, self.counts.positives))
        return np.where(np.isnan(values) & (positives == 0) & self._is_resampled, np.nan, np.nan_to_num(values))

    def macro(self, by_class: np.ndarray) -> np.ndarray:
        """Average over the classes that occur or are predicted, or over all labels that have a known value."""
        counts = self.counts
        occurs = counts.positives + (counts.negatives if self.scored.task == "multilabel" else counts.alarms) > 0
        return mean_of_defined(np.where(occurs, np.nan_to_num(by_class), np.nan))

    def area(self, under: Callable[[Counts], np.ndarray], column: int | None = None) -> np.ndarray:
        """Return the area under the curve of one class against the rest.

        That is the positive class if there are two, and otherwise the mean of all. Where folds are ranked apart, each
        counts by how much of it was drawn: a group that is drawn twice counts twice.
        """
        if column is None:
            columns = [self.scored.positive] if self.scored.is_binary else range(self.scored.width)
            return np.mean([self.area(under, own) for own in columns], axis=0)
        areas, drawn = [], []
        for ranking, weight in self.scored.rankings(column):
            curve = ranking.counts(self.weights)
            positives, negatives = curve.positives[:, 0], curve.negatives[:, 0]
            areas.append(np.where((positives > 0) & (negatives > 0), under(curve), np.nan))
            drawn.append(share(positives + negatives, weight))
        return mean_of_defined(np.transpose(areas), np.transpose(drawn)).clip(max=1)  # which rounding can exceed

    @functools.cached_property
    def _totals(self) -> np.ndarray:
        return self.weights.sum(1)


def accuracy(scored: ScoredRows) -> np.ndarray:
    """The share of rows that are right; for several labels, right in every label that is known."""
    right = scored.decisions == scored.true_decisions
    return right if right.ndim == 1 else (right | ~scored.known).all(axis=1)


def top_k_error(scored: ScoredRows, k: int = 5) -> np.ndarray:
    """The share of rows whose class is not among the `k` likeliest."""
    if type(k) is not int or k < 1:
        raise InputError(f"top_k_error has k = {k}. It must be a whole number of 1 or more.", "metrics")
    likeliest = np.argsort(scored.estimates, axis=1, kind="stable")[:, -k:]
    return (likeliest != scored.truth[:, None]).all(axis=1)


def brier(scored: ScoredRows) -> np.ndarray:
    """The squared error of the probabilities: of one of two classes, summed over more, or averaged over labels."""
    if scored.task == "multilabel":
        return _mean_over_labels(np.square(scored.estimates - scored.truth), scored)
    errors = np.square(scored.estimates - (scored.truth[:, None] == np.arange(scored.width)))
    return errors.sum(axis=1) / (2 if scored.is_binary else 1)


def log_loss(scored: ScoredRows) -> np.ndarray:
    """The mean negative log-likelihood, without class weights or smoothing."""
    truth, chances = scored.truth, scored.estimates
    if scored.task == "multilabel":
        return _mean_over_labels(-(truth * _log(chances) + (1 - truth) * _log(1 - chances)), scored)
    return -_log(np.take_along_axis(chances, truth[:, None], axis=1))[:, 0]


def mae(scored: ScoredRows) -> np.ndarray:
    errors = np.abs(scored.estimates - scored.truth)
    return errors.mean(axis=1) if scored.known.all() else np.where(scored.known, errors, 0).sum(1) / scored.known.sum(1)


def sensitivity(cases: Weighted) -> np.ndarray:
    return cases.overall(cases.counts.sensitivity)


def specificity(cases: Weighted) -> np.ndarray:
    by_class = cases.counts.specificity
    return by_class[:, cases.scored.positive] if cases.scored.is_binary else mean_of_defined(by_class)


def precision(cases: Weighted) -> np.ndarray:
    return cases.overall(cases.counts.precision)


def f1(cases: Weighted, average: str | None = None) -> np.ndarray:
    """By default, of the positive class if there are two, and otherwise the macro average."""
    counts = cases.counts
    match average:
        case None:
            return cases.overall(counts.f1)
        case "macro":
            return cases.macro(counts.f1)
        case "weighted":
            return mean_of_defined(counts.f1, counts.positives)
        case "micro":
            return Counts(
                *(each.sum(1) for each in (counts.hits, counts.alarms, counts.positives, counts.negatives))
            ).f1
    raise InputError(f'f1 has the average "{average}". Choose macro, micro or weighted.', "metrics")


def balanced_accuracy(cases: Weighted) -> np.ndarray:
    """The mean recall of the classes that occur."""
    return mean_of_defined(cases.counts.sensitivity)


def mcc(cases: Weighted) -> np.ndarray:
    """Matthews' correlation coefficient. It is 0 if all cases are, or are taken to be, of one class."""
    counts = cases.counts
    true, decided, total = counts.positives, counts.hits + counts.alarms, counts.positives.sum(1)
    covariance = counts.hits.sum(1) * total - (true * decided).sum(1)
    spreads = [(total**2 - np.square(side).sum(1)).clip(min=0) for side in (true, decided)]
    return np.where(np.minimum(*spreads) > ROUNDING * total**2, share(covariance, np.sqrt(np.multiply(*spreads))), 0)


def roc_auc(cases: Weighted) -> np.ndarray:
    return cases.area(under_roc_curve)


def under_roc_curve(curve: Counts) -> np.ndarray:
    """By trapezoids, so that ties count half."""
    twice = (np.diff(curve.alarms) * (curve.hits[:, 1:] + curve.hits[:, :-1])).sum(axis=1)
    return share(twice, 2 * (curve.positives * curve.negatives)[:, 0])


def average_precision(cases: Weighted) -> np.ndarray:
    """The mean of the precision at each positive; not interpolated."""
    return cases.area(lambda curve: _mean_over_hits(_precisions(cases, curve), curve))


def interpolated_map(cases: Weighted) -> np.ndarray:
    """Each precision is first raised to the highest at or after its rank. Labels with no positive are left out."""
    each = []
    for column in range(cases.scored.width):
        curve = cases.scored.ranking_without_ties(column).counts(cases.weights)
        each.append(_mean_over_hits(np.fmax.accumulate(_precisions(cases, curve)[:, ::-1], axis=1)[:, ::-1], curve))
    return mean_of_defined(np.transpose(each))


def rmse(cases: Weighted) -> np.ndarray:
    """For several targets, the mean of each one's."""
    return np.sqrt(_squared_error(cases)).mean(axis=1)


def r2(cases: Weighted) -> np.ndarray:
    """For several targets, the mean of each one's. Undefined where a target is constant."""
    truth = cases.scored.truth.astype(np.float64)
    heaviest = (cases.scored.known * cases.scored.own_weights[:, None]).argmax(axis=0)
    shifted = truth - truth[heaviest, np.arange(truth.shape[1])]  # so that a large mean does not swallow the variance
    square = _mean_of_known(cases, np.square(shifted))
    variance = square - np.square(_mean_of_known(cases, shifted))
    return (1 - share(_squared_error(cases), np.where(variance > ROUNDING * square, variance, 0))).mean(axis=1)


def _mean_over_labels(values: np.ndarray, scored: ScoredRows) -> np.ndarray:
    return np.nansum(values, axis=1) / scored.known.sum(axis=1).clip(min=1)


def _log(probabilities: np.ndarray) -> np.ndarray:
    return elementary.log(probabilities.clip(min=np.finfo(np.float64).eps))


def _precisions(cases: Weighted, curve: Counts) -> np.ndarray:
    """A positive counts in its own precision, so with few of them the average lies far above that of many."""
    return curve.precision_of_others if cases.scored.for_lower_end else curve.precision


def _mean_over_hits(values: np.ndarray, curve: Counts) -> np.ndarray:
    """Average a value at each threshold over the positives that first pass there."""
    return share(np.nansum(np.diff(curve.hits) * values[:, 1:], axis=1), curve.positives[:, 0])


def _squared_error(cases: Weighted) -> np.ndarray:
    return _mean_of_known(cases, np.square(cases.scored.estimates - cases.scored.truth))


def _mean_of_known(cases: Weighted, values: np.ndarray) -> np.ndarray:
    """Each target's mean leaves out the cases that lack it."""
    known = cases.scored.known
    return cases.mean(values) if known.all() else share(cases.mean(np.where(known, values, 0)), cases.mean(known * 1.0))

"""The built-in metrics, with scikit-learn's meanings. A figure that is undefined is NaN.

Those that are means give a value for each case, and are averaged by the caller. The common ones are
a line of NumPy, because scikit-learn's input checks cost more than a small model's epoch.
"""

import math
from collections.abc import Callable

import numpy as np

from parallel_trainer.objectives.counts import counts_of
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.support.errors import InputError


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


def balanced_accuracy(scored: ScoredRows) -> float:
    """The mean recall of the classes that occur."""
    weights = np.ones(len(scored.truth)) if scored.weights is None else scored.weights
    counts = np.bincount(scored.truth, weights)
    hits = np.bincount(scored.truth, weights * (scored.decisions == scored.truth))
    return float((hits[counts > 0] / counts[counts > 0]).mean())


def f1(scored: ScoredRows, average: str | None = None) -> float:
    """By default, of the positive class if there are two, and otherwise the macro average."""
    from sklearn.metrics import f1_score

    if average not in (None, "macro", "micro", "weighted"):
        raise InputError(f'f1 has the average "{average}". Choose macro, micro or weighted.', "metrics")
    average = average or ("binary" if scored.is_binary else "macro")
    options = {"average": average, "sample_weight": scored.weights, "zero_division": np.nan}
    if scored.task == "multilabel":  # a missing label becomes a true negative, which F1 does not count
        return float(f1_score(scored.true_decisions, scored.decisions * scored.known, **options))
    return float(
        f1_score(scored.truth, scored.decisions, pos_label=scored.positive if average == "binary" else 1, **options)
    )


def sensitivity(scored: ScoredRows) -> float:
    """The recall of the positive class if there are two, and otherwise the macro average."""
    return float((counts := counts_of(scored)).overall(counts.sensitivity)[0])


def specificity(scored: ScoredRows) -> float:
    return float((counts := counts_of(scored)).overall(counts.specificity)[0])


def precision(scored: ScoredRows) -> float:
    return float((counts := counts_of(scored)).overall(counts.precision)[0])


def mcc(scored: ScoredRows) -> float:
    """Matthews' correlation coefficient."""
    return float(counts_of(scored).mcc[0])


def brier(scored: ScoredRows) -> np.ndarray:
    """The squared error of the probabilities: of one of two classes, summed over more, or averaged over labels."""
    if scored.task == "multilabel":
        return np.nansum(np.square(scored.estimates - scored.truth), axis=1) / scored.known.sum(axis=1).clip(min=1)
    errors = np.square(scored.estimates - (scored.truth[:, None] == np.arange(scored.estimates.shape[1])))
    return errors.sum(axis=1) / (2 if scored.is_binary else 1)


def roc_auc(scored: ScoredRows) -> float:
    """Of the positive class if there are two, and otherwise the mean of each against the rest."""
    from sklearn.metrics import roc_auc_score

    return _against_the_rest(roc_auc_score, scored)


def average_precision(scored: ScoredRows) -> float:
    """Averaged as `roc_auc` is; not interpolated."""
    from sklearn.metrics import average_precision_score

    return _against_the_rest(average_precision_score, scored)


def interpolated_map(scored: ScoredRows) -> float:
    """Each precision is first raised to the highest at or after its rank. Labels with no positive are left out."""
    scores = []
    for column in range(scored.estimates.shape[1]):
        order = np.argsort(-scored.estimates[:, column], kind="stable")
        order = order[known_in(scored, column)[order]]
        order = order if scored.weights is None else order[scored.weights[order] > 0]
        weights = np.ones(len(order)) if scored.weights is None else scored.weights[order]
        if (hits := positives(scored, column)[order] * weights).any():
            precisions = np.maximum.accumulate((hits.cumsum() / weights.cumsum())[::-1])[::-1]
            scores.append(np.average(precisions, weights=hits))
    return float(np.mean(scores)) if scores else math.nan


def log_loss(scored: ScoredRows) -> np.ndarray:
    """The mean negative log-likelihood, without class weights or smoothing."""
    if scored.task == "multilabel":
        losses = -(scored.truth * _log(scored.estimates) + (1 - scored.truth) * _log(1 - scored.estimates))
        return np.nansum(losses, axis=1) / scored.known.sum(axis=1).clip(min=1)
    return -_log(np.take_along_axis(scored.estimates, scored.truth[:, None], axis=1)).mean(axis=1)


def rmse(scored: ScoredRows) -> float:
    """For several targets, the mean of each one's."""
    return float(np.sqrt(_mean(np.square(scored.estimates - scored.truth), scored)).mean())


def mae(scored: ScoredRows) -> np.ndarray:
    return np.abs(scored.estimates - scored.truth).mean(axis=1)


def r2(scored: ScoredRows) -> float:
    """For several targets, the mean of each one's. Undefined where a target is constant."""
    truth = scored.truth.astype(np.float64)
    if (truth == truth[0]).all(axis=0).any():
        return math.nan
    variance = _mean(np.square(truth - _mean(truth, scored)), scored)
    return float((1 - _mean(np.square(scored.estimates - truth), scored) / variance).mean())


def _mean(values: np.ndarray, scored: ScoredRows) -> np.ndarray:
    return np.average(values, axis=0, weights=scored.weights)


def positives(scored: ScoredRows, column: int) -> np.ndarray:
    return scored.truth[:, column] > 0.5 if scored.task == "multilabel" else scored.truth == column


def known_in(scored: ScoredRows, column: int) -> np.ndarray:
    return ~np.isnan(scored.truth[:, column]) if scored.task == "multilabel" else np.ones(len(scored.truth), bool)


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(min=np.finfo(np.float64).eps))


def _against_the_rest(score: Callable[..., float], scored: ScoredRows) -> float:
    columns = [scored.positive] if scored.is_binary else range(scored.estimates.shape[1])
    scores = []
    for column in columns:
        known = known_in(scored, column)
        positive, weights = positives(scored, column)[known], None if scored.weights is None else scored.weights[known]
        if positive.all() or not positive.any():
            return math.nan
        scores.append(score(positive, scored.estimates[known, column], sample_weight=weights))
    return float(np.mean(scores))

"""The built-in metrics, with scikit-learn's meanings. A figure that is undefined is NaN.

Those that are means give a value for each case, and are averaged by the caller. The common ones are
a line of NumPy, because scikit-learn's input checks cost more than a small model's epoch.
"""

import math
from collections.abc import Callable

import numpy as np

from parallel_trainer.errors import InputError
from parallel_trainer.objectives.readings import Reading


def accuracy(reading: Reading) -> np.ndarray:
    """The share of rows that are right; for several labels, right in every label."""
    right = reading.decisions == reading.truth
    return right if right.ndim == 1 else right.all(axis=1)


def top_k_error(reading: Reading, k: int = 5) -> np.ndarray:
    """The share of rows whose class is not among the `k` likeliest."""
    if type(k) is not int or k < 1:
        raise InputError(f"top_k_error has k = {k}. It must be a whole number of 1 or more.", "metrics")
    likeliest = np.argsort(reading.estimates, axis=1, kind="stable")[:, -k:]
    return (likeliest != reading.truth[:, None]).all(axis=1)


def balanced_accuracy(reading: Reading) -> float:
    """The mean recall of the classes that occur."""
    weights = np.ones(len(reading.truth)) if reading.weights is None else reading.weights
    counts = np.bincount(reading.truth, weights)
    hits = np.bincount(reading.truth, weights * (reading.decisions == reading.truth))
    return float((hits[counts > 0] / counts[counts > 0]).mean())


def f1(reading: Reading, average: str | None = None) -> float:
    """By default, of the second class if there are two, and otherwise the macro average."""
    from sklearn.metrics import f1_score

    if average not in (None, "macro", "micro", "weighted"):
        raise InputError(f'f1 has the average "{average}". Choose macro, micro or weighted.', "metrics")
    average = average or ("binary" if _is_binary(reading) else "macro")
    options = {"average": average, "sample_weight": reading.weights, "zero_division": np.nan}
    return float(f1_score(reading.truth, reading.decisions, **options))


def roc_auc(reading: Reading) -> float:
    """Of the second class if there are two, and otherwise the mean of each against the rest."""
    from sklearn.metrics import roc_auc_score

    return _against_the_rest(roc_auc_score, reading)


def average_precision(reading: Reading) -> float:
    """Averaged as `roc_auc` is; not interpolated."""
    from sklearn.metrics import average_precision_score

    return _against_the_rest(average_precision_score, reading)


def interpolated_map(reading: Reading) -> float:
    """Each precision is first raised to the highest at or after its rank. Labels with no positive are left out."""
    scores = []
    for column in range(reading.estimates.shape[1]):
        order = np.argsort(-reading.estimates[:, column], kind="stable")
        order = order if reading.weights is None else order[reading.weights[order] > 0]
        weights = np.ones(len(order)) if reading.weights is None else reading.weights[order]
        if (hits := _positives(reading, column)[order] * weights).any():
            precisions = np.maximum.accumulate((hits.cumsum() / weights.cumsum())[::-1])[::-1]
            scores.append(np.average(precisions, weights=hits))
    return float(np.mean(scores)) if scores else math.nan


def log_loss(reading: Reading) -> np.ndarray:
    """The mean negative log-likelihood, without class weights or smoothing."""
    if reading.task == "multilabel":
        likelihoods = np.where(reading.truth == 1, reading.estimates, 1 - reading.estimates)
    else:
        likelihoods = np.take_along_axis(reading.estimates, reading.truth[:, None], axis=1)
    return -np.log(likelihoods.clip(min=np.finfo(np.float64).eps)).mean(axis=1)


def rmse(reading: Reading) -> float:
    """For several targets, the mean of each one's."""
    return float(np.sqrt(_mean(np.square(reading.estimates - reading.truth), reading)).mean())


def mae(reading: Reading) -> np.ndarray:
    return np.abs(reading.estimates - reading.truth).mean(axis=1)


def r2(reading: Reading) -> float:
    """For several targets, the mean of each one's. Undefined where a target is constant."""
    truth = reading.truth.astype(np.float64)
    if (truth == truth[0]).all(axis=0).any():
        return math.nan
    variance = _mean(np.square(truth - _mean(truth, reading)), reading)
    return float((1 - _mean(np.square(reading.estimates - truth), reading) / variance).mean())


def _mean(values: np.ndarray, reading: Reading) -> np.ndarray:
    return np.average(values, axis=0, weights=reading.weights)


def _positives(reading: Reading, column: int) -> np.ndarray:
    return reading.truth[:, column] == 1 if reading.task == "multilabel" else reading.truth == column


def _is_binary(reading: Reading) -> bool:
    return reading.task == "classification" and reading.estimates.shape[1] == 2


def _against_the_rest(score: Callable[..., float], reading: Reading) -> float:
    columns = [1] if _is_binary(reading) else range(reading.estimates.shape[1])
    scores = []
    for column in columns:
        positive = _positives(reading, column)
        if positive.all() or not positive.any():
            return math.nan
        scores.append(score(positive, reading.estimates[:, column], sample_weight=reading.weights))
    return float(np.mean(scores))

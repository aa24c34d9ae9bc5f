"""The built-in metrics, with scikit-learn's meanings. A figure that is undefined is NaN.

The common ones are a line of NumPy, because scikit-learn's input checks cost more than a small model's epoch.
"""

import math
from collections.abc import Callable

import numpy as np

from parallel_trainer.errors import InputError
from parallel_trainer.objectives.readings import Reading


def accuracy(reading: Reading) -> float:
    """The share of rows that are right; for several labels, right in every label."""
    right = reading.decisions == reading.truth
    return float(right.reshape(len(right), -1).all(axis=1).mean())


def top_k_error(reading: Reading, k: int = 5) -> float:
    """The share of rows whose class is not among the `k` likeliest."""
    if type(k) is not int or k < 1:
        raise InputError(f"top_k_error has k = {k}. It must be a whole number of 1 or more.", "metrics")
    likeliest = np.argsort(reading.estimates, axis=1, kind="stable")[:, -k:]
    return float((likeliest != reading.truth[:, None]).all(axis=1).mean())


def balanced_accuracy(reading: Reading) -> float:
    """The mean recall of the classes that occur."""
    counts = np.bincount(reading.truth)
    hits = np.bincount(reading.truth, weights=reading.decisions == reading.truth)
    return float((hits[counts > 0] / counts[counts > 0]).mean())


def f1(reading: Reading, average: str | None = None) -> float:
    """By default, of the second class if there are two, and otherwise the macro average."""
    from sklearn.metrics import f1_score

    if average not in (None, "macro", "micro", "weighted"):
        raise InputError(f'f1 has the average "{average}". Choose macro, micro or weighted.', "metrics")
    average = average or ("binary" if _is_binary(reading) else "macro")
    return float(f1_score(reading.truth, reading.decisions, average=average, zero_division=np.nan))


def roc_auc(reading: Reading) -> float:
    """Of the second class if there are two, and otherwise the mean of each against the rest."""
    from sklearn.metrics import roc_auc_score

    return _against_the_rest(roc_auc_score, reading)


def average_precision(reading: Reading) -> float:
    """Averaged as `roc_auc` is; not interpolated."""
    from sklearn.metrics import average_precision_score

    return _against_the_rest(average_precision_score, reading)


def log_loss(reading: Reading) -> float:
    """The mean negative log-likelihood, without class weights or smoothing."""
    if reading.task == "multilabel":
        likelihoods = np.where(reading.truth == 1, reading.estimates, 1 - reading.estimates)
    else:
        likelihoods = np.take_along_axis(reading.estimates, reading.truth[:, None], axis=1)
    return float(-np.log(likelihoods.clip(min=np.finfo(np.float64).eps)).mean())


def rmse(reading: Reading) -> float:
    """For several targets, the mean of each one's."""
    return float(np.sqrt(np.square(reading.estimates - reading.truth).mean(axis=0)).mean())


def mae(reading: Reading) -> float:
    return float(np.abs(reading.estimates - reading.truth).mean())


def r2(reading: Reading) -> float:
    """For several targets, the mean of each one's. Undefined where a target is constant."""
    truth = reading.truth.astype(np.float64)
    if (truth == truth[0]).all(axis=0).any():
        return math.nan
    return float((1 - np.square(reading.estimates - truth).mean(axis=0) / truth.var(axis=0)).mean())


def _is_binary(reading: Reading) -> bool:
    return reading.task == "classification" and reading.estimates.shape[1] == 2


def _against_the_rest(score: Callable[[np.ndarray, np.ndarray], float], reading: Reading) -> float:
    columns = [1] if _is_binary(reading) else range(reading.estimates.shape[1])
    scores = []
    for column in columns:
        positive = reading.truth[:, column] == 1 if reading.task == "multilabel" else reading.truth == column
        if positive.all() or not positive.any():
            return math.nan
        scores.append(score(positive, reading.estimates[:, column]))
    return float(np.mean(scores))

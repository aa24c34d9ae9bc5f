"""The test of a difference between two models that were scored on the same folds."""

import math
import statistics
from collections.abc import Sequence

from scipy import stats

from parallel_trainer.data.folds import FoldId, Splits

LEVEL = 0.05


def corrected_t_test(
    differences: Sequence[float], test_to_train: float
) -> tuple[float, tuple[float, float] | None, float | None, float | None]:
    """Return the mean, its 95% interval, t and p (Nadeau and Bengio, 2003).

    Folds share training rows, so their differences are correlated, and the variance of the mean is taken as
    (1/k + held-out rows / training rows) · s², not s²/k.
    """
    count, mean = len(differences), statistics.fmean(differences)
    error = math.sqrt((1 / count + test_to_train) * statistics.variance(differences)) if count > 1 else 0.0
    if error <= 1e-12 * abs(mean):  # no spread to judge the difference by
        return mean, None, None, None
    margin = float(stats.t.ppf(1 - LEVEL / 2, count - 1)) * error
    return (mean, (mean - margin, mean + margin), mean / error, float(2 * stats.t.sf(abs(mean / error), count - 1)))


def held_out_share(splits: Splits, folds: Sequence[int]) -> float:
    """Return the folds' held-out rows for each training row."""
    sizes = [splits.folds[FoldId(fold)] for fold in folds]
    return sum(len(rows.held_out) for rows in sizes) / sum(len(rows.train) + len(rows.inner) for rows in sizes)

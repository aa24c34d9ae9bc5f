"""`compare`: is the difference between two runs, or two trials, more than noise?"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import stats

from parallel_trainer.data.splitting.folds import FoldId, Splits
from parallel_trainer.errors import InputError
from parallel_trainer.interface.requests import TrialChoice
from parallel_trainer.interface.results import Comparison, FoldResult, Side
from parallel_trainer.storage.array_files import read_arrays
from parallel_trainer.storage.best import chosen_trial, pooled_with
from parallel_trainer.storage.fold_result import folder_of
from parallel_trainer.storage.folder import RunFolder
from parallel_trainer.storage.run_length import common_epochs, stored_results
from parallel_trainer.storage.summary import seed_groups, settings_without_seed, std_of
from parallel_trainer.text import counted, suggest

_LEVEL = 0.05
_FEW_FOLDS = 5


@dataclass(frozen=True)
class _RunScores:
    run: RunFolder
    results: dict[int, dict[int, FoldResult]]  # by trial, then by fold; finished folds only

    @property
    def folds(self) -> set[int]:
        return set.intersection(*map(set, self.results.values()))

    def side(self, metric: str, folds: Sequence[int]) -> Side:
        scores = [[_figure(by_fold[fold], metric, self.run) for fold in folds] for by_fold in self.results.values()]
        by_fold = [statistics.fmean(column) for column in zip(*scores, strict=True)]
        trials, spread = list(self.results), std_of([statistics.fmean(row) for row in scores])
        return Side(
            self.run.path,
            trials,
            settings_without_seed(self.run, trials[0]),
            by_fold,
            statistics.fmean(by_fold),
            spread,
        )


def compare_runs(
    run_a: Path, run_b: Path, trial_a: TrialChoice, trial_b: TrialChoice, metric: str | None
) -> Comparison:
    first, second = _run_scores(run_a, trial_a), _run_scores(run_b, trial_b)
    splits, folds = first.run.splits(), sorted(first.folds & second.folds)
    if not folds:
        raise InputError("The two sides have no finished fold in common. Run sweep on both first.")
    _check_same_folds(first, second, splits, folds[0])
    config = first.run.config(next(iter(first.results)))
    metric = metric or config.evaluation.rank_by or "loss"
    a, b = first.side(metric, folds), second.side(metric, folds)
    sizes = [splits.folds[FoldId(fold)] for fold in folds]
    ratio = sum(len(rows.held_out) for rows in sizes) / sum(len(rows.train) + len(rows.inner) for rows in sizes)
    difference, interval, t, p = corrected_t_test([y - x for x, y in zip(a.scores, b.scores, strict=True)], ratio)
    higher = config.higher_is_better(metric)
    cautions = _cautions([first, second], [a, b], metric, len(folds), splits.count, difference)
    return Comparison(
        metric, higher, folds, a, b, difference, interval, t, p, _verdict(difference, p, higher), cautions
    )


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
    margin = float(stats.t.ppf(1 - _LEVEL / 2, count - 1)) * error
    return (mean, (mean - margin, mean + margin), mean / error, float(2 * stats.t.sf(abs(mean / error), count - 1)))


def _run_scores(path: Path, trial: TrialChoice) -> _RunScores:
    run = RunFolder.open(path)
    groups = seed_groups(run, run.trial_numbers)
    if trial is None and len(groups) > 1:
        count = len(run.trial_numbers)
        raise InputError(f"{path} has {count} trials. Pick the two to compare with --trial A --trial B.")
    number = chosen_trial(run, 1 if trial is None else trial)
    results: dict[int, dict[int, FoldResult]] = {member: {} for member in pooled_with(run, number)}
    for result in stored_results(run, list(results)):
        if result.status == "finished" and result.fold != "all" and not result.nested_fold:
            results[result.trial][result.fold] = result
    return _RunScores(run, results)


def _figure(result: FoldResult, metric: str, run: RunFolder) -> float:
    figures = result.metrics or {}
    if metric not in figures:
        raise InputError(f'{run.path} has no figure "{metric}". Pick one with --metric. {suggest(metric, figures)}')
    if (figure := figures[metric]) is None:
        raise InputError(f"{metric} is undefined in fold {result.fold} of {run.path}. Pick another with --metric.")
    return figure


def _check_same_folds(first: _RunScores, second: _RunScores, splits: Splits, fold: int) -> None:
    def sides(of: Splits) -> list[np.ndarray]:
        outer = [of.folds[FoldId(number)] for number in range(1, of.count + 1)]
        return [side for rows in outer for side in (rows.held_out, np.union1d(rows.train, rows.inner))]

    names = f"{first.run.path} and {second.run.path}"
    mine, theirs = sides(splits), sides(second.run.splits())
    if len(mine) != len(theirs) or not all(map(np.array_equal, mine, theirs)):
        raise InputError(
            f"{names} have different folds, so they cannot be paired. Give both the same data and `split`."
        )
    a, b = (
        read_arrays(folder_of(next(iter(e.results.values()))[fold]).predictions).get("targets") for e in (first, second)
    )
    if (
        isinstance(a, np.ndarray)
        and isinstance(b, np.ndarray)
        and a.size == b.size
        and not np.allclose(a.ravel(), b.ravel())
    ):
        raise InputError(f"{names} have different targets in the same rows, so they cannot be paired.")


def _verdict(difference: float, p: float | None, higher_is_better: bool | None) -> str:
    if p is None:
        return "No test is possible: the difference does not vary between folds."
    if p >= _LEVEL:
        return "The difference is within the noise."
    if higher_is_better is None:
        return f"{'B' if difference > 0 else 'A'} is higher, by more than noise."
    return f"{'B' if (difference > 0) == higher_is_better else 'A'} is better, by more than noise."


def _cautions(
    runs: list[_RunScores], sides: list[Side], metric: str, used: int, total: int, difference: float
) -> list[str]:
    cautions = []
    if any(side.seed_std is None for side in sides):
        cautions.append(
            "The evidence is thin: one fixed seed can make noise look like progress. "
            "Sweep both sides with `grid: {seed: [1, 2, 3]}`."
        )
    if any(side.seed_std is not None and side.seed_std >= abs(difference) for side in sides):
        cautions.append("The evidence is thin: the difference is no larger than the spread between seeds.")
    if used < _FEW_FOLDS:
        cautions.append(f"The evidence is thin: {counted(used, 'fold')}. Raise split.folds or split.repeats.")
    if used < total:
        cautions.append(f"Only {used} of {total} folds are finished on both sides; the others are left out.")
    lengths = [common_epochs(run.run, list(run.results)) for run in runs]
    if runs[0].run.path == runs[1].run.path and lengths[0] != lengths[1]:
        cautions.append(f"train.epochs is {lengths[0]} for A, and {lengths[1]} for B.")
    if any(r.optimistic for run in runs for by_fold in run.results.values() for r in by_fold.values()):
        cautions.append("The held-out folds chose the epoch, so the scores are optimistic. Set split.inner.")
    if metric.startswith("loss") and len({repr(e.run.config(next(iter(e.results))).loss) for e in runs}) > 1:
        cautions.append("The two sides use different losses. Compare them by a metric.")
    return cautions

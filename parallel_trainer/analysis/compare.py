"""`compare`: is the difference between two models, scored on the same folds, more than noise?"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import stats

from parallel_trainer.analysis.other_predictions import other_predictions
from parallel_trainer.analysis.subject import Subject
from parallel_trainer.data.folds import FoldId, Splits
from parallel_trainer.interface.requests import ModelRequest, TrialChoice
from parallel_trainer.interface.results import Comparison, FoldResult, Side
from parallel_trainer.storage.files.arrays import read_arrays
from parallel_trainer.storage.results.ensemble import Chosen, held_out_folds
from parallel_trainer.storage.results.folds import common_epochs, folder_of, stored_results
from parallel_trainer.storage.results.pooling import needs_every_class
from parallel_trainer.storage.results.summary import (
    chosen_trial,
    nested_choices,
    pooled_with,
    seed_groups,
    settings_without_seed,
    std_of,
    summarise_folder,
)
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, suggest

_LEVEL = 0.05
_FEW_FOLDS = 5


@dataclass(frozen=True)
class _RunScores:
    run: RunFolder
    results: dict[int, dict[int, FoldResult]]  # by seed, then by fold; finished folds only
    is_nested: bool = False  # each fold is of the trial that its nested folds chose
    rivals: int = 0  # if it is a winner that these same folds chose: among how many
    ensemble: list[int] | None = None  # its trials. `results` are then those of the first

    @property
    def folds(self) -> set[int]:
        return set.intersection(*map(set, self.results.values()))

    @property
    def trials(self) -> list[int]:
        return sorted({fold.trial for own in self.results.values() for fold in own.values()}) or list(self.results)

    def side(self, metric: str, folds: Sequence[int]) -> Side:
        if self.ensemble:
            subject = Subject(
                ModelRequest(self.run.path, trial="ensemble", runs_foreign_code=False), metric, lambda _: None
            )
            values = subject.by_fold(subject.passes, metric)
            if not all(math.isfinite(values[fold]) for fold in folds):
                raise InputError(f"{metric} is undefined in some folds. Pick another with --metric.")
            return self.side_of([[values[fold] for fold in folds]])
        scores = [[_value(by_fold[fold], metric, self.run) for fold in folds] for by_fold in self.results.values()]
        return self.side_of(scores)

    def side_of(self, scores: list[list[float]]) -> Side:
        """`scores` are by seed, and then by fold."""
        by_fold = [statistics.fmean(column) for column in zip(*scores, strict=True)]
        settings = {} if self.is_nested else settings_without_seed(self.run, self.trials[0])
        spread = std_of([statistics.fmean(row) for row in scores])
        mean = statistics.fmean(by_fold)
        if self.ensemble:
            return Side(self.run.path, self.ensemble, {"trial": "ensemble"}, by_fold, mean, None)
        return Side(self.run.path, self.trials, settings, by_fold, mean, spread, self.is_nested, bool(self.rivals))


def compare_runs(
    run_a: Path, run_b: Path, trial_a: TrialChoice, trial_b: TrialChoice, metric: str | None
) -> Comparison:
    """One of the two may be a table of another tool's predictions."""
    if run_a.is_file() or run_b.is_file():
        return _with_a_table(run_a, run_b, trial_b if run_a.is_file() else trial_a, metric)
    is_one_run = run_a.resolve() == run_b.resolve()
    first, second = _run_scores(run_a, trial_a, is_one_run), _run_scores(run_b, trial_b, is_one_run)
    splits, folds = first.run.splits(), sorted(first.folds & second.folds)
    if not folds:
        raise InputError("The two sides have no finished fold in common. Run sweep on both first.")
    _check_same_folds(first, second, splits, folds[0])
    config = first.run.config(first.trials[0])
    metric = metric or config.evaluation.rank_by or "loss"
    sides = [first.side(metric, folds), second.side(metric, folds)]
    return _comparison([first, second], sides, metric, config.higher_is_better(metric), folds, splits)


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


def held_out_share(splits: Splits, folds: Sequence[int]) -> float:
    """Return the folds' held-out rows for each training row."""
    sizes = [splits.rows(FoldId(fold), with_inner=False) for fold in folds]
    return sum(len(rows.held_out) for rows in sizes) / sum(len(rows.train) for rows in sizes)


def _with_a_table(run_a: Path, run_b: Path, trial: TrialChoice, metric: str | None) -> Comparison:
    run, table = (run_b, run_a) if run_a.is_file() else (run_a, run_b)
    scores = _run_scores(run, trial, is_one_run=False)
    subject = Subject(ModelRequest(run, trial=trial, runs_foreign_code=False), metric, lambda message: None)
    metric, folds = subject.metric, sorted(scores.folds)
    if not subject.scoring_of([metric], subject.scoring_of_others).metrics:
        raise InputError(f"{metric} takes this model's own outputs. Pick a built-in metric with --metric.")
    passes, assumed = other_predictions(table, subject, metric)
    each = (
        [subject.passes] if scores.ensemble else [subject.read(list(own.values())) for own in scores.results.values()]
    )
    by_seed = [subject.by_fold(own, metric) for own in each]
    *ours, theirs = [
        [own[fold] for fold in folds] for own in (*by_seed, subject.by_fold(passes, metric, subject.scoring_of_others))
    ]
    if not np.isfinite([*ours, theirs]).all():
        raise InputError(f"{metric} is undefined in some folds. Pick another with --metric.")
    sides = [scores.side_of(ours), Side(table, [], {}, theirs, statistics.fmean(theirs), None)]
    sides = sides[::-1] if table is run_a else sides
    found = _comparison([scores], sides, metric, subject.higher_is_better(metric), folds, subject.splits)
    return replace(found, cautions=[*found.cautions, *assumed])


def _comparison(
    runs: list[_RunScores], sides: list[Side], metric: str, higher: bool | None, folds: list[int], splits: Splits
) -> Comparison:
    (a, b), share = sides, held_out_share(splits, folds)
    difference, interval, t, p = corrected_t_test([y - x for x, y in zip(a.scores, b.scores, strict=True)], share)
    cautions = _cautions(runs, [side for side in sides if side.trials], metric, len(folds), splits.count, difference)
    return Comparison(
        metric, higher, folds, a, b, difference, interval, t, p, _verdict(sides, difference, p, higher), cautions
    )


def _run_scores(path: Path, trial: TrialChoice, is_one_run: bool) -> _RunScores:
    """A search counts by its nested score, unless a trial is named by its number. Without one, its winner is marked."""
    run = RunFolder.open(path)
    if trial == "ensemble":
        trials = list(Chosen(run, trial).members)
        return _RunScores(
            run, {trials[0]: {int(own.fold): own for own in held_out_folds(run, trials[:1])}}, ensemble=trials
        )
    is_search = len(seed_groups(run, run.trial_numbers)) > 1
    if trial is None and is_search and is_one_run:
        count = len(run.trial_numbers)
        raise InputError(f"{path} has {count} trials. Pick the two to compare with --trial A --trial B.")
    summary = summarise_folder(run) if is_search else None
    results: dict[int, dict[int, FoldResult]] = {}
    if summary and summary.nested and summary.nested.mean is not None and trial in (None, "best"):
        for seed, result in nested_choices(summary):
            results.setdefault(seed, {})[int(result.fold)] = result
        return _RunScores(run, results, is_nested=True)
    number = chosen_trial(run, ("best" if is_search else 1) if trial is None else trial)
    results = {member: {} for member in pooled_with(run, number)}
    for result in stored_results(run, list(results)):
        if result.status == "finished" and result.fold != "all" and not result.nested_fold:
            results[result.trial][result.fold] = result
    ranking = summary.ranking if summary else []
    is_winner = len(ranking) > 1 and number in ranking[0].trials and (trial == "best" or not is_one_run)
    return _RunScores(run, results, rivals=len(ranking) if is_winner else 0)


def _value(result: FoldResult, metric: str, run: RunFolder) -> float:
    values = result.metrics or {}
    if metric not in values:
        raise InputError(f'{run.path} has no metric "{metric}". Pick one with --metric. {suggest(metric, values)}')
    value = values[metric]
    if value is None:
        raise InputError(f"{metric} is undefined in fold {result.fold} of {run.path}. Pick another with --metric.")
    if result.lacks_a_class and needs_every_class(run.config(result.trial), metric):
        raise InputError(
            f"Fold {result.fold} of {run.path} lacks a class, which {metric} needs. Pick another with --metric."
        )
    return value


def _check_same_folds(first: _RunScores, second: _RunScores, splits: Splits, fold: int) -> None:
    def sides(of: Splits) -> list[np.ndarray]:
        outer = [of.rows(FoldId(number), with_inner=False) for number in range(1, of.count + 1)]
        return [side for rows in outer for side in (rows.held_out, rows.train)]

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
        and not np.allclose(a.ravel(), b.ravel(), equal_nan=True)
    ):
        raise InputError(f"{names} have different targets in the same rows, so they cannot be paired.")


def _verdict(sides: list[Side], difference: float, p: float | None, higher_is_better: bool | None) -> str:
    if p is None:
        return "No test is possible: the difference does not vary between folds."
    if p >= _LEVEL:
        return "The difference is within the noise."
    if higher_is_better is None:
        return f"{'B' if difference > 0 else 'A'} is higher, by more than noise."
    ahead = int((difference > 0) == higher_is_better)
    if sides[ahead].optimistic:
        return f"{'AB'[ahead]} is ahead, but its score is optimistic, so this does not show that it is better."
    return f"{'AB'[ahead]} is better, by more than noise."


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
    lengths = [common_epochs(run.run, run.trials) for run in runs]
    if runs[0].run.path == runs[-1].run.path and lengths[0] != lengths[-1]:
        cautions.append(f"train.epochs is {lengths[0]} for A, and {lengths[1]} for B.")
    if any(r.optimistic for run in runs for by_fold in run.results.values() for r in by_fold.values()):
        cautions.append("The held-out folds chose the epoch, so the scores are optimistic. Remove split.inner: 0.")
    if metric.startswith("loss") and len({repr(e.run.config(e.trials[0]).loss) for e in runs}) > 1:
        cautions.append("The two sides use different losses. Compare them by a metric.")
    for own in runs:
        if own.rivals:
            cautions.append(
                f"These folds chose the winner of {own.run.path} among {own.rivals} trials, so its score is "
                "optimistic. split.nested gives an unbiased one, and `assess` a corrected one."
            )
    return cautions

"""From folds to trials, from trials to a ranking, and from nested folds to an unbiased score."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from parallel_trainer.interface.results import Candidate, Figures, FoldResult, NestedScore, RunResult, TrialResult
from parallel_trainer.storage.atomic import write_json
from parallel_trainer.storage.folder import RunFolder
from parallel_trainer.storage.kept_warnings import read_warnings
from parallel_trainer.storage.run_length import mixed_lengths_note, stored_results


def mean_of(values: Sequence[float | None]) -> float | None:
    """None if any value is: a failed fold or an undefined figure is never averaged away."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known and len(known) == len(values) else None


def std_of(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.stdev(known) if len(values) == len(known) > 1 else None


def seed_groups(run: RunFolder, trials: Iterable[int]) -> list[list[int]]:
    """Group the trials that differ in nothing but their seed."""
    groups: dict[str, list[int]] = {}
    for trial in trials:
        groups.setdefault(json.dumps(settings_without_seed(run, trial), sort_keys=True), []).append(trial)
    return list(groups.values())


def settings_without_seed(run: RunFolder, trial: int) -> dict[str, Any]:
    return {key: value for key, value in run.settings(trial).items() if key != "seed"}


def summarise(run: RunFolder, results: Sequence[FoldResult]) -> RunResult:
    outer = [result for result in results if result.nested_fold is None]
    nested = [result for result in results if result.nested_fold is not None]
    by_trial: dict[int, list[FoldResult]] = {}
    for result in outer:
        by_trial.setdefault(result.trial, []).append(result)
    trials = [_trial(number, run.settings(number), folds) for number, folds in by_trial.items()]
    summary = RunResult(run.path, outer, trials, nested_folds=nested, warnings=read_warnings(run))
    if len(trials) < 2 and not nested:
        return summary
    ranking = _Ranking(run, list(by_trial), results)
    return replace(summary, ranking=ranking.ranking(), nested=ranking.nested_score() if nested else None)


def summarise_folder(run: RunFolder) -> RunResult:
    """Sum up every fold that has been started, by whichever command."""
    summary = summarise(run, stored_results(run, run.trial_numbers))
    return replace(summary, warnings=[*summary.warnings, *filter(None, [mixed_lengths_note(run)])])


def write_summary(run: RunFolder) -> None:
    """Write summary.json, with paths relative to the folder."""

    def relative(folds: list[FoldResult]) -> list[FoldResult]:
        return [
            replace(
                f,
                weights=f.weights and f.weights.relative_to(run.path),
                predictions=f.predictions and f.predictions.relative_to(run.path),
            )
            for f in folds
        ]

    summary = summarise_folder(run)
    summary = replace(summary, run=Path(), folds=relative(summary.folds), nested_folds=relative(summary.nested_folds))
    write_json(run.path / "summary.json", summary.to_dict())


def _trial(number: int, settings: dict[str, Any], folds: list[FoldResult]) -> TrialResult:
    def over_folds(each: list[Figures | None]) -> tuple[Figures, Figures]:
        names = dict.fromkeys(name for figures in each for name in figures or {})
        columns = {name: [(figures or {}).get(name) for figures in each] for name in names}
        return {n: mean_of(values) for n, values in columns.items()}, {
            n: std_of(values) for n, values in columns.items()
        }

    folds = [fold for fold in folds if fold.fold != "all"] or folds
    test_mean, test_std = over_folds([fold.test_metrics for fold in folds])
    return TrialResult(
        number, settings, *over_folds([fold.metrics for fold in folds]), test_mean or None, test_std or None
    )


class _Ranking:
    """Compares candidates by held-out figures alone: the test set never chooses."""

    def __init__(self, run: RunFolder, trials: list[int], results: Sequence[FoldResult]) -> None:
        config = run.config(1)
        self._run = run
        self._metric = config.evaluation.rank_by or "loss"
        self._sign = -1 if config.higher_is_better(self._metric) else 1
        self._groups = seed_groups(run, trials)
        self._nested_folds = range(1, (config.split.nested or 0) + 1)
        self._scores = {(r.trial, r.fold, r.nested_fold): (r.metrics or {}).get(self._metric) for r in results}
        self._folds = sorted({result.fold for result in results if result.fold != "all"})

    def ranking(self) -> list[Candidate]:
        candidates = []
        for trials in self._groups:
            by_fold = [self._mean(trials, [fold]) for fold in self._folds]
            by_seed = [self._mean([trial], self._folds) for trial in trials]
            settings = settings_without_seed(self._run, trials[0])
            candidates.append(
                Candidate(None, trials, settings, self._metric, mean_of(by_fold), std_of(by_fold), std_of(by_seed))
            )
        candidates.sort(key=lambda candidate: (candidate.mean is None, self._sign * (candidate.mean or 0)))
        return [replace(c, rank=None if c.mean is None else rank) for rank, c in enumerate(candidates, 1)]

    def nested_score(self) -> NestedScore:
        choices: list[dict[str, Any]] = []
        for fold in self._folds:
            inner = [(self._mean(trials, [fold], self._nested_folds), trials) for trials in self._groups]
            scored = [(self._sign * score, trials) for score, trials in inner if score is not None]
            trials = min(scored)[1] if scored else []
            settings = settings_without_seed(self._run, trials[0]) if trials else None
            choices.append({"fold": fold, "trials": trials, "settings": settings, "score": self._mean(trials, [fold])})
        scores = [choice["score"] for choice in choices]
        return NestedScore(self._metric, mean_of(scores), std_of(scores), choices)

    def _mean(
        self, trials: Sequence[int], folds: Sequence[int], nested: Sequence[int | None] = (None,)
    ) -> float | None:
        return mean_of(
            [self._scores.get((trial, fold, inner)) for trial in trials for fold in folds for inner in nested]
        )

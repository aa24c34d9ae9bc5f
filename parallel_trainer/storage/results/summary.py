"""Sums a run up: from folds to trials, from trials to a ranking, and from nested folds to an unbiased score.

A mean is None unless every fold finished, and only held-out rows choose the best trial. All of it is read from the
folder, so any command can sum up a run, also while another is training it.
"""

import json
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from parallel_trainer.config.keys import format_settings
from parallel_trainer.config.trials import Sweep
from parallel_trainer.data.folds import ALL, FoldId
from parallel_trainer.interface.requests import TrialChoice, pick_trial
from parallel_trainer.interface.results import (
    Candidate,
    FoldResult,
    MetricValues,
    NestedScore,
    RunResult,
    Status,
    TrialResult,
)
from parallel_trainer.storage.results.decisions import Decisions, Entry, read_decisions
from parallel_trainer.storage.results.folds import mixed_lengths_note, stored_results
from parallel_trainer.storage.results.pooling import is_pooled, mean_of, mean_over_folds
from parallel_trainer.storage.run.folder import RunFolder, read_warnings
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.locks import is_locked

_WORST_FIRST: tuple[Status, ...] = ("failed", "unfinished", "pruned", "finished")


def summarise(run: RunFolder, results: Sequence[FoldResult]) -> RunResult:
    outer = [result for result in results if result.nested_fold is None]
    return _summary(run, outer, [result for result in results if result.nested_fold is not None], None)


def summarise_search(run: RunFolder, decisions: Decisions) -> RunResult:
    return _summary(run, *decisions.results(run), decisions)


def summarise_folder(run: RunFolder) -> RunResult:
    """Sum up every fold that has been started, by whichever command."""
    decisions = read_decisions(run)
    if decisions:
        outer, nested = decisions.results(run)
        finals = stored_results(run, run.trial_numbers, ALL)
        return _summary(run, sorted([*finals, *outer], key=lambda fold: fold.trial), nested, decisions)
    summary = summarise(run, stored_results(run, run.trial_numbers))
    note = mixed_lengths_note(run)
    return replace(summary, warnings=[*summary.warnings, note]) if note else summary


def current_summary(run: RunFolder) -> RunResult:
    """Sum up a run, with each unfinished fold's `activity` and the last epoch that it has ended."""
    summary, is_waiting = summarise_folder(run), is_in_use(run)

    def current(fold: FoldResult) -> FoldResult:
        if fold.status != "unfinished":
            return fold
        own = FoldId.parse(fold.label)
        members = [other for other in run.started_folds(fold.trial, with_members=True) if other.bag == own]
        folders = [run.fold(fold.trial, other) for other in members or [own]]
        epochs = max((line["epoch"] for folder in folders for line in folder.history()[-1:]), default=0)
        is_held = any(folder.is_held for folder in folders)
        return replace(fold, epochs=epochs, activity="running" if is_held else "waiting" if is_waiting else "stopped")

    return replace(
        summary, folds=list(map(current, summary.folds)), nested_folds=list(map(current, summary.nested_folds))
    )


def is_in_use(run: RunFolder) -> bool:
    return is_locked(run.in_use_file)


def nested_choices(summary: RunResult) -> list[tuple[int, FoldResult]]:
    """Return the finished folds of the trials that the nested folds chose, each with the number of its seed."""
    finished = {
        (r.trial, r.fold): r for r in summary.folds + summary.nested_folds if r.predictions and not r.nested_fold
    }
    choices = summary.nested.folds if summary.nested else []
    places = sorted((seed, own["fold"], trial) for own in choices for seed, trial in enumerate(own["trials"]))
    return [(seed, finished[trial, fold]) for seed, fold, trial in places if (trial, fold) in finished]


def chosen_trial(run: RunFolder, trial: TrialChoice) -> int:
    """Of several seeds that win together, "best" is the first."""
    if trial != "best":
        return pick_trial(trial, len(run.trial_numbers))
    decisions = read_decisions(run)
    if decisions is None and len(run.trial_numbers) == 1 and not Sweep.model_validate(run.record["sweep"]).tpe:
        return 1
    summary = summarise_folder(run)
    folds = {fold.fold for fold in summary.folds if fold.fold != "all"}
    ended = [fold for fold in summary.folds if fold.fold != "all" and fold.status != "unfinished"]
    if not (decisions.complete if decisions else folds and len(ended) == len(folds) * len(run.trial_numbers)):
        raise InputError(
            f"The sweep in {run.path} is not finished, so none is the best yet. Finish it, or give --trial a number."
        )
    if not summary.ranking:
        return 1
    if summary.ranking[0].rank is None:
        raise InputError(f"No trial of {run.path} has a score, so none is the best. Give --trial a number.")
    return summary.ranking[0].trials[0]


def pooled_with(run: RunFolder, trial: int) -> list[int]:
    """Return the trials that are ranked as one with this one."""
    decisions = read_decisions(run)
    searched = [entry.trials for search in decisions.searches for entry in search.entries] if decisions else []
    return next(group for group in [*searched, *seed_groups(run, run.trial_numbers)] if trial in group)


def best_trial_note(trial: int, settings: Mapping[str, Any]) -> str:
    return f"The best trial is {trial}: {format_settings(settings)}" if settings else f"The best trial is {trial}."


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


def _summary(
    run: RunFolder, outer: list[FoldResult], nested: list[FoldResult], decisions: Decisions | None
) -> RunResult:
    by_trial: dict[int, list[FoldResult]] = {}
    for result in outer:
        by_trial.setdefault(result.trial, []).append(result)
    trials = [_trial(run, number, folds) for number, folds in by_trial.items()]
    summary = RunResult(run.path, outer, trials, nested_folds=nested, warnings=read_warnings(run))
    if len(trials) < 2 and not nested:
        return summary
    entries = decisions.searches[0].entries if decisions else list(map(Entry, seed_groups(run, by_trial)))
    inner = {search.outer: search.entries for search in decisions.searches} if decisions else {}
    is_scored = nested and (decisions is None or decisions.complete)
    score = _Ranking(run, [*outer, *nested]).nested_score(lambda fold: inner.get(fold, entries)) if is_scored else None
    return replace(summary, ranking=_Ranking(run, outer).ranking(entries), nested=score)


def _trial(run: RunFolder, number: int, folds: list[FoldResult]) -> TrialResult:
    folds = [fold for fold in folds if fold.fold != "all"] or folds
    held_out, test = [fold.metrics or {} for fold in folds], [fold.test_metrics or {} for fold in folds]
    status = next(status for status in _WORST_FIRST if any(fold.status == status for fold in folds))
    mean, std = _per_metric(mean_of, held_out), _per_metric(std_of, held_out)
    pooled = [name for name in mean if is_pooled(run, folds, name)]
    mean, std = mean | {name: mean_over_folds(run, folds, name) for name in pooled}, std | dict.fromkeys(pooled)
    test_mean, test_std = _per_metric(mean_of, test), _per_metric(std_of, test)
    return TrialResult(
        number,
        run.settings(number),
        mean,
        std,
        test_mean or None,
        test_std or None,
        status,
        [name for name in pooled if mean[name] is not None],
    )


class _Ranking:
    """Compares candidates by held-out metrics alone: the test set never chooses."""

    def __init__(self, run: RunFolder, results: Sequence[FoldResult]) -> None:
        config = run.config(1)
        self._run = run
        self._metric = config.evaluation.rank_by or "loss"
        self._sign = -1 if config.higher_is_better(self._metric) else 1
        self._nested_folds = range(1, (config.split.nested or 0) + 1)
        self._results = {(r.trial, r.fold, r.nested_fold): r for r in results}
        self._folds = sorted({result.fold for result in results if result.fold != "all"})

    def ranking(self, entries: Sequence[Entry]) -> list[Candidate]:
        """Those that have no rank come last: the pruned ones in the order in which they would have gone on."""
        candidates = []
        for entry in entries:
            own = [self._at([trial], self._folds) for trial in entry.trials]
            by_fold = [mean_of([(r.metrics or {}).get(self._metric) for r in fold]) for fold in zip(*own, strict=True)]
            by_seed = [mean_over_folds(self._run, folds, self._metric) for folds in own]
            settings = settings_without_seed(self._run, entry.trials[0])
            scores = mean_of(by_fold), std_of(by_fold), std_of(by_seed)
            if any(is_pooled(self._run, folds, self._metric) for folds in own):
                scores = mean_of(by_seed), None, std_of(by_seed)
            pruned = (entry.pruned_at, entry.score) if entry.pruned_at and entry.score is not None else (None, None)
            candidates.append(Candidate(None, entry.trials, settings, self._metric, *scores, *pruned))
        candidates.sort(
            key=lambda c: (c.mean is None, -(c.pruned_at or 0), self._sign * (c.mean or c.pruned_score or 0))
        )
        return [replace(c, rank=None if c.mean is None else rank) for rank, c in enumerate(candidates, 1)]

    def nested_score(self, entries_in: Callable[[int], Sequence[Entry]]) -> NestedScore:
        choices: list[dict[str, Any]] = []
        for fold in self._folds:
            inner = [(self._mean(self._at(e.trials, [fold], self._nested_folds)), e.trials) for e in entries_in(fold)]
            scored = [(self._sign * score, trials) for score, trials in inner if score is not None]
            trials = min(scored)[1] if scored else []
            settings = settings_without_seed(self._run, trials[0]) if trials else None
            metrics = _per_metric(mean_of, [result.metrics or {} for result in self._at(trials, [fold])])
            score = metrics.get(self._metric)
            choices.append({"fold": fold, "trials": trials, "settings": settings, "score": score, "metrics": metrics})
        scores, file = [choice["score"] for choice in choices], self._run.nested_predictions
        metrics, std = _per_metric(mean_of, [choice["metrics"] for choice in choices]), std_of(scores)
        by_seed = list(zip(*(self._at(choice["trials"], [choice["fold"]]) for choice in choices), strict=False))
        for name in [name for name in metrics if any(is_pooled(self._run, folds, name) for folds in by_seed)]:
            metrics[name] = mean_of([mean_over_folds(self._run, folds, name) for folds in by_seed])
            std = None if name == self._metric else std
        predictions = file if metrics.get(self._metric) is not None and file.exists() else None
        return NestedScore(self._metric, metrics.get(self._metric), std, choices, metrics, predictions)

    def _mean(self, results: Sequence[FoldResult]) -> float | None:
        return mean_over_folds(self._run, results, self._metric)

    def _at(
        self, trials: Sequence[int], folds: Sequence[int], nested: Sequence[int | None] = (None,)
    ) -> list[FoldResult]:
        places = [(trial, fold, inner) for trial in trials for fold in folds for inner in nested]
        return [self._results.get(place) or FoldResult(place[0], place[1], "unfinished") for place in places]


def _per_metric(
    statistic: Callable[[Sequence[float | None]], float | None], each: Sequence[MetricValues]
) -> MetricValues:
    names = dict.fromkeys(name for metrics in each for name in metrics)
    return {name: statistic([metrics.get(name) for metrics in each]) for name in names}

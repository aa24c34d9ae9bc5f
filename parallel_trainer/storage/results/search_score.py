"""The score of a search, which its choice of a winner has not flattered.

That is the nested score if there is one. Otherwise the best trial is picked on each resample, and scored on what that
left out (Tsamardinos et al., 2018). A built-in metric resamples the rows or groups. Any other resamples the folds,
whose values are stored, so no code of the user's runs (Paraschakis et al., 2024).
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parallel_trainer.data.units import blocks_in_time
from parallel_trainer.interface.results import Candidate, FoldResult, RunResult, SearchScore
from parallel_trainer.objectives.counts import mean_of_defined
from parallel_trainer.storage.files.atomic import read_json, write_json
from parallel_trainer.storage.results.bootstrap import Resampler, Scorer, scorer_of, size_of, takes_draws, values_of
from parallel_trainer.storage.results.held_out import (
    Predicted,
    fit_in_memory,
    joined,
    library_scoring,
    read_predicted,
    scoring_of,
)
from parallel_trainer.storage.results.summary import summarise_folder
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError

_FOLD_RESAMPLES = 1000


class Corrected(NamedTuple):
    value: float
    plain: float  # the winner's
    samples: np.ndarray | None = None  # of rows or groups


def with_search_score(run: RunFolder, summary: RunResult) -> RunResult:
    rivals = [candidate for candidate in summary.ranking if candidate.rank]
    if summary.nested and summary.nested.mean is not None:
        return replace(
            summary, score=SearchScore(summary.nested.metric, "nested", summary.nested.mean, len(summary.ranking))
        )
    if len(summary.ranking) < 2 or not rivals:
        return summary
    return replace(summary, score=_stored(run, summary) or _corrected(run, summary, rivals))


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

    summary = with_search_score(run, summarise_folder(run))
    summary = replace(summary, run=Path(), folds=relative(summary.folds), nested_folds=relative(summary.nested_folds))
    if summary.nested and summary.nested.predictions:
        predictions = summary.nested.predictions.relative_to(run.path)
        summary = replace(summary, nested=replace(summary.nested, predictions=predictions))
    write_json(run.summary_file, summary.to_dict())


def by_rows(
    rivals: Sequence[Sequence[Predicted]],
    groups: np.ndarray | None,
    make: Callable[[Predicted, str], Scorer],
    metric: str,
    ranking: str,
    higher_is_better: Callable[[str], bool | None],
) -> Corrected:
    """`rivals` has the winner first, and `groups` a label for each row that is ever held out. `ranking` picks."""
    whole = joined(rivals[0])
    resampler = Resampler(np.unique(whole.rows), groups, size_of(whole) * len(rivals))
    pickers, scorers = ([[make(own, name) for own in passes] for passes in rivals] for name in (ranking, metric))
    sign, blocks = 1 if higher_is_better(ranking) else -1, []
    for drawn in resampler.draws(rivals[0]):
        scores = np.full(len(drawn), np.nan)
        values = [resampler.score(drawn, *pair).get(ranking, scores) for pair in zip(rivals, pickers, strict=True)]
        picks = np.nan_to_num(sign * np.array(values), nan=-np.inf).argmax(axis=0)
        for at in np.unique(picks).tolist():
            left_out = (drawn[picks == at] == 0).astype(np.float64)
            scores[picks == at] = resampler.score(left_out, rivals[at], scorers[at]).get(metric, np.nan)
        blocks.append(scores)
    samples, plain = np.concatenate(blocks), values_of(rivals[0], scorers[0]).get(metric, math.nan)
    return Corrected(_no_better(mean_of_defined(samples).item(), plain, higher_is_better(metric)), plain, samples)


def by_folds(summary: RunResult, rivals: Sequence[Candidate], higher_is_better: bool | None) -> Corrected | None:
    """Return None unless there are several folds, each with a value."""
    values: dict[int, list[float | None]] = {}
    for fold in (fold for fold in summary.folds if fold.fold != "all"):
        values.setdefault(fold.trial, []).append((fold.metrics or {}).get(rivals[0].metric))
    table = np.array([np.array([values[trial] for trial in own.trials], float).mean(axis=0) for own in rivals])
    count = table.shape[1]
    if count < 2 or np.isnan(table).any():
        return None
    drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _FOLD_RESAMPLES)
    picks = ((1 if higher_is_better else -1) * np.einsum("df,rf->dr", drawn, table)).argmax(axis=1)
    value, plain = mean_of_defined(mean_of_defined(table[picks], drawn == 0)).item(), float(table[0].mean())
    return Corrected(_no_better(value, plain, higher_is_better), plain)


def groups_of(run: RunFolder, whole: Predicted) -> np.ndarray | None:
    """Return what is resampled as one, for each row that is held out, if the run says."""
    units, (rows, first) = run.splits().units, np.unique(whole.rows, return_index=True)
    if units is not None:
        return units[rows]
    if run.config(1).split.kind == "time_series":
        return blocks_in_time(rows, len(rows))
    return whole.groups[first] if whole.groups is not None and len(whole.groups) == len(whole.rows) else None


def _no_better(value: float, plain: float, higher_is_better: bool | None) -> float:
    """A choice can only flatter, so a value beyond the winner's own is the resamples' noise."""
    return value if higher_is_better is None or math.isnan(value) else (min if higher_is_better else max)(value, plain)


def _corrected(run: RunFolder, summary: RunResult, rivals: list[Candidate]) -> SearchScore:
    config, name = run.config(rivals[0].trials[0]), rivals[0].metric
    found = None
    if len(rivals) > 1:
        with suppress(InputError):  # outputs that were not kept, or are too large
            found = _by_built_in_metric(run, summary, rivals)
        found = found or by_folds(summary, rivals, config.higher_is_better(name))
    if found is None or math.isnan(found.value):
        return SearchScore(name, "optimistic", rivals[0].mean or 0.0, len(summary.ranking))
    return SearchScore(name, "bootstrap correction", found.value, len(summary.ranking), found.plain)


def _by_built_in_metric(run: RunFolder, summary: RunResult, rivals: list[Candidate]) -> Corrected | None:
    config, name = run.config(rivals[0].trials[0]), rivals[0].metric
    folds = [[fold for fold in summary.folds if fold.trial in own.trials and fold.predictions] for own in rivals]
    is_built_in = any(metric.title == name and takes_draws(metric) for metric in config.metrics or [])
    scoring = library_scoring(config, folds[0][0], name) if is_built_in and all(folds) else None
    if scoring is None or not fit_in_memory([fold for own in folds for fold in own]):
        return None
    passes = [
        read_predicted(
            own, {f.trial: scoring_of(run.config(f.trial), f) for f in own[:: len(own) // len(rival.trials)]}
        )
        for own, rival in zip(folds, rivals, strict=True)
    ]
    groups = groups_of(run, joined(passes[0]))
    return by_rows(passes, groups, lambda own, _: scorer_of(own, scoring), name, name, config.higher_is_better)


def _stored(run: RunFolder, summary: RunResult) -> SearchScore | None:
    """Return the score in summary.json, if that sums up these very folds."""
    with suppress(InputError, LookupError, TypeError):
        stored = read_json(run.summary_file)
        theirs = [(fold["trial"], fold["fingerprint"]) for fold in stored["folds"] if fold["fold"] != "all"]
        if theirs == [(fold.trial, fold.fingerprint) for fold in summary.folds if fold.fold != "all"]:
            return SearchScore(**stored["score"])
    return None

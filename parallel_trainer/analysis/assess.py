"""`assess`: the score to report, with its interval, and all that a reader must know to trust it.

A search's winner was picked on the same rows that score it, which flatters it, so its score is nested or corrected.
The notes say how the values were taken, and the warnings what may mislead.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from parallel_trainer.analysis import classifier, diagnostics
from parallel_trainer.analysis.assessment_files import check_folder, write_files
from parallel_trainer.analysis.baselines import baselines_of
from parallel_trainer.analysis.bootstrap import Resampler, estimate, has_pooled_ranking, ranked_titles, size_of
from parallel_trainer.analysis.subject import Subject
from parallel_trainer.interface.assessment import Assessment, Estimate, HonestScore
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import AssessRequest
from parallel_trainer.objectives.counts import Goal, mean_of_defined
from parallel_trainer.runtime.calls import takes
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.passes.metrics import takes_scored_rows

_FEW_UNITS = 20


def assess_run(request: AssessRequest, output: Path | None, emit: Emit) -> Assessment:
    """The run's folder is only read."""
    if output is not None:
        check_folder(output)
    goal = None if request.threshold is None else Goal.parse(request.threshold)
    subject = Subject(request.models, request.metric, emit)
    found = assessment_of(subject, request, goal)
    if output is not None:
        write_files(output, found, subject.splits)
    return found


def assessment_of(subject: Subject, request: AssessRequest, goal: Goal | None) -> Assessment:
    """What was asked for by name comes first, since it may be refused."""
    threshold = classifier.threshold(subject, goal) if goal else None
    subgroups = {column: diagnostics.subgroups(subject, column) for column in request.by}
    baselines, resampler = baselines_of(subject, request.baselines), subject.resampler
    estimates = resampler.estimates(subject.passes, subject.scorer)
    metrics = {subject.metric: estimates[subject.metric]} | estimates
    found = Assessment(
        subject.run.path,
        subject.trials,
        len(subject.rows),
        "rows" if subject.groups is None else "groups",
        resampler.count,
        _honest_score(subject, metrics[subject.metric]),
        metrics,
        baselines,
        threshold=threshold,
        subgroups=subgroups,
        mistakes=diagnostics.mistakes(subject),
        chosen=subject.chosen,
    )
    found = _with_importance(_for_the_task(found, subject), subject, request.importance)
    notes, warnings = [*_notes(subject, found), *subject.notes], [*subject.warnings, *_warnings(subject, found)]
    return replace(found, notes=list(dict.fromkeys(notes)), warnings=list(dict.fromkeys(warnings)))


def _for_the_task(found: Assessment, subject: Subject) -> Assessment:
    scored = subject.whole.scored
    if scored is None:
        return found
    if scored.task == "regression":
        return replace(found, curves=diagnostics.regression_points(subject, scored))
    return replace(
        found,
        positive=(subject.scoring.targets.classes or (0, 1))[scored.positive] if scored.is_binary else None,
        classes=classifier.by_class(subject, scored),
        calibration=classifier.calibration(scored),
        curves=classifier.curves(subject, scored),
    )


def _with_importance(found: Assessment, subject: Subject, wanted: bool | None) -> Assessment:
    if wanted is False:
        return found
    try:
        by_column = diagnostics.importance(subject, subject.metric, only_if_quick=wanted is None)
    except InputError as error:
        if wanted:
            raise InputError(f"--importance does not apply. {error}") from None
        subject.notes.append(f"There is no permutation importance. {' '.join(str(error).split())}")
        return found
    return replace(found, importance=by_column, importance_metric=subject.metric)


def _honest_score(subject: Subject, plain: Estimate) -> HonestScore:
    metric, ranking = subject.metric, subject.summary.ranking
    if subject.is_nested:
        return HonestScore(metric, "nested", plain.value, plain.low, plain.high, len(ranking))
    if len(subject.rivals) < 2:
        if subject.rivals:
            subject.warnings.append(
                "The score is optimistic: these folds chose the winner, and no other trial was trained to the end to "
                "correct it by. Set split.nested."
            )
        return HonestScore(metric, "cross-validation", plain.value, plain.low, plain.high)
    found = _corrected(subject)
    subject.notes.append(
        "The correction picks the best trial on each resample, and scores it on the rows that this left out "
        "(Tsamardinos et al., 2018). It does not cover the choice of epoch, nor trials that were proposed or pruned by "
        "their scores. split.nested covers these."
    )
    if subject.run.decisions_file.exists():
        subject.warnings.append(
            "This search proposed or pruned trials by their scores, so even the corrected score is somewhat optimistic."
        )
    return HonestScore(
        metric, "bootstrap correction", found.value, found.low, found.high, len(subject.rivals), plain.value
    )


def _corrected(subject: Subject) -> Estimate:
    """Pick the best trial on each resample, and score it on the rows that this left out."""
    metric, ranking, rivals = subject.metric, subject.ranking_metric, subject.rivals
    sign = 1 if subject.higher_is_better(ranking) else -1
    resampler = Resampler(subject.rows, subject.groups, size_of(subject.whole) * len(rivals))
    picking, scoring, undefined = [], [], np.full(resampler.count, np.nan)
    for candidate in rivals:
        passes = subject.read(subject.folds_of(candidate.trials))
        drawn = resampler.samples(passes, [subject.scorer(own, ranking) for own in passes])
        left_out = resampler.samples(passes, [subject.scorer(own, metric) for own in passes], left_out=True)
        picking.append(sign * drawn.get(ranking, undefined))
        scoring.append(left_out.get(metric, undefined))
    picks = np.nan_to_num(np.array(picking), nan=-np.inf).argmax(axis=0)
    scores = np.array(scoring)[picks, np.arange(len(picks))]
    return estimate(mean_of_defined(scores).item(), scores, resampler.units)


def _notes(subject: Subject, found: Assessment) -> Iterator[str]:
    each_test = [fold.test_metrics or {} for fold in subject.folds]
    test_means = {name: _mean_over_folds(each_test, name) for name in each_test[0]}
    tested = [f"{name} {mean}" for name, mean in test_means.items() if mean]
    if tested:
        yield f"These values leave out the test set. On it, the folds' models average {listing(tested)}."
    resampler, units = subject.resampler, "row" if subject.groups is None else "group"
    taken = "within each fold" if subject.scoring.targets.has_events else "on all held-out rows at once"
    if len(subject.passes) > 1:
        taken += ", and averaged over seeds and repeats"
    ranked = ranked_titles(subject.scoring)
    if ranked and not has_pooled_ranking(subject.passes):
        taken += f". The exception is {' and '.join(ranked)}: each fold's model has a scale of its own, so the folds' "
        taken += "areas are averaged, and can differ from those under the drawn curves"
    yield (
        f"Metrics are taken {taken}. Intervals come from {resampler.count:,} resamples of "
        f"{counted(resampler.units, units)}. They cover how these fitted models would score on other {units}s like "
        "these. They leave out the variance of training, from other training rows or seeds, and any change in the data."
    )
    value = found.metrics[subject.metric].value
    mean = _mean_over_folds([fold.metrics or {} for fold in subject.folds], subject.metric)
    if value is not None and mean not in (None, f"{value:.3g}"):
        yield f"The mean of {subject.metric} over the folds, as sweep prints it, is {mean}."


def _mean_over_folds(folds: Sequence[Mapping[str, float | None]], name: str) -> str | None:
    """Return it as text, if every fold has a value."""
    values = [value for value in (fold.get(name) for fold in folds) if value is not None]
    return f"{statistics.fmean(values):.3g}" if len(values) == len(folds) else None


def _warnings(subject: Subject, found: Assessment) -> Iterator[str]:
    done, score, scoring = len({fold.fold for fold in subject.folds}), found.score, subject.scoring
    if done < subject.splits.count:
        yield f"Only {done} of {subject.splits.count} folds are finished."
    if any(fold.optimistic for fold in subject.folds):
        yield "The held-out folds chose the epoch, so every score is optimistic. Set split.inner."
    if subject.resampler.units < _FEW_UNITS:
        yield f"With only {subject.resampler.units} {found.resampled}, the intervals are rough."
    if subject.config.split.kind == "time_series" and subject.groups is None:
        yield "Rows in time depend on their neighbours, so these intervals are too narrow."
    if score.low is not None and score.low == score.high:
        yield f"{score.metric} is the same in nearly every resample, so its interval says nothing of rarer mistakes."
    if subject.rivals and any(fold.status == "unfinished" for fold in subject.summary.folds):
        yield "The sweep is not finished, so its winner may change."
    ranked = ranked_titles(scoring)
    if ranked and has_pooled_ranking(subject.passes):
        yield (
            f"Some folds lack a class, so its {' and '.join(ranked)} rank the rows of all folds together. That "
            "is biased, mostly downwards: even a constant baseline can get less than chance."
        )
    unweighted = [
        metric.title
        for metric, function in scoring.metrics
        if not (metric.is_per_row or takes_scored_rows(scoring, metric, function) or takes(function, "weights"))
    ]
    if unweighted and subject.config.data.weights:
        yield f"data.weights does not reach {listing(unweighted)}. Give such a metric a parameter `weights`."

"""`assess`: the score to report, with its interval, and all that a reader must know to trust it.

A search's winner was picked on the same rows that score it, which flatters it, so its score is nested or corrected.
The notes say how the values were taken, and the warnings what may mislead.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from parallel_trainer.analysis import classifier, diagnostics, uncertainty
from parallel_trainer.analysis.assessment_files import check_folder, write_files
from parallel_trainer.analysis.baselines import baselines_of
from parallel_trainer.analysis.intervals import estimate, estimates, widest
from parallel_trainer.analysis.mistakes import mistakes, with_inputs
from parallel_trainer.analysis.per_group import group_predictions, metrics_per_group
from parallel_trainer.analysis.permutation import permutation_test
from parallel_trainer.analysis.subject import Subject
from parallel_trainer.analysis.table_run import as_a_run
from parallel_trainer.config.trials import Sweep
from parallel_trainer.interface.assessment import Assessment, Estimate, HonestScore
from parallel_trainer.interface.events import Emit, format_metric
from parallel_trainer.interface.requests import AssessRequest
from parallel_trainer.storage.results.bootstrap import (
    has_pooled_ranking,
    ranked_titles,
    takes_draws,
)
from parallel_trainer.storage.results.description import description
from parallel_trainer.storage.results.pooling import mean_over_folds
from parallel_trainer.storage.results.search_score import Corrected, by_folds, by_rows
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.passes.metrics import takes_weights

_FEW_UNITS = 20


def assess_run(request: AssessRequest, output: Path | None, emit: Emit) -> Assessment:
    """The run's folder is only read."""
    if output is not None:
        check_folder(output)
    with as_a_run(request, emit) as own:
        subject = Subject(own.models, own.metric, emit)
        found = replace(assessment_of(subject, own), run=request.models.run)
        found = found if own is request else replace(found, description=None)
    if output is not None and (boxed := write_files(output, found, subject)):
        text = f"The font of {listing(boxed)} lacks some letters, and draws boxes for them. Use the SVG files."
        found = replace(found, warnings=[*found.warnings, text])
    return found


def assessment_of(subject: Subject, request: AssessRequest) -> Assessment:
    """What was asked for by name comes first, since it may be refused."""
    asked = uncertainty.assessed(subject, request.adjusting)
    if request.per_group:
        asked |= {"per_group": metrics_per_group(subject, subject.passes), "groups": group_predictions(subject)}
    subgroups = {column: diagnostics.subgroups(subject, column) for column in request.by}
    if request.permutations:  # before the baselines, whose libraries may start threads, after which no fork is safe
        asked["permutation_test"] = permutation_test(subject, request.permutations)
    baselines, resampler = baselines_of(subject, request.baselines, per_group=request.per_group), subject.resampler
    metrics = estimates(resampler, subject.passes, subject.scorer)
    metrics = {subject.metric: metrics[subject.metric]} | metrics
    found = Assessment(
        subject.run.path,
        subject.trials,
        len(subject.rows),
        "rows" if subject.groups is None else "groups",
        resampler.count,
        _honest_score(subject, metrics[subject.metric]),
        metrics,
        baselines,
        subgroups=subgroups,
        chosen=subject.chosen,
        noun=subject.noun,
        description=description(subject.run, subject.trials),
        **asked,
    )
    found = _with_importance(_for_the_task(found, subject), subject, request.importance)
    found = replace(found, mistakes=with_inputs(subject, mistakes(subject), list(found.importance)))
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
        positive=(subject.scoring.targets.classes or (0, 1))[scored.positive]
        if scored.is_binary and subject.scoring.knows_positive
        else None,
        classes=classifier.by_class(subject, scored),
        calibration=classifier.calibration(scored),
        curves=classifier.curves(subject, scored),
        roc=classifier.roc_of_all(scored),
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
    if subject.ensemble:
        subject.notes.append(subject.ensemble.note)
        return HonestScore(
            metric, "ensemble", plain.value, plain.low, plain.high, max(1, sum(bool(own.rank) for own in ranking))
        )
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
    if found is None or plain.value is None:
        subject.warnings.append("The score is optimistic: these folds chose the winner, and are too few to correct it.")
        return HonestScore(metric, "cross-validation", plain.value, plain.low, plain.high)
    subject.notes.append(
        f"The correction picks the best trial on each resample of the {'folds' if found.samples is None else 'rows'}, "
        "and scores it on those that this left out (Tsamardinos et al., 2018)."
    )
    is_steered = Sweep.model_validate(subject.run.record["sweep"]).tpe or not subject.config.fit  # not by its own logs
    if subject.run.decisions_file.exists() and is_steered and not subject.config.split.inner:
        subject.warnings.append(
            "The held-out rows proposed or pruned trials, so even the corrected score is somewhat optimistic."
        )
    ends = [None if end is None else end + found.value - found.plain for end in (plain.low, plain.high)]
    own = estimate(found.value, found.samples, subject.resampler.units)
    interval = widest([own, Estimate(own.value, *ends)])
    return HonestScore(
        metric, "bootstrap correction", own.value, interval.low, interval.high, len(ranking), found.plain
    )


def _corrected(subject: Subject) -> Corrected | None:
    """As `sweep` corrects it, if this is the metric that ranked the trials."""
    metric, rivals = subject.metric, subject.rivals
    is_built_in = all(takes_draws(own) for own, _ in subject.scoring_of([metric]).metrics)
    if metric == rivals[0].metric and not is_built_in:
        return by_folds(subject.summary, rivals, subject.higher_is_better(metric))
    passes = [subject.read(subject.folds_of(candidate.trials)) for candidate in rivals]
    return by_rows(passes, subject.groups, subject.scorer, metric, subject.ranking_metric, subject.higher_is_better)


def _notes(subject: Subject, found: Assessment) -> Iterator[str]:
    each_test = [fold.test_metrics or {} for fold in subject.folds]
    test_means = {name: _mean_over_folds(each_test, name) for name in each_test[0]}
    tested = [f"{name} {mean}" for name, mean in test_means.items() if mean]
    if tested and not subject.ensemble:
        yield f"These values leave out the test set. On it, the folds' models average {listing(tested)}."
    resampler, units = subject.resampler, "row" if subject.groups is None else "group"
    taken = "within each fold" if subject.scoring.targets.has_events else "on all held-out rows at once"
    if len(subject.passes) > 1:
        taken += ", for each seed and repeat, and then averaged"
    ranked = ranked_titles(subject.scoring)
    if ranked and not has_pooled_ranking(subject.passes):
        taken += f". The exception is {' and '.join(ranked)}: each fold's model has a scale of its own, so the folds' "
        taken += "areas are averaged, and can differ from those under the drawn curves"
    yield (
        f"Metrics are taken {taken}. Intervals come from {resampler.count:,} resamples of "
        f"{counted(resampler.units, units)}. They cover how these fitted models would score on other {units}s like "
        "these. They leave out the variance of training, from other training rows or seeds, and any change in the data."
    )
    if subject.config.split.kind == "time_series":
        yield "Rows in time depend on their neighbours, so those groups are runs of neighbouring rows."
    if len(subject.shipped) < len(subject.passes):
        score = format_metric(subject.value(subject.shipped, subject.metric))
        yield f"The mean of the seeds' predictions, which predict and export give, has {subject.metric} {score}."
    for name in {} if subject.ensemble else subject.folds[0].metrics or {}:
        mean, own = mean_over_folds(subject.run, subject.folds, name), found.metrics.get(name)
        if mean is not None and (f"{mean:.3g}" != f"{own.value or 0:.3g}" if own else subject.config.metric_of(name)):
            yield f"The mean of {name} over the folds, as sweep prints it, is {format_metric(mean)}."


def _mean_over_folds(folds: Sequence[Mapping[str, float | None]], name: str) -> str | None:
    """Return it as text, if every fold has a value."""
    values = [value for value in (fold.get(name) for fold in folds) if value is not None]
    return format_metric(statistics.fmean(values)) if len(values) == len(folds) else None


def _warnings(subject: Subject, found: Assessment) -> Iterator[str]:
    done, score, scoring = len({fold.fold for fold in subject.folds}), found.score, subject.scoring
    if done < subject.splits.count:
        yield f"Only {done} of {subject.splits.count} folds are finished."
    if any(fold.optimistic for fold in subject.folds):
        yield "The held-out folds chose the epoch, so every score is optimistic. Remove split.inner: 0."
    if subject.resampler.units < _FEW_UNITS:
        yield f"With only {subject.resampler.units} {found.resampled}, the intervals are rough."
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
    unweighted = [own.title for own, function in scoring.metrics if not (own.weighted and takes_weights(own, function))]
    if unweighted and subject.config.data.weights:
        yield f"data.weights does not reach {listing(unweighted)}."

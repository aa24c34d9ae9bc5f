"""What a reader must know of an assessment: how its figures were taken, and what may mislead."""

import statistics
from collections.abc import Iterator

from parallel_trainer.analysis.assessment.ranking import has_pooled_ranking, ranked_titles
from parallel_trainer.analysis.assessment.subject import Subject
from parallel_trainer.interface.assessment import Assessment
from parallel_trainer.runtime.calls import takes
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.passes.metrics import takes_scored_rows

_FEW_UNITS = 20


def notes_on(subject: Subject, found: Assessment) -> Iterator[str]:
    resampler, units = subject.resampler, "row" if subject.groups is None else "group"
    taken = "within each fold" if subject.scoring.targets.has_events else "on all held-out rows at once"
    taken += ", and averaged over seeds and repeats" * (len(subject.passes) > 1)
    yield from _test_scores(subject)
    if (ranked := ranked_titles(subject.scoring)) and not has_pooled_ranking(subject.passes):
        taken += f". The exception is {' and '.join(ranked)}: each fold's model has a scale of its own, so the folds' "
        taken += "areas are averaged, and can differ from those under the drawn curves"
    yield (
        f"Figures are taken {taken}. Intervals come from {resampler.count:,} resamples of "
        f"{counted(resampler.units, units)}. They cover how these fitted models would score on other {units}s like "
        "these. They leave out the variance of training, from other training rows or seeds, and any change in the data."
    )
    by_fold, value = [(fold.metrics or {}).get(subject.metric) for fold in subject.folds], found.metrics[subject.metric]
    if value.value is not None and len(scores := [own for own in by_fold if own is not None]) == len(by_fold):
        mean = f"{statistics.fmean(scores):.3g}"
        if mean != f"{value.value:.3g}":
            yield f"The mean of {subject.metric} over the folds, as sweep prints it, is {mean}."


def doubts_about(subject: Subject, found: Assessment) -> list[str]:
    done, count, score = len({fold.fold for fold in subject.folds}), subject.splits.count, found.score
    unweighted = [
        metric.title
        for metric, function in subject.scoring.metrics
        if not (metric.is_per_row or takes_scored_rows(subject.scoring, metric, function) or takes(function, "weights"))
    ]
    ranked = ranked_titles(subject.scoring)
    doubts = {
        f"Only {done} of {count} folds are finished.": done < count,
        "The held-out folds chose the epoch, so every figure is optimistic. Set split.inner.": any(
            fold.optimistic for fold in subject.folds
        ),
        f"With only {subject.resampler.units} {found.resampled}, the intervals are rough.": (
            subject.resampler.units < _FEW_UNITS
        ),
        "Rows in time depend on their neighbours, so these intervals are too narrow.": (
            subject.config.split.kind == "time_series" and subject.groups is None
        ),
        f"{score.metric} is the same in nearly every resample, so its interval says nothing of rarer mistakes.": (
            score.low is not None and score.low == score.high
        ),
        "The sweep is not finished, so its winner may change.": (
            bool(subject.rivals) and any(fold.status == "unfinished" for fold in subject.summary.folds)
        ),
        f"Some folds lack a class, so its {' and '.join(ranked)} rank the rows of all folds together. That "
        "is biased, mostly downwards: even a constant baseline can get less than chance.": (
            bool(ranked) and has_pooled_ranking(subject.passes)
        ),
        f"data.weights does not reach {listing(unweighted)}. Give such a metric a parameter `weights`.": bool(
            unweighted and subject.config.data.weights
        ),
    }
    return [text for text, applies in doubts.items() if applies]


def _test_scores(subject: Subject) -> Iterator[str]:
    each = [fold.test_metrics or {} for fold in subject.folds]
    means = [
        f"{name} {statistics.fmean(scores):.3g}"
        for name in each[0]
        if len(scores := [score for own in each if (score := own.get(name)) is not None]) == len(each)
    ]
    if means:
        yield f"These figures leave out the test set. On it, the folds' models average {listing(means)}."

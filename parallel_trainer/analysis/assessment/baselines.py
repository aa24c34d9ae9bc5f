"""Scores each baseline as the network is scored, and tests whether the network beats it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from parallel_trainer.analysis.assessment.baseline_fits import BUILT_IN, Unsuited, estimator_of, predictions_of
from parallel_trainer.analysis.assessment.resampling import estimate
from parallel_trainer.analysis.assessment.scorers import scorer_of
from parallel_trainer.analysis.assessment.subject import Subject
from parallel_trainer.analysis.corrected_test import corrected_t_test, held_out_share
from parallel_trainer.inference.held_out import Predicted
from parallel_trainer.interface.assessment import Baseline, Estimate


def baselines_of(subject: Subject, wanted: Mapping[str, Any] | None) -> dict[str, Baseline]:
    given = {name: name for name in BUILT_IN} if wanted is None else wanted
    estimators, found = {name: estimator_of(own, subject) for name, own in given.items()}, {}
    for name, estimator in estimators.items():
        try:
            found[name] = _assessed(name, subject, predictions_of(estimator, subject, only_if_quick=wanted is None))
        except Unsuited as reason:
            found[name] = Baseline(f"There is no {name} baseline, since {reason}.")
    return found


def _assessed(name: str, subject: Subject, passes: list[Predicted]) -> Baseline:
    scoring = subject.scoring_of_others
    metrics = subject.resampler.estimates(passes, lambda own: scorer_of(own, scoring))
    metric = subject.metric if subject.metric in metrics else next(iter(metrics))
    if metric != subject.metric:
        subject.notes.append(f"{subject.metric} takes this model's own outputs, so baselines are tested by {metric}.")
    ours, theirs = subject.by_fold(subject.passes, metric), subject.by_fold(passes, metric, scoring)
    differences, t, p = [ours[fold] - theirs[fold] for fold in ours], None, None
    if len(differences) > 1 and all(map(math.isfinite, differences)):
        mean, interval, t, p = corrected_t_test(differences, held_out_share(subject.splits, list(ours)))
        difference = Estimate(mean, *interval or ())
    else:
        difference = _resampled_difference(subject, passes, metric)
    return Baseline(_verdict(name, subject, metric, difference, p), metrics, metric, difference, t, p)


def _resampled_difference(subject: Subject, passes: Sequence[Predicted], metric: str) -> Estimate:
    subject.notes.append(
        f"The corrected test needs {metric} in each of several folds. In its place, differences from the baselines "
        "have intervals from resampling, which leave out the variance of training."
    )
    sides = (subject.passes, None), (passes, subject.scoring_of_others)
    values = [subject.value(own, metric, scoring) for own, scoring in sides]
    samples = [
        subject.resampler.samples(own, [subject.scorer(p, metric, scoring) for p in own]) for own, scoring in sides
    ]
    return estimate(values[0] - values[1], samples[0][metric] - samples[1][metric], subject.resampler.units)


def _verdict(name: str, subject: Subject, metric: str, difference: Estimate, p: float | None) -> str:
    higher, value, low, high = subject.higher_is_better(metric), *vars(difference).values()
    if value is None or low is None or higher is None:
        reason = "is undefined" if value is None else "does not vary" if low is None else "has no known direction"
        return f"The network cannot be tested against the {name} baseline: their difference in {metric} {reason}."
    chance = "" if p is None else ", p < 0.001" if p < 0.001 else f", p = {p:.2g}"
    figure = metric if p is None else f"mean {metric} over the folds"
    evidence = f"(its {figure} is {abs(value):.3g} {'higher' if value > 0 else 'lower'}{chance})"
    if low <= 0 <= high:
        return f"The network does not beat the {name} baseline by more than noise {evidence}."
    if (value > 0) != higher:
        return f"The network loses to the {name} baseline {evidence}."
    caveat = f", but these folds chose its {subject.chosen}, which flatters it" if subject.chosen else ""
    return f"The network beats the {name} baseline {evidence}{caveat}."

"""How a calibration, a threshold and conformal intervals or sets do on folds that did not fit them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from parallel_trainer.analysis import classifier
from parallel_trainer.analysis.intervals import estimate, estimates
from parallel_trainer.analysis.subject import Subject
from parallel_trainer.config.built_in import DECISION_METRICS
from parallel_trainer.inference.adjusting import check_adjusting, fit_adjustments
from parallel_trainer.interface.assessment import Calibrated, Coverage, Estimates, Threshold
from parallel_trainer.interface.requests import Adjusting
from parallel_trainer.objectives.counts import Goal
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.runtime.adjustments import Adjustments, adjusted
from parallel_trainer.storage.results.bootstrap import Scorer, cases_of, scorer_of, values_of
from parallel_trainer.storage.results.held_out import Predicted, joined
from parallel_trainer.support.errors import InputError

_OF_PROBABILITIES = ("log_loss", "brier", "accuracy")
_MOST_TARGETS = 20  # that each get a line


class _CrossFitted(NamedTuple):
    predicted: Predicted  # with the adjusted estimates and decisions
    conformal: dict[str, np.ndarray]  # for each case: whether it is covered, and the size of its interval or set


def assessed(subject: Subject, wanted: Adjusting) -> dict[str, Any]:
    """Return the assessment's `calibrated`, `threshold` and `coverage`, as far as they are asked for."""
    if wanted == Adjusting():
        return {}
    check_adjusting(wanted, subject.scoring)
    passes, found = subject.shipped, dict[str, Any]()
    of_all = fit_adjustments(joined(passes).scored, wanted)
    if wanted.is_fitted and any(len(np.unique(own.folds)) < 2 for own in passes):
        raise InputError(f"{wanted} is scored on folds that did not fit it, so it needs two or more that share no row.")
    each = [_cross_fitted(own, wanted) for own in passes]
    after = [own.predicted for own in each]
    if wanted.calibrate:
        whole = joined(after).scored
        assert whole is not None
        before, metrics = (_metrics(subject, own, _OF_PROBABILITIES) for own in (passes, after))
        found["calibrated"] = Calibrated(before, metrics, classifier.calibration(whole))
    if wanted.threshold is not None:
        goal, metrics = Goal.parse(wanted.threshold), _metrics(subject, after, DECISION_METRICS)
        found["threshold"] = Threshold(str(goal), of_all["threshold"]["value"], metrics)
    if wanted.coverage:
        scorers = list(map(_conformal_scorer, each))
        samples, resampler = subject.resampler.samples(after, scorers), subject.resampler
        means = {
            name: estimate(value, samples[name], resampler.units) for name, value in values_of(after, scorers).items()
        }
        scored = subject.whole.scored
        names = subject.column_names(scored) if scored and "size/0" in means else []
        by_target = {name: {key: means[f"{key}/{at}"] for key in ("covered", "size")} for at, name in enumerate(names)}
        found["coverage"] = Coverage(wanted.coverage, means["covered"], means["size"], by_target)
    return found


def _metrics(subject: Subject, passes: list[Predicted], names: Any) -> Estimates:
    scoring = replace(
        subject.scoring, metrics=[own for name in names for own in subject.scoring.metrics if own[0].name == name]
    )
    return estimates(subject.resampler, passes, lambda own: scorer_of(own, scoring))


def _conformal_scorer(own: _CrossFitted) -> Scorer:
    return lambda draws: {name: cases_of(own.predicted, draws).mean(values) for name, values in own.conformal.items()}


def _cross_fitted(predicted: Predicted, wanted: Adjusting) -> _CrossFitted:
    scored = predicted.scored
    assert scored is not None and scored.folds is not None
    whole: dict[str, np.ndarray] = {}
    for fold in np.unique(scored.folds):
        adjustments = fit_adjustments(predicted.only(predicted.folds != fold).scored, wanted)
        for name, values in _applied(predicted.only(predicted.folds == fold).scored, adjustments).items():
            whole.setdefault(name, np.empty((len(scored.truth), *values.shape[1:]), values.dtype))
            whole[name][scored.folds == fold] = values
    scored = replace(scored, estimates=whole.pop("estimates"), thresholded=whole.pop("decisions", None))
    return _CrossFitted(replace(predicted, scored=scored), whole)


def _applied(scored: ScoredRows | None, adjustments: Adjustments) -> dict[str, np.ndarray]:
    assert scored is not None
    classes = range(scored.width) if scored.task == "classification" else None
    found = adjusted(scored.estimates, scored.task, classes, (scored.width,), adjustments)
    if scored.task == "regression":
        is_inside = (found["low"] <= scored.truth) & (scored.truth <= found["high"])
        covered = is_inside.sum(axis=1) / scored.known.sum(axis=1).clip(min=1)
        widths = found["high"] - found["low"]
        values = {"estimates": scored.estimates, "covered": covered, "size": widths.mean(axis=1)}
        for at in range(scored.width if 1 < scored.width <= _MOST_TARGETS else 0):
            share = is_inside[:, at].sum() / max(1, scored.known[:, at].sum())  # which a missing target counts as
            values |= {
                f"covered/{at}": np.where(scored.known[:, at], is_inside[:, at], share),
                f"size/{at}": widths[:, at],
            }
        return values
    values = {"estimates": found["probabilities"], "decisions": found["predictions"]}
    if "sets" in found:
        sets = found["sets"].astype(np.float64)
        values |= {"covered": sets[np.arange(len(sets)), scored.truth], "size": sets.sum(axis=1)}
    return values

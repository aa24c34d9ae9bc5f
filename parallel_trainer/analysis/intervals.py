"""95% intervals from the bootstrap, which hold for rare classes too.

A resample can only repeat what was seen. So if all of ten positives were found, every resample finds all. The exact
interval of a proportion (Clopper and Pearson, 1934) is that of a Bayesian bootstrap with one more case, a wrong one for
the lower end and a right one for the upper. The same is done here for every built-in metric of a classifier: each class
gets one more case, with the worst, or the best, output that the model has given for it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import stats

from parallel_trainer.interface.assessment import Estimate, Estimates
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.storage.results.bootstrap import Resampler, Samples, Scorer, values_of
from parallel_trainer.storage.results.held_out import Predicted

_LEVEL = 0.95
_PLENTY = 10_000  # cases of the rarest class, beside which one more changes nothing

MakeScorer = Callable[[Predicted], Scorer]


def estimates(
    resampler: Resampler, passes: Sequence[Predicted], make: MakeScorer, *, by_class: bool = False
) -> Estimates:
    """With `by_class`, each class is scored on its own. Otherwise many classes share the weight of two cases."""
    units, scored = len(np.unique(resampler.unit_of[passes[0].rows])), passes[0].scored
    ends: list[Samples] = []
    if scored is None or scored.task == "regression" or _rarest(scored) > _PLENTY:
        ends.append(resampler.samples(passes, list(map(make, passes))))
    else:
        for is_right in (False, True):
            scorers = [_with_extremes(own, resampler, make, is_right, by_class) for own in passes]
            ends.append(resampler.samples(passes, scorers))
    found = {}
    for name, value in values_of(passes, list(map(make, passes))).items():
        found[name] = widest([estimate(value, samples.get(name), units) for samples in ends])
    return found


def estimate(value: float, samples: np.ndarray | None, units: int) -> Estimate:
    """Percentiles are too narrow for few units, so they are widened as Student's t would (Hesterberg, 2015)."""
    if not math.isfinite(value):
        return Estimate(None)
    if samples is None or units < 2 or np.isfinite(samples).mean() < 0.5:
        return Estimate(value)
    tail = stats.norm.cdf(-math.sqrt(units / (units - 1)) * stats.t.ppf((1 + _LEVEL) / 2, units - 1))
    return Estimate(value, *np.quantile(samples[np.isfinite(samples)], [tail, 1 - tail]).tolist())


def widest(each: Sequence[Estimate]) -> Estimate:
    """Return the first one's value, in an interval that holds all of theirs."""
    ends = [end for own in each for end in (own.low, own.high) if end is not None]
    return Estimate(each[0].value, min(ends), max(ends)) if ends else each[0]


def _rarest(scored: ScoredRows) -> int:
    if scored.task == "classification":
        return int(np.bincount(scored.truth, minlength=scored.width).min())
    return int(min(side.sum(axis=0).min() for side in scored.sides(slice(None))))


def _with_extremes(
    predicted: Predicted, resampler: Resampler, make: MakeScorer, is_right: bool, by_class: bool
) -> Scorer:
    scored, case_rows = predicted.scored, predicted.case_rows
    assert scored is not None and case_rows is not None and scored.folds is not None
    lowest, highest = scored.estimates.argmin(axis=0), scored.estimates.argmax(axis=0)
    units = resampler.unit_of[predicted.rows][case_rows]
    if scored.task == "classification":
        truth = np.unique(scored.truth[scored.own_weights > 0])
        like = (highest if is_right else lowest)[truth]
        values = scored.estimates[like]
        weights = [_case_weight(scored.truth == own, scored.own_weights, units) for own in truth.tolist()]
    else:  # a case that has every label, and one that has none
        truth, like = np.array([[1.0], [0.0]]).repeat(scored.width, axis=1), np.array([highest[0], lowest[0]])
        values = np.take_along_axis(scored.estimates, np.array([highest, lowest])[:: 1 if is_right else -1], axis=0)
        positive, negative = scored.sides(slice(None))
        truth[:, ~(positive.any(axis=0) & negative.any(axis=0))] = np.nan
        weights = [scored.own_weights.mean()] * 2
    more = ScoredRows(scored.task, values, truth, np.array(weights), folds=scored.folds[like])
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(scored, name), getattr(more, name)]) for name in ("estimates", "truth", "folds")
    }
    # A model that has never decided otherwise may yet do so.
    decided = more.true_decisions if is_right else _wrong(more)
    longer = replace(
        scored,
        **joined,
        weights=np.concatenate([scored.own_weights, more.own_weights]),
        thresholded=np.concatenate([scored.decisions, decided]),
        for_lower_end=not is_right,
    )
    score = make(
        replace(
            predicted, scored=longer, case_rows=np.concatenate([case_rows, len(predicted.rows) + np.arange(len(truth))])
        )
    )
    generator, shape = np.random.default_rng(1), 1 if by_class else min(1, 2 / len(truth))
    return lambda draws: score(np.hstack([draws, generator.gamma(shape, size=(len(draws), len(truth)))]))


def _wrong(cases: ScoredRows) -> np.ndarray:
    return (
        1 - cases.true_decisions
        if cases.task == "multilabel"
        else np.roll(cases.truth, 1)
        if len(cases.truth) > 1
        else (cases.truth + 1) % cases.width
    )


def _case_weight(is_of_class: np.ndarray, weights: np.ndarray, units: np.ndarray) -> float:
    """One more case is as much as a group has of the class, if groups come with it or without. Or else it is a row."""
    having, lacking = np.unique(units[is_of_class]), np.unique(units[~is_of_class])
    goes_by_group = 2 * len(having) <= len(np.union1d(having, lacking)) or not np.isin(having, lacking).any()
    return float(weights[is_of_class].sum() / (len(having) if goes_by_group else is_of_class.sum()))

"""Fits a calibration, a threshold, and conformal intervals or sets on held-out predictions.

`predict` and `export` take what all held-out rows give. `assess` has each fold take what the other folds give.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from parallel_trainer.config.schema import Config
from parallel_trainer.inference.saved_models import SavedRun
from parallel_trainer.interface.events import Emit, Notice, format_metric
from parallel_trainer.interface.requests import Adjusting
from parallel_trainer.objectives.counts import Goal
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.runtime.adjustments import Adjustments, calibrated, log_scores
from parallel_trainer.runtime.estimates import estimates
from parallel_trainer.storage.results.held_out import joined, scoring_of
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.trial import Scoring

_PULL = 0.1  # towards no change, in rows. It keeps the fit finite where a line parts the classes
_NO_SKILL = 0.05  # a calibration's scale
_MOST_NAMED = 8


def check_adjusting(wanted: Adjusting, scoring: Scoring) -> None:
    targets, is_raw = scoring.targets, scoring.config.model.returns == "raw"
    if wanted.calibrate and (targets.task == "regression" or is_raw):
        raise InputError("--calibrate corrects a classifier's probabilities. For values, --coverage gives intervals.")
    is_one_class = targets.task == "classification" and targets.classes and not targets.shape
    if wanted.coverage and (is_raw or targets.has_events or not (is_one_class or targets.task == "regression")):
        raise InputError("--coverage is for values, or for one class in each row. Leave it out.")
    if wanted.threshold is None:
        return
    Goal.parse(wanted.threshold)
    if len(targets.classes or ()) != 2 or targets.shape or is_raw:
        raise InputError("--threshold is for a classifier of two classes, with one for each row. Leave it out.")
    if not scoring.knows_positive:
        first, second = targets.classes or ()
        raise InputError(
            "--threshold is that of one class, and the labels do not say which. Add --set data.positive=LABEL, with "
            f"the event of interest: {first!r} or {second!r}."
        )


def fit_adjustments(scored: ScoredRows | None, wanted: Adjusting) -> Adjustments:
    if scored is None:
        raise InputError(f"{wanted} needs outputs that are class scores or values. Set model.output, or leave it out.")
    found: dict[str, Any] = {}
    if wanted.calibrate:
        found["calibration"] = _calibration(scored)
        scored = replace(scored, estimates=calibrated(scored.estimates, scored.task, found["calibration"]))
    if wanted.threshold is not None:
        positive, goal = scored.positive, Goal.parse(wanted.threshold)
        value = goal.choose(scored.estimates[:, positive], scored.truth == positive, scored.own_weights)
        found["threshold"] = {"positive": positive, "value": value}
    if wanted.coverage:
        found["conformal"] = {"coverage": wanted.coverage, **_conformal(scored, wanted.coverage)}
    return found


def adjustments_of(saved: SavedRun, wanted: Adjusting, emit: Emit) -> Adjustments:
    first = saved.trials[0]
    scoring = scoring_of(first.config, first.models[0].result)
    check_adjusting(wanted, scoring)
    if wanted.is_fitted:
        try:
            passes = saved.chosen.held_out()
        except InputError as error:
            raise InputError(f"{wanted} cannot be applied. {error}") from None
        found = fit_adjustments(joined(passes).scored, wanted)
    elif wanted.threshold is not None:
        found = {"threshold": {"positive": scoring.positive, "value": Goal.parse(wanted.threshold).level}}
    else:
        found = {}
    for sentence in sentences_on(found, wanted, first.config, scoring.targets.classes or ()):
        emit(Notice(sentence))
    return found


def sentences_on(found: Adjustments, wanted: Adjusting, config: Config, classes: tuple[Any, ...]) -> list[str]:
    sentences = ["The probabilities are calibrated on the held-out rows."] if "calibration" in found else []
    if sentences and max(found["calibration"]["scale"]) < _NO_SKILL:
        sentences.append("There they told next to nothing, so now every row gets about the same.")
    if threshold := found.get("threshold"):
        goal = Goal.parse(wanted.threshold or 0)
        origin = f", which gives {goal} on the held-out rows" if goal.metric else ""
        label = classes[threshold["positive"]]
        sentences.append(f"A row is {label!r} from a probability of {threshold['value']:.4g}{origin}.")
    if conformal := found.get("conformal"):
        if "radius" in conformal:
            radii, names = list(map(format_metric, conformal["radius"])), config.data.target_names
            radii = (
                [f"{own} for {name}" for own, name in zip(radii, names, strict=True)]
                if len(names) == len(radii) > 1
                else radii
            )
            rule = f"The interval from low to high is the prediction ± {', and ± '.join(radii[:_MOST_NAMED])}"
        else:
            rule = f"A row's set lists the classes whose probability is at least {format_metric(conformal['least'])}"
        sentences.append(
            f"{rule}. That holds the truth for {100 * conformal['coverage']:g}% of rows like the held-out ones."
        )
    return sentences


def _calibration(scored: ScoredRows) -> dict[str, list[float]]:
    """Fit one scale, and a bias for each class: of two classes, that is Platt's method. Each label gets its own."""
    scores, weights = log_scores(scored.estimates, scored.task), scored.own_weights / scored.own_weights.mean()
    if scored.task == "classification":
        scale, bias = _scale_and_biases(scores, scored.truth, weights)
        return {"scale": [scale] * scored.width, "bias": bias.tolist()}
    each = [
        _scale_and_biases(np.column_stack([0 * own, own])[known], truth[known], weights[known])
        for own, truth, known in zip(scores.T, scored.true_decisions.T, scored.known.T, strict=True)
    ]
    return {"scale": [scale for scale, _ in each], "bias": [float(bias[1] - bias[0]) for _, bias in each]}


def _scale_and_biases(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    from scipy.optimize import minimize

    cases, unchanged = np.arange(len(truth)), np.r_[1.0, np.zeros(scores.shape[1])]

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        chances = estimates(values[0] * scores + values[1:], "classification", "logits")
        loss = -(weights * np.log(chances[cases, truth].clip(min=1e-300))).sum()
        chances[cases, truth] -= 1
        errors, change = weights[:, None] * chances, values - unchanged
        gradient = np.r_[(errors * scores).sum(), errors.sum(axis=0)]
        return loss + _PULL * np.square(change).sum() / 2, gradient + _PULL * change

    bounds = [(0, None), *[(None, None)] * scores.shape[1]]  # the order of the rows is never reversed
    found = minimize(
        loss_and_gradient, unchanged, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-13}
    ).x
    return float(found[0]), found[1:]


def _conformal(scored: ScoredRows, coverage: float) -> dict[str, Any]:
    """By absolute errors, or by the probability of the true class (Sadinle et al., 2019)."""
    weights = scored.own_weights
    if scored.task == "classification":
        return {"least": -_quantile(-scored.estimates[np.arange(len(weights)), scored.truth], weights, coverage)}
    errors = np.abs(scored.estimates - scored.truth)
    return {
        "radius": [
            _quantile(own[known], weights[known], coverage) for own, known in zip(errors.T, scored.known.T, strict=True)
        ]
    }


def _quantile(errors: np.ndarray, weights: np.ndarray, coverage: float) -> float:
    """Return the ⌈(n + 1) · coverage⌉-th smallest. The one more stands for the new row, which has the mean weight."""
    errors, weights = errors[weights > 0], weights[weights > 0]
    order, wanted = np.argsort(errors), (len(errors) + 1) * coverage - 1e-9
    if wanted > len(errors):
        needed = math.ceil(coverage / (1 - coverage) - 1e-9)
        raise InputError(
            f"--coverage {coverage:g} needs {needed:,} held-out rows to go by, and there are {len(errors):,}. Lower it."
        )
    place = int(np.searchsorted(np.cumsum(weights[order] / weights.mean()), wanted))
    return float(errors[order[min(place, len(order) - 1)]])

"""For a classifier: figures by class, curves, calibration, and a threshold."""

from dataclasses import replace

import numpy as np
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve, roc_curve

from parallel_trainer.analysis.assessment.scorers import class_scorer, scorer_of
from parallel_trainer.analysis.assessment.subject import MANY_CLASSES, Subject
from parallel_trainer.inference.held_out import Predicted
from parallel_trainer.inference.threshold import check_two_classes, chosen_on
from parallel_trainer.interface.assessment import Calibration, Estimate, Estimates, Threshold
from parallel_trainer.objectives.counts import counts_of
from parallel_trainer.objectives.metrics import known_in, positives
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.objectives.thresholds import Goal
from parallel_trainer.support.errors import InputError

Lines = dict[str, dict[str, list[float]]]

_MOST_LINES, _MOST_POINTS, _BINS = 10, 500, 10
OF_DECISIONS = ("sensitivity", "specificity", "precision", "f1", "accuracy", "balanced_accuracy", "mcc")
_SURE = 1e-12  # a probability nearer than this to 0 or 1 is rounding


def class_names(subject: Subject, scored: ScoredRows) -> list[str]:
    width, names = scored.estimates.shape[1], subject.scoring.targets.classes or subject.config.data.target_names
    names = names if scored.task == "classification" or len(names) == width else ()
    return [str(names[at]) if at < len(names) else f"output {at}" for at in range(width)]


def by_class(subject: Subject, scored: ScoredRows) -> dict[str, Estimates]:
    """Of many classes, without intervals and without the area under each one's curve."""
    names, first = class_names(subject, scored), subject.passes[0].scored
    assert first is not None
    if len(names) <= MANY_CLASSES:
        found = subject.resampler.estimates(subject.passes, class_scorer)
    else:
        counts = counts_of(replace(scored, weights=subject.whole.case_weights))
        figures = {name: getattr(counts, name)[:, 0].tolist() for name in OF_DECISIONS[:4]}
        found = {
            f"{name}/{at}": Estimate(None if np.isnan(value) else value)
            for name in figures
            for at, value in enumerate(figures[name])
        }
    classes: dict[str, Estimates] = {
        name: {"rows": Estimate(int(positives(first, at).sum()))} for at, name in enumerate(names)
    }
    for key, value in found.items():
        figure, _, at = key.partition("/")
        classes[names[int(at)]][figure] = value
    return classes


def curves(subject: Subject, scored: ScoredRows) -> dict[str, Lines]:
    """Of the positive class, or of each of the commonest classes against the rest."""
    names, roc, precision_recall = class_names(subject, scored), Lines(), Lines()
    commonest = sorted(range(len(names)), key=lambda at: -positives(scored, at).sum())[:_MOST_LINES]
    for at in [scored.positive] if scored.is_binary else sorted(commonest):
        known = known_in(scored, at) & (subject.whole.case_weights > 0)
        truth, scores, weights = (
            positives(scored, at)[known],
            scored.estimates[known, at],
            subject.whole.case_weights[known],
        )
        if truth.any() and not truth.all():
            roc[names[at]] = _line(*roc_curve(truth, scores, sample_weight=weights)[:2])
            precision_recall[names[at]] = _line(*precision_recall_curve(truth, scores, sample_weight=weights)[1::-1])
    return {"roc": roc, "precision_recall": precision_recall} if roc else {}


def calibration(scored: ScoredRows, weights: np.ndarray) -> Calibration:
    """Of the positive class's probability; of more classes, that of the likeliest; of labels, all together."""
    if scored.task == "multilabel":
        chances, truth = scored.estimates[scored.known], scored.true_decisions[scored.known]
        weights = np.broadcast_to(weights[:, None], scored.known.shape)[scored.known]
    elif scored.is_binary:
        chances, truth = scored.estimates[:, scored.positive], scored.truth == scored.positive
    else:
        chances, truth = scored.estimates.max(axis=1), scored.decisions == scored.truth
    places = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], chances)
    total, predicted, observed = (
        np.bincount(places, weights * values, _BINS).tolist() for values in (1, chances, truth)
    )
    bins = [
        {"predicted": predicted[at] / own, "observed": observed[at] / own, "weight": own}
        for at, own in enumerate(total)
        if own
    ]
    odds, truth, weights = (
        logit(chances.clip(_SURE, 1 - _SURE))[weights > 0],
        truth[weights > 0] == 1,
        weights[weights > 0],
    )
    # If a line parts the two outcomes, no slope is steep enough.
    if (
        truth.all()
        or not truth.any()
        or odds[truth].min() >= odds[~truth].max()
        or odds[truth].max() <= odds[~truth].min()
    ):
        return Calibration(None, None, bins)
    fit = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-8).fit(odds[:, None], truth, weights)
    return Calibration(fit.coef_.item(), fit.intercept_.item(), bins)


def threshold(subject: Subject, goal: Goal) -> Threshold:
    check_two_classes(subject.scoring)
    value = chosen_on(subject.passes, goal)
    if goal.figure and any(len(np.unique(own.folds)) < 2 for own in subject.passes):
        raise InputError(
            "A threshold is scored on folds that did not choose it, so it needs two or more that share no row."
        )
    of_decisions = [pair for pair in subject.scoring.metrics if pair[0].name in OF_DECISIONS]
    scoring = replace(subject.scoring, metrics=sorted(of_decisions, key=lambda pair: OF_DECISIONS.index(pair[0].name)))
    metrics = subject.resampler.estimates(subject.passes, lambda own: scorer_of(own, scoring, _decisions(own, goal)))
    return Threshold(str(goal), value, metrics)


def _decisions(predicted: Predicted, goal: Goal) -> np.ndarray:
    scored, folds = predicted.scored, predicted.folds[predicted.case_rows]
    assert scored is not None
    scores, truth = scored.estimates[:, scored.positive], scored.truth == scored.positive
    thresholds = np.empty(len(scores))
    for fold in np.unique(folds):
        others = folds != fold
        thresholds[~others] = goal.choose(scores[others], truth[others], predicted.case_weights[others])
    return np.where(scores >= thresholds, scored.positive, 1 - scored.positive)


def _line(x: np.ndarray, y: np.ndarray) -> dict[str, list[float]]:
    kept = np.unique(np.linspace(0, len(x) - 1, _MOST_POINTS).round().astype(np.int64))
    return {"x": x[kept].tolist(), "y": y[kept].tolist()}

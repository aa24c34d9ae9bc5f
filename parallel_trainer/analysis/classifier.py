"""What `assess` adds for a classifier: metrics by class, curves and calibration."""

import numpy as np
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve, roc_curve

from parallel_trainer.analysis.intervals import estimate, estimates
from parallel_trainer.analysis.subject import MANY_CLASSES, Subject
from parallel_trainer.interface.assessment import Calibration, Estimate, Estimates, Line, Lines
from parallel_trainer.objectives.metrics import Weighted, under_roc_curve
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.storage.results.bootstrap import Samples, cases_of

_MOST_LINES, _MOST_POINTS, _BINS = 10, 500, 10
_BY_CLASS = ("sensitivity", "specificity", "precision", "f1")
_SURE = 1e-12  # a probability nearer than this to 0 or 1 is rounding


def by_class(subject: Subject, scored: ScoredRows) -> dict[str, Estimates]:
    """Of many classes, without intervals and without the area under each one's curve."""
    names, first = subject.column_names(scored), subject.passes[0].scored
    assert first is not None
    if len(names) <= MANY_CLASSES:
        found = estimates(
            subject.resampler,
            subject.passes,
            lambda own: lambda draws: _each_class(cases_of(own, draws)),
            by_class=True,
        )
    else:
        found = {key: estimate(values.item(), None, 0) for key, values in _each_class(Weighted(scored)).items()}
    classes = {name: {"rows": Estimate(int(first.sides(at)[0].sum()))} for at, name in enumerate(names)}
    for key, value in found.items():
        metric, _, at = key.partition("/")
        classes[names[int(at)]][metric] = value
    return classes


def _each_class(cases: Weighted) -> Samples:
    """Score each class against the rest, as "<metric>/<index>"."""
    found = {name: getattr(cases.counts, name).T for name in _BY_CLASS}
    if cases.scored.width <= MANY_CLASSES:
        found["roc_auc"] = [cases.area(under_roc_curve, column) for column in range(cases.scored.width)]
    return {f"{name}/{column}": values for name, each in found.items() for column, values in enumerate(each)}


def curves(subject: Subject, scored: ScoredRows) -> dict[str, Lines]:
    """Of the positive class, or of each of the commonest classes against the rest."""
    names, roc, precision_recall = subject.column_names(scored), Lines(), Lines()
    commonest = sorted(range(len(names)), key=lambda at: -scored.sides(at)[0].sum())[:_MOST_LINES]
    for at in [scored.positive] if scored.is_binary else sorted(commonest):
        positive, negative = scored.sides(at)
        known = (positive | negative) & (scored.own_weights > 0)
        truth, scores, weights = positive[known], scored.estimates[known, at], scored.own_weights[known]
        if truth.any() and not truth.all():
            roc[names[at]] = _line(*roc_curve(truth, scores, sample_weight=weights)[:2])
            precision_recall[names[at]] = _line(*precision_recall_curve(truth, scores, sample_weight=weights)[1::-1])
    return {"roc": roc, "precision_recall": precision_recall} if roc else {}


def calibration(scored: ScoredRows) -> Calibration:
    """Of the positive class's probability; of more classes, that of the likeliest; of labels, all together."""
    weights = scored.own_weights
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
    counts = weights > 0
    odds, truth, weights = logit(chances[counts].clip(_SURE, 1 - _SURE)), truth[counts] == 1, weights[counts]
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


def roc_of_all(scored: ScoredRows) -> Line | None:
    """Return one curve: of the positive class, or of all classes or labels together."""
    columns = [scored.positive] if scored.is_binary else range(scored.width)
    positive, negative = (np.column_stack(own) for own in zip(*map(scored.sides, columns), strict=True))
    weights = np.broadcast_to(scored.own_weights[:, None], positive.shape)
    known = (positive | negative) & (weights > 0)
    if positive[known].all() or not positive[known].any():
        return None
    return _line(*roc_curve(positive[known], scored.estimates[:, columns][known], sample_weight=weights[known])[:2])


def _line(x: np.ndarray, y: np.ndarray) -> Line:
    kept = np.unique(np.linspace(0, len(x) - 1, _MOST_POINTS).round().astype(np.int64))
    return {"x": x[kept].tolist(), "y": y[kept].tolist()}

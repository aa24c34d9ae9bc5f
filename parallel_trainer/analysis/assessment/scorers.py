"""Metrics as functions of the rows' weights. A resample is only other weights, so a thousand are scored at once.

scikit-learn's functions would sort and check the same rows again for each. The tests hold these to them.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from parallel_trainer.analysis.assessment.ranking import RANKED, Ranking
from parallel_trainer.config.built_in import TASK_FREE_METRICS
from parallel_trainer.config.schema import Metric
from parallel_trainer.inference.held_out import Predicted
from parallel_trainer.objectives.counts import Counter, Counts, mean_of_defined, share
from parallel_trainer.support.nested import map_leaves
from parallel_trainer.training.fold.trial import Scoring
from parallel_trainer.training.passes.metrics import metric_figures, shard_scores

Scorer = Callable[[np.ndarray], dict[str, np.ndarray]]
"""From how often each row is drawn, as (rows, resamples), to each figure's value in each resample."""

_Weighted = Callable[[np.ndarray], np.ndarray]  # of the cases' weights
_BY_CLASS = ("sensitivity", "specificity", "precision", "f1")


def scorer_of(predicted: Predicted, scoring: Scoring, decisions: np.ndarray | None = None) -> Scorer:
    """`decisions` take the place of the likeliest classes."""
    fast = [pair for pair in scoring.metrics if is_fast(pair[0]) and predicted.scored is not None]
    slow = replace(scoring, metrics=[pair for pair in scoring.metrics if not is_fast(pair[0])])
    weighted = _Figures(predicted, decisions) if predicted.scored is not None else None
    functions = {metric.title: weighted.of(metric, function) for metric, function in fast} if weighted else {}

    def score(draws: np.ndarray) -> dict[str, np.ndarray]:
        weights = case_weights(predicted, draws) if functions else draws
        found = {title: function(weights) for title, function in functions.items()}
        each = [_by_its_own_code(predicted, slow, column) for column in draws.T] if slow.metrics else []
        for name in dict.fromkeys(name for figures in each for name in figures):
            found[name] = np.array([figures.get(name) for figures in each], float)
        return found

    return score


def class_scorer(predicted: Predicted) -> Scorer:
    """Score each class against the rest, as "<figure>/<index>"."""
    assert predicted.scored is not None
    weighted, width = _Figures(predicted, None), predicted.scored.estimates.shape[1]

    def score(draws: np.ndarray) -> dict[str, np.ndarray]:
        counts = weighted.counts(weights := case_weights(predicted, draws))
        found = {name: getattr(counts, name) for name in _BY_CLASS}
        found["roc_auc"] = [weighted.ranked(column, weights)[0] for column in range(width)]
        return {f"{name}/{column}": values[column] for name, values in found.items() for column in range(width)}

    return score


def is_fast(metric: Metric) -> bool:
    return metric.is_built_in and metric.name not in (*TASK_FREE_METRICS, "interpolated_map")


def case_weights(predicted: Predicted, draws: np.ndarray) -> np.ndarray:
    weights = draws * predicted.weights[:, None]
    rows = predicted.case_rows
    return weights if rows is None or np.array_equal(rows, np.arange(len(weights))) else weights[rows]


class _Figures:
    """What several metrics have in common is computed once for the same weights."""

    def __init__(self, predicted: Predicted, decisions: np.ndarray | None) -> None:
        assert predicted.scored is not None
        self._scored, self._decisions = predicted.scored, decisions
        self._weights: np.ndarray | None = None
        self._known: dict[Any, Any] = {}
        self._ranking = functools.cache(functools.partial(Ranking, predicted))

    def of(self, metric: Metric, function: Any) -> _Weighted:
        scored, name = self._scored, metric.name
        if metric.is_per_row:
            is_decided = name == "accuracy" and self._decisions is not None
            values = (scored.truth == self._decisions if is_decided else function(scored)).astype(np.float64)
            return lambda weights: share(values @ weights, weights.sum(0))
        if name in ("rmse", "r2"):
            return functools.partial(self._of_errors, name)
        if name in RANKED:
            columns, at = (
                [scored.positive] if scored.is_binary else range(scored.estimates.shape[1]),
                RANKED.index(name),
            )
            return lambda weights: np.mean([self.ranked(column, weights)[at] for column in columns], axis=0)
        return lambda weights: _of_counts(name, metric.args.get("average"), self.counts(weights))

    def counts(self, weights: np.ndarray) -> Counts:
        return self._once("counts", weights, lambda: self._counter(weights))

    def ranked(self, column: int, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._once(column, weights, lambda: self._ranking(column)(weights))

    @functools.cached_property
    def _counter(self) -> Counter:
        return Counter(self._scored, self._decisions)

    def _once(self, key: Any, weights: np.ndarray, compute: Callable[[], Any]) -> Any:
        if weights is not self._weights:
            self._weights, self._known = weights, {}
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def _of_errors(self, name: str, weights: np.ndarray) -> np.ndarray:
        truth = self._scored.truth.astype(np.float64)
        centred, total = truth - truth.mean(0), weights.sum(0)
        error = share(np.square(self._scored.estimates - truth).T @ weights, total)
        if name == "rmse":
            return np.sqrt(error).mean(0)
        square = share(np.square(centred).T @ weights, total)
        variance = square - np.square(share(centred.T @ weights, total))
        return (1 - share(error, np.where(variance > 1e-12 * square, variance, 0))).mean(0)


def _of_counts(name: str, average: str | None, counts: Counts) -> np.ndarray:
    if name == "mcc":
        return counts.mcc
    if name == "balanced_accuracy":
        return mean_of_defined(counts.sensitivity)
    if average == "micro":
        return share(2 * counts.hits.sum(0), (counts.true + counts.decided).sum(0))
    if average == "weighted":
        return share(np.nansum(counts.f1 * counts.true, 0), counts.true.sum(0))
    return mean_of_defined(counts.f1) if average else counts.overall(getattr(counts, name))


def _by_its_own_code(predicted: Predicted, scoring: Scoring, draws: np.ndarray) -> dict[str, float | None]:
    """Call the metrics on the rows that were drawn. A resample on which one fails leaves all undefined."""
    places = np.repeat(np.arange(len(draws)), draws.astype(np.int64))
    outputs, targets = map_leaves(lambda array: array[places], (predicted.outputs, predicted.targets))
    weights = predicted.weights[places] if scoring.config.data.weights else None
    if not len(places):
        return {}
    try:
        scores = shard_scores(scoring, outputs, targets, len(places), weights)
        return metric_figures(scoring, scores, outputs, targets, weights)
    except (ValueError, ZeroDivisionError, IndexError):
        return {}

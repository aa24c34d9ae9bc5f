"""The bootstrap: the same seeded resamples of rows, or of whole groups, for everything that is scored.

A resample is how often each row is drawn. The built-in metrics take that as weights, for many resamples at once. Any
other metric is called on the drawn rows, once for each resample.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from parallel_trainer.config.built_in import RANKING_METRICS, TASK_FREE_METRICS
from parallel_trainer.config.schema import Metric
from parallel_trainer.objectives.counts import mean_of_defined
from parallel_trainer.objectives.metrics import Weighted
from parallel_trainer.storage.results.held_out import Predicted
from parallel_trainer.support.nested import map_leaves
from parallel_trainer.training.fold.trial import Scoring
from parallel_trainer.training.passes.metrics import metric_values, shard_scores

Samples = dict[str, np.ndarray]
"""Each metric's value in each resample."""

Scorer = Callable[[np.ndarray], Samples]
"""Takes how often each row is drawn, as (resamples, rows)."""

_MOST_RESAMPLES, _FEWEST_RESAMPLES = 1000, 200
_MOST_WORK = 2 * 10**8  # values times resamples, past which there are fewer resamples
_BLOCK_VALUES = 2**17  # that stay in the cache


class Resampler:
    """`groups` has a label for each of `rows`, which are all that are ever held out. `values` sizes the work."""

    def __init__(self, rows: np.ndarray, groups: np.ndarray | None, values: int) -> None:
        units = np.arange(len(rows)) if groups is None else np.unique(groups, return_inverse=True)[1]
        self.units = int(units.max()) + 1
        self.count = int(np.clip(_MOST_WORK // values, _FEWEST_RESAMPLES, _MOST_RESAMPLES))
        self.unit_of = np.zeros(rows.max() + 1, np.int64)
        self.unit_of[rows] = units

    def samples(self, passes: Sequence[Predicted], scorers: Sequence[Scorer]) -> Samples:
        """Return the mean over the passes in each resample."""
        blocks = [(self.score(drawn, passes, scorers), len(drawn)) for drawn in self.draws(passes)]
        return _joined(*zip(*blocks, strict=True))

    def score(self, drawn: np.ndarray, passes: Sequence[Predicted], scorers: Sequence[Scorer]) -> Samples:
        each = zip(passes, scorers, strict=True)
        return _mean([score(drawn.take(self.unit_of[own.rows], axis=1)) for own, score in each])

    def draws(self, passes: Sequence[Predicted]) -> Iterator[np.ndarray]:
        """Yield how often each unit is drawn, as (resamples, units), in blocks that are small enough to score."""
        most = max(1, _BLOCK_VALUES // max(self.units, *map(size_of, passes)))
        generator = np.random.default_rng(0)
        for first in range(0, self.count, most):
            each = (generator.integers(self.units, size=self.units) for _ in range(min(most, self.count - first)))
            yield np.array([np.bincount(drawn, minlength=self.units) for drawn in each], np.float64)


def values_of(passes: Sequence[Predicted], scorers: Sequence[Scorer]) -> dict[str, float]:
    """Return the metrics on the rows as they are."""
    found = _mean([score(np.ones((1, len(own.rows)))) for own, score in zip(passes, scorers, strict=True)])
    return {name: float(values[0]) for name, values in found.items()}


def size_of(predicted: Predicted) -> int:
    return len(predicted.rows if predicted.case_rows is None else predicted.case_rows)


def scorer_of(predicted: Predicted, scoring: Scoring) -> Scorer:
    at_once = [pair for pair in scoring.metrics if takes_draws(pair[0]) and predicted.scored is not None]
    in_turn = replace(scoring, metrics=[pair for pair in scoring.metrics if not takes_draws(pair[0])])
    by_case = {
        metric.title: function(predicted.scored).astype(np.float64) for metric, function in at_once if metric.is_per_row
    }

    def score(draws: np.ndarray) -> Samples:
        found = {}
        if at_once:
            cases = cases_of(predicted, draws)
            for metric, function in at_once:
                found[metric.title] = cases.mean(by_case[metric.title]) if metric.is_per_row else function(cases)
        if in_turn.metrics:
            found |= _joined([_on_drawn_rows(predicted, in_turn, own) for own in draws], [1] * len(draws))
        return found

    return score


def scorer_within_folds(predicted: Predicted, scoring: Scoring) -> Scorer:
    """Score each fold apart. A fold counts by how much of it was drawn: a group drawn twice counts twice."""
    folds = [predicted.folds == fold for fold in np.unique(predicted.folds)]
    scorers = [scorer_of(predicted.only(chosen), scoring) for chosen in folds]

    def score(draws: np.ndarray) -> Samples:
        each = [scorer(draws[:, chosen]) for scorer, chosen in zip(scorers, folds, strict=True)]
        return _mean(each, np.transpose([draws[:, chosen].mean(axis=1) for chosen in folds]))

    return score


def takes_draws(metric: Metric) -> bool:
    return metric.is_built_in and metric.name not in TASK_FREE_METRICS


def cases_of(predicted: Predicted, draws: np.ndarray) -> Weighted:
    """A row's cases, such as its pixels, are drawn with it."""
    assert predicted.scored is not None and predicted.case_rows is not None
    return Weighted(predicted.scored, draws.take(predicted.case_rows, axis=1))


def ranked_titles(scoring: Scoring) -> list[str]:
    return [metric.title for metric, _ in scoring.metrics if metric.name in RANKING_METRICS]


def has_pooled_ranking(passes: Iterable[Predicted]) -> bool:
    """Whether a class is missing from some fold, so that the rows of all folds are ranked together."""
    each = [own.scored for own in passes if own.scored]
    return not all(scored.ranks_within_folds(column) for scored in each for column in range(scored.width))


def _on_drawn_rows(predicted: Predicted, scoring: Scoring, draws: np.ndarray) -> Samples:
    """Score one resample. If a metric fails on it, all are undefined."""
    places = np.repeat(np.arange(len(predicted.rows)), draws[: len(predicted.rows)].astype(np.int64))
    if not len(places):
        return {}
    outputs, targets = map_leaves(lambda array: array[places], (predicted.outputs, predicted.targets))
    weights = predicted.weights[places] if scoring.config.data.weights else None
    try:
        scores = shard_scores(scoring, outputs, targets, len(places), weights)
        found = metric_values(scoring, scores, outputs, targets, weights)
    except (ValueError, ZeroDivisionError, IndexError):
        return {}
    return {name: np.array([value], np.float64) for name, value in found.items()}


def _joined(blocks: Sequence[Samples], sizes: Sequence[int]) -> Samples:
    """Concatenate blocks of resamples. A metric is undefined in a block that lacks it."""
    return {
        name: np.concatenate([own.get(name, np.full(size, np.nan)) for own, size in zip(blocks, sizes, strict=True)])
        for name in dict.fromkeys(name for own in blocks for name in own)
    }


def _mean(each: Sequence[Samples], weights: np.ndarray | float = 1.0) -> Samples:
    """Average the same resamples over passes or folds, wherever a metric is defined."""
    undefined = {name: np.full_like(values, np.nan) for own in each for name, values in own.items()}
    return {
        name: mean_of_defined(np.transpose([own.get(name, missing) for own in each]), weights)
        for name, missing in undefined.items()
    }

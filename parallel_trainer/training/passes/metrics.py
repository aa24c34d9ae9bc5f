"""Calls the config's metrics: those that are means over rows shard by shard, and the others on all rows at once."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from parallel_trainer.config.built_in import TASK_FREE_METRICS
from parallel_trainer.config.schema import Metric
from parallel_trainer.interface.results import MetricValues
from parallel_trainer.objectives.conventions import Function, ScikitLearnMetric, weights_keyword
from parallel_trainer.objectives.metrics import Weighted
from parallel_trainer.objectives.scored_rows import ScoredRows, read
from parallel_trainer.objectives.terms import Totals
from parallel_trainer.runtime.estimates import probabilities_warning
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import leaves, map_leaves
from parallel_trainer.training.fold.trial import Scoring
from parallel_trainer.training.types.spool import release


def shard_scores(scoring: Scoring, outputs: Any, targets: Any, rows: int, weights: np.ndarray | None) -> Totals:
    """Return each per-row metric's sum and weight. A single number is taken as the mean of the shard's rows."""
    totals: Totals = {}
    for name, value, each in _values(scoring, outputs, targets, weights, per_row=True):
        values = _numbers(name, value)
        if values.ndim == 0:
            values = np.full(rows, values)
        elif values.ndim > 1:
            values = values.reshape(len(values), -1).mean(1)
        if each is None:
            totals[name] = float(values.sum()), len(values)
        elif len(each) == len(values):
            totals[name] = float((values * each).sum()), float(each.sum())
        else:
            raise InputError(f"The metric {name} gave {len(values)} values for {rows} rows. Give one each.", "metrics")
    return totals


def mean_scores(scores: Totals) -> MetricValues:
    return {name: _defined(total / weight) if weight else None for name, (total, weight) in scores.items()}


def metric_values(
    scoring: Scoring, scores: Totals, outputs: Any, targets: Any, weights: np.ndarray | None
) -> MetricValues:
    """Return every metric's values, in the config's order. Each number of a list gets a name of its own."""
    found = mean_scores(scores)
    for name, value, _ in _values(scoring, outputs, targets, weights, per_row=False):
        values = _numbers(name, value)
        if values.size == 1:
            found[name] = _defined(values.item())
        else:
            found |= {f"{name}/{at}": _defined(one) for at, one in enumerate(values.reshape(-1).tolist())}
    titles = [f"{metric.title}/" for metric, _ in scoring.metrics]
    return {name: value for title in titles for name, value in found.items() if f"{name}/".startswith(title)}


def outputs_warning(scoring: Scoring, outputs: Any) -> str | None:
    return probabilities_warning(outputs, scoring.targets.task, scoring.config.model.returns)


def call_own_metric(
    scoring: Scoring, metric: Metric, function: Function, outputs: Any, targets: Any, **more: Any
) -> Any:
    """Call a metric that takes the outputs and the targets as tensors."""
    kind, returns = scoring.targets, scoring.config.model.returns
    if metric.name == "dice" and scoring.config.model.class_axis == -1:
        outputs, targets = outputs.movedim(-1, 1), targets.movedim(-1, 1) if targets.shape == outputs.shape else targets
    if metric.name == "dice" and returns in ("probabilities", "log_probabilities"):
        outputs = torch.logit(outputs.exp() if returns == "log_probabilities" else outputs)
    if not scoring.config.data.encode_labels and kind.classes and not metric.is_built_in:
        labels = torch.from_numpy(kind.labels_of(targets.numpy()))
        targets = labels if scoring.config.train.precision == "float64" else labels.float()
    return function(outputs, targets, **more)


def takes_scored_rows(scoring: Scoring, metric: Metric, function: Function) -> bool:
    if isinstance(function, ScikitLearnMetric):
        return scoring.targets.task != "regression"
    return metric.is_built_in and metric.name not in TASK_FREE_METRICS


def takes_weights(metric: Metric, function: Function) -> bool:
    return metric.is_built_in or metric.is_per_row or weights_keyword(function) is not None


def read_scored_rows(
    scoring: Scoring, outputs: Any, targets: Any, weights: np.ndarray | None, returns: str | None
) -> ScoredRows:
    """`returns` says what the outputs are, as `model.returns` does."""
    kind, axis = scoring.targets, scoring.config.model.class_axis
    given = outputs, targets, kind.task, kind.ignore_index, weights
    return read(*given, returns=returns, class_axis=axis, positive=scoring.positive)


def _values(
    scoring: Scoring, outputs: Any, targets: Any, weights: np.ndarray | None, *, per_row: bool
) -> Iterator[tuple[str, Any, np.ndarray | None]]:
    """Yield each value's name, what its metric gave, and the weights that go with that."""
    scored, cases = None, None  # read once, and only if a metric needs them
    for metric, function in scoring.metrics:
        if metric.is_per_row != per_row:
            continue
        own = weights if metric.weighted else None
        if not takes_scored_rows(scoring, metric, function):
            keyword = weights_keyword(function) if own is not None else None
            more = {keyword: torch.tensor(own)} if keyword else {}
            value = call_own_metric(scoring, metric, function, *map_leaves(_tensor, (outputs, targets)), **more)
            for name, item in _named(metric.title, value):
                if per_row and own is not None and not keyword and np.ndim(item) == 0:
                    message = f"The metric {name} gives one number for many rows, so data.weights cannot count."
                    raise InputError(f"{message} Give a value for each row, or take a parameter `weights`.", "metrics")
                yield name, item, own
            map_leaves(release, (outputs, targets))
            continue
        scored = scored or read_scored_rows(scoring, outputs, targets, weights, scoring.config.model.returns)
        if isinstance(function, ScikitLearnMetric):
            yield metric.title, function.on_classes(scored, scoring.targets.classes, is_weighted=own is not None), own
        elif per_row:
            yield metric.title, function(scored), scored.weights
        else:
            cases = cases or Weighted(scored)
            yield metric.title, function(cases) if cases.weights.any() else math.nan, None


def _tensor(array: np.ndarray) -> torch.Tensor:
    """A copy, which the metric may overwrite. Of outputs on disk, only the pages that it writes are copied."""
    return torch.from_numpy(array) if isinstance(array, np.memmap) else torch.tensor(array)


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value.detach() if isinstance(value, torch.Tensor) else value).astype(np.float64)
    except (TypeError, ValueError, RuntimeError):
        message = f"The metric {name} gave a {type(value).__name__}. Return a number, or a list or dict of numbers."
        raise InputError(message, "metrics") from None


def _defined(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _named(title: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A dict's keys name its values, and the key "" stands for the metric's own title. A list is one value."""
    for path, item in leaves(value, title, is_leaf=lambda item: not isinstance(item, Mapping)):
        yield path.replace("//", "/").removesuffix("/"), item

"""Brings whatever a loss returns into one form: named terms, each a sum and its weight."""

import functools
import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.objectives.reading import can_read
from parallel_trainer.support.errors import InputError

Totals = dict[str, tuple[float, float]]
"""For each term of a loss, its sum and its weight over some rows."""

Weight = float | Tensor
"""A weight that was computed on a GPU, or in a trace, stays a tensor until its shard has ended."""


class Term(NamedTuple):
    name: str
    total: Tensor
    weight: Weight
    by_rows: bool  # its weight is that of the rows, whatever the rows hold
    is_scalar: bool = False  # the loss gave one number, which is taken for a mean over the rows

    @property
    def is_trained(self) -> bool:
        return not self.name.startswith(LOGGED)

    def read(self) -> tuple[float, float]:
        """Return the sum and the weight. A shard that has no valid target may give 0/0, which counts as 0."""
        total, weight = self.total.item(), float(self.weight)
        if not 0 <= weight < math.inf:
            raise InputError(f"{self.name} has the weight {weight}. A weight must be finite and 0 or more.", "loss")
        return total if weight or abs(total) > 0 else 0.0, weight


def weight_of(values: Tensor, times: float = 1) -> Weight:
    """Return `times` the sum of the values."""
    total = values.detach().sum() if values.ndim else values.detach()
    return scaled(float(total) if can_read(total) else total, times)


def scaled(weight: Weight, factor: float) -> Weight:
    return weight if factor == 1 else factor * (weight.double() if isinstance(weight, Tensor) else weight)


def terms_of(
    value: Any, rows: int, weights: Tensor | None = None, title: str = "loss", *, is_training: bool = False
) -> list[Term]:
    """Read the value that a loss gave for a shard of `rows` rows, and apply row `weights` that it did not see.

    In training a term's weight stays what it is without them. If each batch were divided by its own rows' weights, a
    heavy row would count for less the smaller the batches are.
    """
    named = {title: value}
    logged: Mapping[str, Any] = {}
    if isinstance(value, Mapping):
        logged = value["log"] if isinstance(value.get("log"), Mapping) else {}
        named = {f"{title}/{name}": item for name, item in value.items() if not (name == "log" and item is logged)}
    terms = [
        _term(name, item, rows) if weights is None else _weighted(name, item, weights, by_count=is_training)
        for name, item in named.items()
    ]
    return terms + [logged_term(name, item, rows, weights) for name, item in logged.items()] if logged else terms


def logged_term(name: str, value: Any, rows: int, weights: Tensor | None = None) -> Term:
    """Read a value that is not trained on. It may also be a plain number, or hold booleans or counts."""
    if isinstance(value, numbers.Real):
        value = torch.tensor(float(value), dtype=torch.float64)
    if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], Tensor):
        value = value[0].detach().double(), value[1]
    elif isinstance(value, Tensor):
        value = value.detach().double()
        if weights is not None and value.shape[:1] == weights.shape:
            return _weighted(LOGGED + name, value, weights)
    return _term(LOGGED + name, value, rows)


def is_finite(totals: Totals) -> bool:
    """A logged value may be undefined, and harms nothing."""
    return all(math.isfinite(total) or name.startswith(LOGGED) for name, (total, _) in totals.items())


def spread(weights: Tensor, values: Tensor) -> Tensor:
    """Shape the rows' weights to broadcast against values whose first axis is the row."""
    return weights.view(-1, *[1] * (values.ndim - 1))


def add_totals(totals: Totals, more: Totals) -> None:
    for name, (total, weight) in more.items():
        earlier_total, earlier_weight = totals.get(name, (0.0, 0.0))
        totals[name] = earlier_total + total, earlier_weight + weight


def totals_of(terms: Iterable[Term]) -> Totals:
    """Read the terms, and add those of one name in their order."""
    totals: Totals = {}
    for term in terms:
        add_totals(totals, {term.name: term.read()})
    return totals


def loss_values(totals: Totals) -> dict[str, float | None]:
    """Return each term's mean, their sum as "loss", and then the logged values. A term of no weight has no mean."""
    means = {name: total / weight if weight else None for name, (total, weight) in sorted(totals.items())}
    logged = {name: means.pop(name) for name in list(means) if name.startswith(LOGGED)}
    defined = [mean for mean in means.values() if mean is not None]
    # From Python 3.12 on, sum() rounds in another way.
    values = {"loss": functools.reduce(operator.add, defined, 0.0) if defined else None, **means}
    return values | {name: mean if math.isfinite(mean or 0) else None for name, mean in logged.items()}


def _weighted(name: str, value: Any, weights: Tensor, *, by_count: bool = False) -> Term:
    if not isinstance(value, Tensor) or value.shape[:1] != weights.shape:
        raise InputError(
            f"{name} is already summed over the rows, so data.weights cannot be applied to it. Return a value "
            "per row, or give the loss a parameter called `weights` and return the pair (sum, weight).",
            "loss",
        )
    weight = value.numel() if by_count else weight_of(weights, value.numel() // len(weights))
    return Term(name, (value * spread(weights, value)).sum(), weight, by_rows=value.ndim == 1)


def _term(name: str, value: Any, rows: int) -> Term:
    if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], Tensor):
        total, weight = value
        weight = weight_of(weight) if isinstance(weight, Tensor) else float(weight)
        return Term(name, total.sum() if total.ndim else total, weight, by_rows=False)
    if not isinstance(value, Tensor):
        raise InputError(
            f"{name} is a {type(value).__name__}. A loss must return a tensor with a value per row, "
            'a pair (sum, weight), a scalar tensor, or a dict of these. Values to log go in a dict under "log".',
            "loss",
        )
    if value.ndim == 0:
        return Term(name, value * rows, rows, by_rows=True, is_scalar=True)
    if value.ndim == 1 and len(value) == rows:
        return Term(name, value.sum(), rows, by_rows=True)
    return Term(name, value.sum(), value.numel(), by_rows=False)

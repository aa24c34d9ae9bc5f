"""Brings whatever a loss returns into one form: named terms, each a sum and its weight."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from parallel_trainer.errors import InputError
from parallel_trainer.objectives.reading import can_read

Totals = dict[str, tuple[float, float]]
"""For each term of a loss, its sum and its weight over some rows."""

Weight = float | Tensor
"""A weight that was computed on a GPU, or in a record, stays a tensor until its shard has ended."""


class Term(NamedTuple):
    name: str
    total: Tensor
    weight: Weight
    by_rows: bool  # its weight is that of the rows, whatever the rows hold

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


def terms_of(value: Any, rows: int, weights: Tensor | None = None) -> list[Term]:
    """Read the value that a loss gave for a shard of `rows` rows, and apply row `weights` that it did not see."""
    named = {f"loss/{name}": item for name, item in value.items()} if isinstance(value, Mapping) else {"loss": value}
    return [
        _term(name, item, rows) if weights is None else _weighted(name, item, weights) for name, item in named.items()
    ]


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


def loss_figures(totals: Totals) -> dict[str, float | None]:
    """Return each term's mean, and their sum as "loss". A term of no weight has no mean."""
    means = {name: total / weight if weight else None for name, (total, weight) in sorted(totals.items())}
    defined = [mean for mean in means.values() if mean is not None]
    # From Python 3.12 on, sum() rounds in another way.
    return {"loss": functools.reduce(operator.add, defined, 0.0) if defined else None, **means}


def _weighted(name: str, value: Any, weights: Tensor) -> Term:
    if not isinstance(value, Tensor) or value.shape[:1] != weights.shape:
        raise InputError(
            f"{name} is already summed over the rows, so data.weights cannot be applied to it. Return a value "
            "per row, or give the loss a parameter called `weights` and return the pair (sum, weight).",
            "loss",
        )
    weight = weight_of(weights, value.numel() // len(weights))
    return Term(name, (value * spread(weights, value)).sum(), weight, by_rows=value.ndim == 1)


def _term(name: str, value: Any, rows: int) -> Term:
    if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], Tensor):
        total, weight = value
        weight = weight_of(weight) if isinstance(weight, Tensor) else float(weight)
        return Term(name, total.sum() if total.ndim else total, weight, by_rows=False)
    if not isinstance(value, Tensor):
        raise InputError(
            f"{name} is a {type(value).__name__}. A loss must return a tensor with a value per row, "
            "a pair (sum, weight), a scalar tensor, or a dict of these.",
            "loss",
        )
    if value.ndim == 0:
        return Term(name, value * rows, rows, by_rows=True)
    if value.ndim == 1 and len(value) == rows:
        return Term(name, value.sum(), rows, by_rows=True)
    return Term(name, value.sum(), value.numel(), by_rows=False)

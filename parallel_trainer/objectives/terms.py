"""Brings whatever a loss returns into one form: named terms, each a sum and its weight."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from parallel_trainer.errors import InputError

Totals = dict[str, tuple[float, float]]
"""For each term of a loss, its sum and its weight over some rows."""


class Term(NamedTuple):
    name: str
    total: Tensor
    weight: float
    by_rows: bool  # its weight is the number of rows, whatever the rows hold


def terms_of(value: Any, rows: int) -> list[Term]:
    """Read the value that a loss gave for a shard of `rows` rows."""
    if isinstance(value, Mapping):
        return [_term(f"loss/{name}", item, rows) for name, item in value.items()]
    return [_term("loss", value, rows)]


def add_totals(totals: Totals, more: Totals) -> None:
    for name, (total, weight) in more.items():
        earlier_total, earlier_weight = totals.get(name, (0.0, 0.0))
        totals[name] = earlier_total + total, earlier_weight + weight


def loss_figures(totals: Totals) -> dict[str, float | None]:
    """Return each term's mean, and their sum as "loss". A term of no weight has no mean."""
    means = {name: total / weight if weight else None for name, (total, weight) in sorted(totals.items())}
    defined = [mean for mean in means.values() if mean is not None]
    return {"loss": sum(defined) if defined else None, **means}


def _term(name: str, value: Any, rows: int) -> Term:
    if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], Tensor):
        total, weight = value
        weight = float(weight.detach().sum() if isinstance(weight, Tensor) else weight)
        if not 0 <= weight < math.inf:
            raise InputError(f"{name} has the weight {weight}. A weight must be finite and 0 or more.", "loss")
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

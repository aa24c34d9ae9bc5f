"""A shard's forward pass, through the model and the loss."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallel_trainer.objectives.losses import FromModel
from parallel_trainer.objectives.terms import Term, terms_of
from parallel_trainer.training.model.calls import call, pick
from parallel_trainer.training.protocol import Subset
from parallel_trainer.training.reduction.gradient_sum import TermGroup
from parallel_trainer.training.trial import Trial


class Given(NamedTuple):
    """What a shard's forward pass is given."""

    inputs: Any
    target: Any
    weights: Tensor | None  # of the rows
    rows: int


class Pass(NamedTuple):
    """What one forward pass gave. `output` is None where the model gave only losses."""

    output: Any
    target: Any
    terms: list[Term]
    state: Any = None  # that a recurrent model carries on


def forward(
    trial: Trial, model: nn.Module, pair: tuple[Any, Any], rows: int, weights: Tensor | None, subset: int
) -> Pass:
    (inputs, target), loss, field = pair, trial.loss, trial.config.model.output
    labelled = subset != Subset.UNLABELLED
    if not isinstance(loss, FromModel):
        output = pick(call(model, inputs), field, "model.output")
        return Pass(output, target, score(trial, output, target, rows, weights) if labelled else [])
    whole = call(model, inputs, **({loss.targets_as: target if labelled else None} if loss.targets_as else {}))
    if loss.field is None and subset == Subset.TRAINING:
        return Pass(None, target, terms_of(whole, rows, weights))
    value = pick(whole, loss.field, "loss.args.field") if labelled and loss.field is not None else {}
    return Pass(pick(whole, field, "model.output"), target, terms_of(value, rows, weights))


def score(trial: Trial, output: Any, target: Any, rows: int, weights: Tensor | None) -> list[Term]:
    assert not isinstance(trial.loss, FromModel)
    if weights is not None and trial.loss_takes_weights:
        return terms_of(trial.loss(output, target, weights=weights), rows)
    return terms_of(trial.loss(output, target), rows, weights)


def precision(trial: Trial, device_type: str) -> AbstractContextManager[Any]:
    return torch.autocast(device_type, torch.bfloat16) if trial.config.train.precision == "bfloat16" else nullcontext()


def term_groups(terms: list[Term], counts: Callable[[Term], bool] = lambda term: True) -> dict[TermGroup, Tensor]:
    """Return the sums to take the gradient of: one for the terms that count by rows, and one for each other."""
    by_rows = tuple(sorted([term.name for term in terms if term.by_rows]))
    groups: dict[TermGroup, Tensor] = {}
    for term in terms:
        if term.total.requires_grad and counts(term):
            group = by_rows if term.by_rows else (term.name,)
            groups[group] = groups[group] + term.total if group in groups else term.total
    return groups

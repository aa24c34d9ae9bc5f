"""A shard's forward pass, through the model and the loss."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from parallel_trainer.objectives.losses import FromModel
from parallel_trainer.objectives.terms import Term, terms_of
from parallel_trainer.training.model.calls import call, pick
from parallel_trainer.training.protocol import Subset
from parallel_trainer.training.trial import Trial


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

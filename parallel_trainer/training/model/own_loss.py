"""A loss with parameters, such as ArcFace's centres. They become the model's, as "loss/<name>".

The loss itself is no layer of the model, since `nn.Sequential` would call it.
"""

from typing import Any

from torch import nn

from parallel_trainer.config.built_in import OF_THE_LOSS
from parallel_trainer.objectives.conventions import module_of, outputs_first
from parallel_trainer.training.trial import Trial

_ATTRIBUTE = "parallel_trainer_loss"


def adopt_loss(model: nn.Module, loss: nn.Module) -> None:
    vars(model)[_ATTRIBUTE] = [outputs_first(loss)]
    for name, parameter in loss.named_parameters():
        model.register_parameter(OF_THE_LOSS + name.replace(".", "/"), parameter)


def losses_of(trial: Trial, model: nn.Module) -> list[Any]:
    """Return the losses that go with this model."""
    own: list[Any] = vars(model)[_ATTRIBUTE] if trial.new_loss else trial.losses
    return own


def loss_modules(trial: Trial, model: nn.Module) -> list[nn.Module]:
    return [module for module in map(module_of, losses_of(trial, model)) if module is not None]

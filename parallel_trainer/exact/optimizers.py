"""The fused kernels of SGD and Adam, in single operations."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.exact.arithmetic import times
from parallel_trainer.exact.functions import sqrt
from parallel_trainer.exact.rules import NoExactForm, number, rule
from parallel_trainer.support import elementary

Tensors = Sequence[Tensor]


def _descent(gradient: Tensor, weight: Tensor, decay: float, maximize: bool, scaling: dict[str, Any]) -> Tensor:
    if any(own is not None for own in scaling.values()):
        raise NoExactForm("scaled gradients")
    gradient = -gradient if maximize else gradient
    return (weight * decay).add_(gradient) if decay else gradient


@rule("_fused_sgd_")
def _sgd(
    weights: Tensors,
    gradients: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Tensor | float,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    **scaling: Any,
) -> None:
    for weight, gradient, velocity in itertools.zip_longest(weights, gradients, velocities):
        step = _descent(gradient, weight, weight_decay, maximize, scaling)
        if velocity is not None:
            velocity.copy_(step) if is_first_step else velocity.mul_(momentum).add_(times(step, 1 - dampening))
            step = (velocity * momentum).add_(step) if nesterov else velocity
        weight.sub_(step * number(lr))


def _adam(
    decoupled: bool,
    *lists: Tensors,
    lr: Tensor | float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    **scaling: Any,
) -> None:
    for weight, given, first, second, largest, steps in itertools.zip_longest(*lists):
        gradient = _descent(given, weight, 0 if decoupled else weight_decay, maximize, scaling)
        if decoupled and weight_decay:
            weight.mul_(1 - number(lr) * weight_decay)
        scratch = gradient - first
        first.add_(scratch.mul_(1 - beta1))
        second.mul_(beta2).add_(torch.mul(gradient, 1 - beta2, out=scratch).mul_(gradient))
        root = sqrt(torch.maximum(largest, second, out=largest) if amsgrad else second)
        of_first, of_second = (1 - elementary.power(beta, number(steps)) for beta in (beta1, beta2))
        torch.div(first, root.add_(eps * math.sqrt(of_second)), out=scratch)
        weight.sub_(scratch.mul_(number(lr) * math.sqrt(of_second) / of_first))


rule("_fused_adam_")(functools.partial(_adam, False))
rule("_fused_adamw_")(functools.partial(_adam, True))

"""Update rules. Each equals its namesake in `torch.optim`, where it has one.

A rule steps spans of the flat weights in place. `torch.optim` itself is not used: its first optimizer costs
seconds of imports, and its bookkeeping outweighs the arithmetic of a small model. SGD and Adam call the same
kernels as `torch.optim`'s `fused=True`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from parallel_trainer.support import private_api

Spans = list[Tensor]


class Rates(NamedTuple):
    """The settings that may change from one step, or one layer, to the next."""

    lr: float
    momentum: float  # Adam's first beta
    weight_decay: float


class Rule(Protocol):
    @property
    def slots(self) -> Sequence[str]:
        """The names of the vectors of state, each as long as the weights and zero at first."""

    def step(self, weights: Spans, gradients: Spans, state: list[Spans], rates: Rates, count: int) -> None:
        """Take step number `count`, from 1. `state` has spans for each slot. Gradients may be overwritten."""


@dataclass(frozen=True)
class SGD:
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    @property
    def slots(self) -> Sequence[str]:
        return ["momentum_buffer"] if self.momentum else []

    def step(self, weights: Spans, gradients: Spans, state: list[Spans], rates: Rates, count: int) -> None:
        private_api.fused_step("sgd")(
            weights,
            gradients,
            state[0] if rates.momentum else [],
            weight_decay=rates.weight_decay,
            momentum=rates.momentum,
            lr=rates.lr,
            dampening=self.dampening,
            nesterov=self.nesterov,
            maximize=False,
            is_first_step=count == 1,
        )


@dataclass(frozen=True)
class CaffeSGD:
    """The rate is inside the velocity, so a new rate takes hold only as the old velocity fades."""

    momentum: float
    slots: Sequence[str] = ("velocity",)

    def step(self, weights: Spans, gradients: Spans, state: list[Spans], rates: Rates, count: int) -> None:
        for part, gradient, velocity in zip(weights, gradients, *state, strict=True):
            if rates.weight_decay:
                gradient.add_(part, alpha=rates.weight_decay)
            part.add_(velocity.mul_(rates.momentum).sub_(gradient, alpha=rates.lr))


@dataclass(frozen=True)
class Adam:
    betas: Sequence[float]
    eps: float
    amsgrad: bool
    decoupled: bool = False

    @property
    def slots(self) -> Sequence[str]:
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + self.amsgrad]

    def step(self, weights: Spans, gradients: Spans, state: list[Spans], rates: Rates, count: int) -> None:
        private_api.fused_step("adamw" if self.decoupled else "adam")(
            weights,
            gradients,
            state[0],
            state[1],
            state[2] if self.amsgrad else [],
            [torch.scalar_tensor(count, dtype=torch.float32, device=weights[0].device)] * len(weights),
            lr=rates.lr,
            beta1=rates.momentum,
            beta2=self.betas[1],
            weight_decay=rates.weight_decay,
            eps=self.eps,
            amsgrad=self.amsgrad,
            maximize=False,
        )


@dataclass(frozen=True)
class AdamW(Adam):
    decoupled: bool = True


@dataclass(frozen=True)
class Adadelta:
    rho: float
    eps: float
    slots: Sequence[str] = ("square_avg", "acc_delta")

    def step(self, weights: Spans, gradients: Spans, state: list[Spans], rates: Rates, count: int) -> None:
        for part, gradient, square_avg, acc_delta in zip(weights, gradients, *state, strict=True):
            if rates.weight_decay:
                gradient.add_(part, alpha=rates.weight_decay)
            square_avg.mul_(self.rho).addcmul_(gradient, gradient, value=1 - self.rho)
            delta = acc_delta.add(self.eps).div_(square_avg.add(self.eps)).sqrt_().mul_(gradient)
            acc_delta.mul_(self.rho).addcmul_(delta, delta, value=1 - self.rho)
            part.sub_(delta, alpha=rates.lr)


RULES: dict[str, Callable[..., Rule]] = {
    "sgd": SGD,
    "caffe_sgd": CaffeSGD,
    "asgd": SGD,  # its running mean is an `Average`
    "adam": Adam,
    "adamw": AdamW,
    "adadelta": Adadelta,
}

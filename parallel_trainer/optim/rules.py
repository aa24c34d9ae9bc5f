"""Update rules, each equal to its namesake in `torch.optim`.

A rule steps a span of the flat weights in place. `torch.optim` itself is not used: its first optimizer costs
seconds of imports, and its bookkeeping outweighs the arithmetic of a small model. SGD and Adam call the same
kernels as `torch.optim`'s `fused=True`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Rule(Protocol):
    @property
    def slots(self) -> Sequence[str]:
        """The names of the vectors of state, each as long as the weights and zero at first."""

    def step(self, weights: Tensor, gradient: Tensor, state: list[Tensor], lr: float, count: int) -> None:
        """Take step number `count`, from 1. The gradient may be overwritten."""


@dataclass(frozen=True)
class SGD:
    momentum: float
    dampening: float
    nesterov: bool
    weight_decay: float

    @property
    def slots(self) -> Sequence[str]:
        return ["momentum_buffer"] if self.momentum else []

    def step(self, weights: Tensor, gradient: Tensor, state: list[Tensor], lr: float, count: int) -> None:
        torch._fused_sgd_(
            [weights],
            [gradient],
            state,
            weight_decay=self.weight_decay,
            momentum=self.momentum,
            lr=lr,
            dampening=self.dampening,
            nesterov=self.nesterov,
            maximize=False,
            is_first_step=count == 1,
        )


@dataclass(frozen=True)
class Adam:
    betas: Sequence[float]
    eps: float
    amsgrad: bool
    weight_decay: float
    decoupled: bool = False

    @property
    def slots(self) -> Sequence[str]:
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + self.amsgrad]

    def step(self, weights: Tensor, gradient: Tensor, state: list[Tensor], lr: float, count: int) -> None:
        (torch._fused_adamw_ if self.decoupled else torch._fused_adam_)(
            [weights],
            [gradient],
            state[:1],
            state[1:2],
            state[2:],
            [torch.scalar_tensor(count, dtype=torch.float32, device=weights.device)],
            lr=lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self.weight_decay,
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
    weight_decay: float
    slots: Sequence[str] = ("square_avg", "acc_delta")

    def step(self, weights: Tensor, gradient: Tensor, state: list[Tensor], lr: float, count: int) -> None:
        square_avg, acc_delta = state
        if self.weight_decay:
            gradient.add_(weights, alpha=self.weight_decay)
        square_avg.mul_(self.rho).addcmul_(gradient, gradient, value=1 - self.rho)
        delta = acc_delta.add(self.eps).div_(square_avg.add(self.eps)).sqrt_().mul_(gradient)
        acc_delta.mul_(self.rho).addcmul_(delta, delta, value=1 - self.rho)
        weights.sub_(delta, alpha=lr)


RULES: dict[str, Callable[..., Rule]] = {"sgd": SGD, "adam": Adam, "adamw": AdamW, "adadelta": Adadelta}

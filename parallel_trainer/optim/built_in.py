"""The built-in optimizers. Each rule equals its namesake in `torch.optim`, where it has one.

A rule steps spans of the flat weights in place. `torch.optim` itself is not used: its first optimizer costs
seconds of imports, and its bookkeeping outweighs the arithmetic of a small model. SGD and Adam call the same
kernels as `torch.optim`'s `fused=True`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from parallel_trainer.optim.layout import Layout
from parallel_trainer.optim.method import Closure, Groups, LossAndGradient, Rates
from parallel_trainer.support import private_api

Spans = list[Tensor]

_FLUSH_EVERY = 128  # steps
_MOMENTUM_MARGIN = 2.0**26  # more than a momentum of 0.9 loses in that time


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
            [_counter(count, weights[0].device)] * len(weights),
            lr=rates.lr,
            beta1=rates.momentum,
            beta2=self.betas[1],
            weight_decay=rates.weight_decay,
            eps=self.eps,
            amsgrad=self.amsgrad,
            maximize=False,
        )


@functools.lru_cache(maxsize=8)  # the groups of a stack ask for the same
def _counter(count: int, device: torch.device) -> Tensor:
    return torch.scalar_tensor(count, dtype=torch.float32, device=device)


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


class BuiltInMethod:
    """Steps the flat weights by a rule, and leaves parameters without a gradient alone."""

    def __init__(self, rule: Rule, rates: Rates, groups: Groups, layout: Layout, weights: Tensor) -> None:
        self.rates = rates
        self.rule = rule
        self._groups = groups
        self._layout = layout
        self._weights = weights
        self.vectors = [torch.zeros_like(weights) for _ in rule.slots]
        # Parameters that have taken equally many steps are stepped together: {their mask: that count}.
        self.cohorts = {layout.everything: 0}

    def step(self, result: LossAndGradient, rates: Rates, closure: Closure) -> None:
        parts = self._layout.parts
        masks: dict[int, int] = {}
        vectors = self._weights, result.gradient, *self.vectors
        for members, count in self.cohorts.items():
            if idle := members & ~result.mask:
                masks[count] = masks.get(count, 0) | idle
            for factors, group in self._groups.items():
                if active := members & result.mask & group:
                    masks[count + 1] = masks.get(count + 1, 0) | active
                    self._apply([parts(vector, active) for vector in vectors], factors.applied(rates), count + 1)
        self.cohorts = {members: count for count, members in masks.items()}

    def _apply(self, spans: list[list[Tensor]], rates: Rates, count: int) -> None:
        if len(spans[0]) == 1 and self._layout.is_long:
            blockwise = functools.partial(_step_block, self.rule, rates, count)
            self._layout.blocks.each(blockwise, [span for (span,) in spans])
        else:
            _step(self.rule, rates, count, spans)

    def forget_momentum(self) -> None:
        if isinstance(self.rule, SGD):
            self.load_state_dict({})

    def state_dict(self) -> dict[str, Tensor]:
        """Return views of the state as `<slot>/<parameter>`, for the parameters that have been stepped."""
        tensors = {}
        views = [self._layout.views(vector) for vector in self.vectors]
        for members, count in self.cohorts.items():
            for index in self._layout.members(members if count else 0):
                name = self._layout.names[index]
                tensors[f"step/{name}"] = torch.tensor(count)
                for slot, slot_views in zip(self.rule.slots, views, strict=True):
                    tensors[f"{slot}/{name}"] = slot_views[index]
        return tensors

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        if tensors and not any(name.startswith("step/") for name in tensors):
            raise KeyError("step")
        masks: dict[int, int] = {}
        views = [self._layout.views(vector.zero_()) for vector in self.vectors]
        for index, name in enumerate(self._layout.names):
            count = int(tensors.get(f"step/{name}", 0))
            masks[count] = masks.get(count, 0) | 1 << index
            for slot, slot_views in zip(self.rule.slots, views, strict=True):
                if count:
                    slot_views[index].copy_(tensors[f"{slot}/{name}"])
        self.cohorts = {members: count for count, members in masks.items()}


def _step_block(rule: Rule, rates: Rates, count: int, *blocks: Tensor) -> None:
    _step(rule, rates, count, [[block] for block in blocks])


def _step(rule: Rule, rates: Rates, count: int, spans: list[Spans]) -> None:
    """The state of a weight without a gradient would sink to a denormal number and stay there, and those are slow."""
    rule.step(spans[0], spans[1], spans[2:], rates, count)
    if count % _FLUSH_EVERY == 0:
        for slot, parts in enumerate(spans[2:]):
            for part in parts:
                limit = torch.finfo(part.dtype).tiny * (1 if slot else _MOMENTUM_MARGIN)
                part.masked_fill_(part.abs() < limit, 0)

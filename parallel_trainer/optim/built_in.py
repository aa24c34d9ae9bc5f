"""Steps the flat weights by a built-in rule, and leaves parameters without a gradient alone."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from parallel_trainer.optim.layout import Layout
from parallel_trainer.optim.method import Closure, Groups, LossAndGradient
from parallel_trainer.optim.rules import SGD, Rates, Rule


class BuiltInMethod:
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
        for members, count in self.cohorts.items():
            if idle := members & ~result.mask:
                masks[count] = masks.get(count, 0) | idle
            for factors, group in self._groups.items():
                if active := members & result.mask & group:
                    masks[count + 1] = masks.get(count + 1, 0) | active
                    spans = [parts(vector, active) for vector in (self._weights, result.gradient, *self.vectors)]
                    self._apply(spans, factors.applied(rates), count + 1)
        self.cohorts = {members: count for count, members in masks.items()}

    def _apply(self, spans: list[list[Tensor]], rates: Rates, count: int) -> None:
        if len(spans[0]) == 1:
            self._layout.blocks.each(functools.partial(_step, self.rule, rates, count), [span for (span,) in spans])
        else:
            self.rule.step(spans[0], spans[1], spans[2:], rates, count)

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


def _step(rule: Rule, rates: Rates, count: int, weights: Tensor, gradient: Tensor, *state: Tensor) -> None:
    rule.step([weights], [gradient], [[slot] for slot in state], rates, count)

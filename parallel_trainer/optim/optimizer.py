"""One optimizer step over the flat weights, which leaves parameters without a gradient alone."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from parallel_trainer.config import optimization
from parallel_trainer.optim.layout import Layout
from parallel_trainer.optim.rules import RULES


class Optimizer:
    def __init__(self, config: optimization.Optimizer, layout: Layout, weights: Tensor) -> None:
        settings = config.settings
        self.lr: float = settings.pop("lr")
        self._config = config
        self._rule = RULES[config.name](**settings)
        self._layout = layout
        self._weights = weights
        self._state = [torch.zeros_like(weights) for _ in self._rule.slots]
        # Parameters that have taken equally many steps are stepped together: {their mask: that count}.
        self._cohorts = {(1 << len(layout.names)) - 1: 0}

    def step(self, gradient: Tensor, mask: int, lr: float) -> None:
        """Clip the flat `gradient` in place, then step the parameters in `mask`."""
        parts = self._layout.parts
        if self._config.clip_value or self._config.clip_norm:
            self._clip(parts(gradient, mask))
        masks: dict[int, int] = {}
        for members, count in self._cohorts.items():
            if idle := members & ~mask:
                masks[count] = masks.get(count, 0) | idle
            if active := members & mask:
                masks[count + 1] = masks.get(count + 1, 0) | active
                vectors = [parts(vector, active) for vector in (self._weights, gradient, *self._state)]
                for weights, part, *state in zip(*vectors, strict=True):
                    self._rule.step(weights, part, state, lr, count + 1)
        self._cohorts = {members: count for count, members in masks.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """Return views of the state as `<slot>/<parameter>`, for the parameters that have been stepped."""
        tensors = {}
        views = [self._layout.views(vector) for vector in self._state]
        for members, count in self._cohorts.items():
            for index in self._layout.members(members if count else 0):
                name = self._layout.names[index]
                tensors[f"step/{name}"] = torch.tensor(count)
                for slot, slot_views in zip(self._rule.slots, views, strict=True):
                    tensors[f"{slot}/{name}"] = slot_views[index]
        return tensors

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Take over what `state_dict` gave. Raises KeyError for the state of another rule."""
        masks: dict[int, int] = {}
        views = [self._layout.views(vector.zero_()) for vector in self._state]
        for index, name in enumerate(self._layout.names):
            count = int(tensors.get(f"step/{name}", 0))
            masks[count] = masks.get(count, 0) | 1 << index
            for slot, slot_views in zip(self._rule.slots, views, strict=True):
                if count:
                    slot_views[index].copy_(tensors[f"{slot}/{name}"])
        self._cohorts = {members: count for count, members in masks.items()}

    def _clip(self, parts: list[Tensor]) -> None:
        if limit := self._config.clip_value:
            for part in parts:
                part.clamp_(-limit, limit)
        if limit := self._config.clip_norm:
            norm = math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in parts))
            if (factor := limit / (norm + 1e-6)) < 1:
                for part in parts:
                    part.mul_(factor)

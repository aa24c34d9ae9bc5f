"""An average of the weights over steps, which is evaluated and saved in their place."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from parallel_trainer.config.schema import Config
from parallel_trainer.optim.layout import Layout


class Average:
    """Exponential from the initial weights, or the plain mean from a chosen epoch's second step; or none."""

    def __init__(self, config: Config, layout: Layout, weights: Tensor) -> None:
        self._decay = config.train.ema
        self._first_epoch = config.optimizer.first_averaged_epoch
        self._layout = layout
        self._weights = weights
        self.vector: Tensor | None = None
        self.count = 0

    @property
    def is_wanted(self) -> bool:
        return bool(self._decay or self._first_epoch)

    def join(self, others: Sequence["Average"]) -> None:
        """Become these side by side. They have taken equally many steps."""
        vectors = [other.vector for other in others if other.vector is not None]
        self.vector, self.count = torch.cat(vectors) if vectors else None, others[0].count

    def take_part(self, joined: "Average", number: int) -> None:
        size = len(self._weights)
        self.vector = None if joined.vector is None else joined.vector[number * size :][:size].clone()
        self.count = joined.count

    def before_step(self) -> None:
        if self._decay and self.vector is None:
            self.vector = self._weights.clone()

    def after_step(self, epoch: int, batch: int) -> None:
        """`batch` counts from 0."""
        if self._decay or (self._first_epoch and (epoch, batch) > (self._first_epoch, 0)):
            self.count += 1
            if self.vector is None:
                self.vector = self._weights.clone()
            # Unlike `lerp_`, these round alike wherever a vector is cut.
            self.vector += (self._weights - self.vector).mul_(1 - self._decay if self._decay else 1 / self.count)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        if self.vector is None:
            yield
            return
        own = self._weights.clone()
        self._weights.copy_(self.vector)
        try:
            yield
        finally:
            self._weights.copy_(own)

    def state_dict(self) -> dict[str, Tensor]:
        if self.vector is None:
            return {}
        views = zip(self._layout.names, self._layout.views(self.vector), strict=True)
        return {"count": torch.tensor(self.count), **{f"weights/{name}": view for name, view in views}}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        self.vector, self.count = torch.zeros_like(self._weights) if tensors else None, int(tensors.get("count", 0))
        for name, view in self.state_dict().items():
            if view.numel():  # a frozen parameter takes no room
                view.copy_(tensors[name])

"""Test-time augmentation: a model's mean output over a shard as it is, and over several transformed copies."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.runtime.batches import as_pair
from parallel_trainer.support.nested import leaves, map_leaves

KEY = "evaluation.augment"


class Augmentation:
    """The transform never sees a true target, so held-out rows are predicted just as new ones are."""

    def __init__(
        self, transform: Callable[..., Any], times: int, task: str, target_shape: Sequence[int], dtype: torch.dtype
    ) -> None:
        from parallel_trainer.runtime.reseeding import Reseeder  # here, since other exports do without its xxhash

        self.transform, self._times, self._dtype = transform, times, dtype
        self._blank = torch.zeros(tuple(target_shape), dtype=torch.int64 if task == "classification" else dtype)
        self._reseeder = Reseeder(transform)

    def mean(self, predict: Callable[[Any], Any], inputs: Any, rows: int) -> Any:
        """It draws from the global generators, which the caller has seeded for the shard."""
        self._reseeder.reseed(int(torch.randint(2**31, ())))
        device = next((leaf.device for _, leaf in leaves(inputs) if isinstance(leaf, Tensor)), None)
        original = copy.deepcopy(_moved(inputs, "cpu"))
        views = [self._view(original, rows) for _ in range(self._times)]  # first: a model may draw numbers too
        return map_leaves(_mean, predict(inputs), *(predict(_moved(view, device)) for view in views))

    def _view(self, inputs: Any, rows: int) -> Any:
        target = self._blank.expand(rows, *self._blank.shape).clone()
        return as_pair(self.transform(copy.deepcopy(inputs), target), self._dtype, KEY)[0]


def _moved(inputs: Any, device: Any) -> Any:
    return map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, inputs)


def _mean(plain: Any, *others: Any) -> Any:
    if not (isinstance(plain, Tensor) and plain.is_floating_point()):
        return plain
    return sum(others, plain.double()).div(1 + len(others)).to(plain.dtype)

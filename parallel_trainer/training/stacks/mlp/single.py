"""One shard of the built-in `mlp`, as a stack of one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.protocol import Shard
from parallel_trainer.training.reduction.gradient_sum import Vector
from parallel_trainer.training.stacks.mlp.dropout import Dropout, scaled_mask
from parallel_trainer.training.stacks.mlp.gradient import MlpGradient, summed


class SingleShard:
    def __init__(self, fold: Fold, flat_model: FlatModel) -> None:
        self._mlp = MlpGradient(fold.trial, flat_model.module)
        self._dropout = Dropout(fold, self._mlp)
        self._parameters = _stacked(flat_model.layout.views(flat_model.weights))
        self._gradients: dict[int, list[Tensor]] = {}
        self._train = fold.config.train

    def compute(self, shard: Shard, pair: tuple[Any, Any], into: Vector) -> tuple[tuple[float, float], Tensor]:
        """Write the gradient `into` a vector. Returns the loss's sum and weight, and the outputs."""
        (inputs, target), rows, mlp, kept = pair, len(shard.rows), self._mlp, None
        if self._dropout.is_on:
            first = shard.batch * self._train.batch_size + shard.position * (self._train.shard_size or 0)
            kept = scaled_mask(
                self._dropout.kept(shard.epochs_run, first, rows)[None], self._dropout.scale, inputs.dtype
            )
        x, y = inputs.reshape(1, rows, -1), mlp.as_target(target)[None]
        if into.number not in self._gradients:
            self._gradients[into.number] = _stacked(into.views)
        _, losses, outputs = mlp.gradients(self._parameters, x, y, kept, self._gradients[into.number])
        return (float(summed(losses)[0]), rows * mlp.values_per_row), outputs[0]


def _stacked(views: Sequence[Tensor]) -> list[Tensor]:
    return [torch.atleast_2d(view)[None] for view in views]

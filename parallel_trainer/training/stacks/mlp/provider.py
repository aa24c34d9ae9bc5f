"""The built-in `mlp`'s gradients for a stack."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.training.fold import Fold
from parallel_trainer.training.stacks.mlp.dropout import Dropout, scaled_mask
from parallel_trainer.training.stacks.mlp.gradient import MlpGradient, summed
from parallel_trainer.training.stacks.provider import Chunk, Leaves, Member, Node


class MlpProvider:
    def __init__(self, first: Member) -> None:
        self._mlp, self._layout = _gradient_of(first), first.state.flat_model.layout
        self._dropout_of = functools.cache(lambda member: Dropout(member.fold, _gradient_of(member)))

    def tensors(self, fold: Fold, pair: tuple[Any, Any]) -> list[Tensor]:
        return [pair[0].flatten(1) if pair[0].ndim > 1 else pair[0][:, None], self._mlp.as_target(pair[1])]

    def fits(self, member: Member) -> bool:
        return member.state.flat_model.layout.offsets == self._layout.offsets

    def still_fits(self, member: Member) -> bool:
        return True

    def leaves(self, chunk: Chunk) -> Leaves:
        parameters = [view if view.ndim == 3 else view[:, None] for view in self._layout.views(chunk.weights)]
        masks, own_mask = self._masks(chunk)

        def leaf(batch: int, shard: int, tensors: Sequence[Tensor]) -> Node:
            first, stop = chunk.cuts[shard : shard + 2]
            kept = None if masks is None else masks[:, batch, first:stop].index_select(0, own_mask)
            gradients, losses, _ = self._mlp.gradients(parameters, tensors[0], tensors[1], kept)
            gradients[1::2] = [bias[:, 0] for bias in gradients[1::2]]
            totals = {"loss": (summed(losses), float((stop - first) * self._mlp.values_per_row))}
            return Node(shard, shard + 1, gradients, self._layout.everything, totals, "loss", [])

        return leaf

    def check(self, chunk: Chunk, first_batch: Node) -> None:
        """A fold alone has this very arithmetic."""

    def _masks(self, chunk: Chunk) -> tuple[Tensor | None, Tensor]:
        """Return dropout's scaled masks, and which is each member's. Trials that share a seed share them."""
        masks: dict[tuple[Any, ...], np.ndarray] = {}
        keys, size = [], chunk.cuts[-1]
        for member in chunk.members if any(self._dropout_of(member).is_on for member in chunk.members) else ():
            dropout, first = self._dropout_of(member), member.fold.batches.cuts[member.state.progress.batch]
            keys.append(key := (dropout.address, dropout.scale, member.epochs_run, first))
            if key not in masks:
                masks[key] = dropout.kept(member.epochs_run, first, chunk.batches * size).reshape(
                    chunk.batches, size, -1
                )
        if not masks:
            return None, torch.empty(0)
        scales = chunk.weights.new_tensor([key[1] for key in masks]).view(-1, 1, 1, 1)
        scaled = scaled_mask(np.stack(list(masks.values())), scales, chunk.weights.dtype)
        return scaled, torch.tensor(list(map(list(masks).index, keys)))


def _gradient_of(member: Member) -> MlpGradient:
    return MlpGradient(member.fold.trial, member.state.flat_model.module)

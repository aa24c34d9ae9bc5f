"""A worker's side of a batch that is computed in turns: it takes each of its shards to the next exchange."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from parallel_trainer.support.transfers import download, synchronize, upload
from parallel_trainer.training.gradients.eager import Eager, Nodes
from parallel_trainer.training.types.exchange import Answer, Request, Steps
from parallel_trainer.training.types.reduction import GradientSum
from parallel_trainer.training.types.shards import Shard

# Of the shards that wait for nothing but the loss. Any more are dropped, and computed again once that is known.
_MOST_BYTES = 2**28
_MOST_SHARDS = 64


class Lockstep:
    def __init__(self, eager: Eager, steps_of: Callable[[Shard], Steps[GradientSum]]) -> None:
        self._eager, self._steps_of, self._device = eager, steps_of, eager.passes.device
        self._ticket: int | None = None
        self._waiting: dict[tuple[int, int], Steps[GradientSum]] = {}

    def sums(self, shards: Sequence[Shard]) -> Nodes:
        """A shard that is not finished gives a node with nothing but its request."""
        assert shards[0].turn is not None
        if not shards[0].turn.number:
            self.abandon()
            self._ticket = shards[0].turn.ticket
        nodes = self._eager.add_leaves(shards, self._leaf)
        synchronize(self._device)
        for _, node in nodes:
            for request in node.requests:
                request.values[:] = [value.numpy() for value in request.values]
        return nodes

    def abandon(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1].close()

    def _leaf(self, shard: Shard) -> GradientSum:
        turn, place, node = shard.turn, (shard.batch, shard.position), GradientSum.leaf(shard.position, {})
        assert turn is not None
        if turn.number and turn.answer is None:
            return node
        if turn.ticket != self._ticket:  # the worker that began it has died
            node.requests = [Request("lost", None, None, [])]
            return node
        steps = self._waiting.pop(place, None)
        try:
            if steps is None:
                request = next(steps := self._steps_of(shard))
            else:
                self._eager.passes.resume(shard)
            if turn.answer is not None:
                request = steps.send(self._on_device(turn.answer))
        except StopIteration as end:
            finished: GradientSum = end.value
            return finished
        if turn.number or request.kind != "loss" or self._has_room(shard):
            self._waiting[place] = steps
        else:
            steps.close()
        node.requests = [Request(*request[:3], [download(value) for value in request.values])]
        return node

    def _has_room(self, shard: Shard) -> bool:
        count = len(self._waiting) + 1
        nbytes = count * len(shard.rows) * (self._eager.suspender.graph_bytes_per_row or 0)
        return count <= _MOST_SHARDS and nbytes <= _MOST_BYTES

    def _on_device(self, answer: Answer) -> list[Any]:
        return [upload(torch.from_numpy(one), self._device) if isinstance(one, np.ndarray) else one for one in answer]

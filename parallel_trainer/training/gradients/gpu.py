"""Eager code on a GPU, which waits for the device once in each run of shards, and not after each shard.

Gradients are added on the device as they come. Losses, moments and buffers are queued for copying, read after the last
shard, and added in the same tree. So the bits are those of `Eager`.
"""

from collections import deque
from collections.abc import Sequence

from parallel_trainer.support.transfers import synchronize
from parallel_trainer.training.gradients.eager import Eager, Nodes, counts
from parallel_trainer.training.passes.results import Captured
from parallel_trainer.training.types.reduction import GradientSum
from parallel_trainer.training.types.shards import Shard


class Gpu:
    """Takes every term of the loss to count. Once one does not, it leaves that run and all later ones to `Eager`."""

    def __init__(self, eager: Eager) -> None:
        self._eager = eager
        self._all_terms_count = True

    def sums(self, shards: Sequence[Shard]) -> Nodes:
        eager = self._eager
        if not self._all_terms_count:
            return eager.sums(shards)
        unread: deque[Captured] = deque()

        def gradients_only(shard: Shard) -> GradientSum:
            gradients, captured = eager.train(shard, counts=lambda term: True)
            unread.append(captured)
            return gradients

        nodes = eager.add_leaves(shards, gradients_only)
        synchronize(eager.passes.device)
        terms = (term for captured in unread for done in captured.passes for term in done.terms)
        self._all_terms_count = all(counts(term) for term in terms if term.is_trained)
        if not self._all_terms_count:
            for _, node in nodes:
                eager.vectors.release_gradients(node.gradients)
            return eager.sums(shards)
        rest = eager.add_leaves(shards, lambda shard: eager.results.read(unread.popleft()))
        return [(batch, node.with_gradients_of(own)) for (batch, node), (_, own) in zip(rest, nodes, strict=True)]

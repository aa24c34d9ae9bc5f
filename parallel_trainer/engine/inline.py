"""A round in one process: the reference, and what `--debug` and a single worker use."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from parallel_trainer.engine.host import Host
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.protocol import Clock, Round, Scored, Shard
from parallel_trainer.training.reduction.gradient_sum import GradientSum, Vectors
from parallel_trainer.training.shard.runner import ShardRunner


class InlineEngine:
    def __init__(
        self,
        fold: Fold,
        flat_model: FlatModel,
        host: Host,
        clock: Clock,
        new_vector: Callable[[], Tensor] | None = None,
    ) -> None:
        self.clock, self.flat_model = clock, flat_model
        self._vectors = Vectors(
            flat_model.layout, lambda number: new_vector() if new_vector else torch.zeros_like(flat_model.weights)
        )
        self.runner = ShardRunner(fold, flat_model, self._vectors, lambda shard: host.check(), clock)

    def gradients(self, round_: Round, upcoming: Round) -> list[GradientSum]:
        shards, coming = ([shard for batch in batches for shard in batch] for batches in (round_, upcoming))
        return [node for _, node in self.sums(shards, coming)]

    def sums(self, shards: Sequence[Shard], upcoming: Sequence[Shard]) -> list[tuple[int, GradientSum]]:
        self.runner.reader.expect(itertools.chain(shards, upcoming))
        self._vectors.release_all()
        return self.runner.sums(shards)

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        return self.runner.evaluate(shards)

    def close(self) -> None:
        self.runner.reader.close()


def share(shards: Sequence[Shard], index: int, count: int) -> Sequence[Shard]:
    """Return the run of neighbouring shards that falls to one of `count` workers."""
    return shards[len(shards) * index // count : len(shards) * (index + 1) // count]

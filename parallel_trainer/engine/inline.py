"""A round in one process: the reference, and what `--debug` and a single worker use."""

from collections.abc import Sequence

import torch

from parallel_trainer.engine.host import Host
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.protocol import Clock, Round, Scored, Shard
from parallel_trainer.training.reduction.gradient_sum import GradientSum, Vectors
from parallel_trainer.training.shard.runner import ShardRunner


class InlineEngine:
    def __init__(self, fold: Fold, flat_model: FlatModel, host: Host, clock: Clock) -> None:
        self.clock = clock
        self._vectors = Vectors(flat_model.layout, lambda number: torch.zeros_like(flat_model.weights))
        self._runner = ShardRunner(fold, flat_model, self._vectors, lambda shard: host.check(), clock)

    def gradients(self, round_: Round, upcoming: Round) -> list[GradientSum]:
        self._runner.reader.expect(shard for batch in (*round_, *upcoming) for shard in batch)
        self._vectors.release_all()
        return [node for _, node in self._runner.sums([shard for batch in round_ for shard in batch])]

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        return self._runner.evaluate(shards)

    def close(self) -> None:
        self._runner.reader.close()


def share(shards: Sequence[Shard], index: int, count: int) -> Sequence[Shard]:
    """Return the run of neighbouring shards that falls to one of `count` workers."""
    return shards[len(shards) * index // count : len(shards) * (index + 1) // count]

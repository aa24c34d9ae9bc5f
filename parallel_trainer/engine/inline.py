"""A round in one process: the reference, and what `--debug` and a single worker use."""

import itertools
import operator
from collections.abc import Iterator, Sequence

import torch

from parallel_trainer.engine.host import Host
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.network import Network
from parallel_trainer.training.partial import Partial, Vectors
from parallel_trainer.training.shard import Computer
from parallel_trainer.training.work import Clock, Round, Scored, Shard


class InlineEngine:
    def __init__(self, fold: Fold, network: Network, host: Host, clock: Clock) -> None:
        self.clock = clock
        self._vectors = Vectors(network.layout, lambda number: torch.zeros_like(network.weights))
        self._computer = Computer(fold, network, self._vectors, lambda shard: host.check(), clock)

    def gradients(self, round_: Round, upcoming: Round) -> list[Partial]:
        self._computer.reader.expect(shard for batch in (*round_, *upcoming) for shard in batch)
        self._vectors.give_back_all()
        return [self._computer.sums(batch, len(batch))[0] for batch in round_]

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        return [self._computer.evaluate(shard) for shard in shards]

    def close(self) -> None:
        self._computer.reader.close()


def share(shards: Sequence[Shard], index: int, count: int) -> Sequence[Shard]:
    """Return the run of neighbouring shards that falls to one of `count` workers."""
    return shards[len(shards) * index // count : len(shards) * (index + 1) // count]


def run_sums(computer: Computer, shards: Sequence[Shard]) -> Iterator[tuple[int, Partial]]:
    """Compute a run of shards, which may span batches. Yield its nodes of the tree, each with its batch."""
    for (batch, leaves), run in itertools.groupby(shards, operator.attrgetter("batch", "siblings")):
        for node in computer.sums(run, leaves):
            yield batch, node

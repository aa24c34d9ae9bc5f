"""A round in one process: the reference, and what `--debug` and a single worker use."""

from collections.abc import Sequence

from parallel_trainer.engine.host import Host
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.network import Network
from parallel_trainer.training.partial import Partial, Vectors
from parallel_trainer.training.shard import Computer
from parallel_trainer.training.work import Clock, Round, Scored, Shard


class InlineEngine:
    def __init__(self, fold: Fold, network: Network, host: Host, clock: Clock) -> None:
        self.clock = clock
        self._vectors = Vectors(network.layout)
        self._computer = Computer(fold, network, self._vectors, lambda shard: host.check(), clock)

    def gradients(self, round_: Round, upcoming: Round) -> list[Partial]:
        self._computer.reader.expect(shard for batch in (*round_, *upcoming) for shard in batch)
        self._vectors.give_back_all()
        return [self._computer.sums(batch, len(batch))[0] for batch in round_]

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        return [self._computer.evaluate(shard) for shard in shards]

    def close(self) -> None:
        self._computer.reader.close()

"""A worker's life: build the model over the shared weights, then compute the shards that it is sent."""

import itertools
import operator
import time

from torch import Tensor

from parallel_trainer.engine import wire
from parallel_trainer.engine.channel import Channel
from parallel_trainer.engine.shared import Desk, SharedFile
from parallel_trainer.engine.template import Template
from parallel_trainer.errors import TrainingError, portable
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.network import Network
from parallel_trainer.training.shard import Computer
from parallel_trainer.training.work import Clock, Shard, Subset

_SPIN_SECONDS = 0.005


def serve(channel: Channel, template: Template) -> None:
    weights, desk = map(SharedFile, channel.receive_descriptors(2))
    opening: wire.Opening = channel.receive()
    worker = None
    while True:
        shards, upcoming, spin = channel.receive()
        try:
            if worker is None:
                fold = Fold(template.context.trials[opening.trial], opening.fold, opening.rows, opening.scalings)
                worker = _Worker(fold, weights, desk, opening.nbytes)
            reply: object = worker.compute(wire.unpack_shards(shards), wire.unpack_shards(upcoming))
        except Exception as error:
            reply = portable(error)
        channel.send(reply)
        if spin:
            channel.spin(_SPIN_SECONDS)


class _Worker:
    def __init__(self, fold: Fold, weights: SharedFile, desk: SharedFile, nbytes: int) -> None:
        def attach(needed: int) -> Tensor:
            if needed != nbytes:
                raise TrainingError("The model's factory built another model in a worker. It must not keep state.")
            return weights.tensor(nbytes)

        network = Network(fold.build_model(), fold.trial.dtype, attach, publish=False)
        self._desk = Desk(desk, network.layout)
        self._clock = Clock()
        self._computer = Computer(fold, network, self._desk.vectors, self._advance, self._clock)

    def compute(self, shards: list[Shard], upcoming: list[Shard]) -> tuple[list[object], float, float]:
        """Return the results, the seconds spent reading, and the seconds spent in all."""
        started, self._clock.reading = time.perf_counter(), 0.0
        results: list[object] = []
        if shards[0].subset == Subset.TRAINING:
            self._computer.reader.expect(itertools.chain(shards, upcoming))
            self._desk.vectors.give_back_all()
            for (batch, leaves), run in itertools.groupby(shards, operator.attrgetter("batch", "siblings")):
                results += [(batch, wire.pack_partial(node)) for node in self._computer.sums(run, leaves)]
        else:
            results += map(self._computer.evaluate, shards)
        return results, self._clock.reading, time.perf_counter() - started

    def _advance(self, shard: Shard) -> None:
        self._desk.place[0] += 1

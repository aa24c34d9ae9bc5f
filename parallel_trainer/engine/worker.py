"""A worker's life: build the model over the shared weights, then compute the shards that it is sent."""

import functools
import itertools
import time

from parallel_trainer.engine import wire
from parallel_trainer.engine.channel import Channel
from parallel_trainer.engine.devices import build_network, explained, synchronize
from parallel_trainer.engine.inline import run_sums
from parallel_trainer.engine.lending import borrow
from parallel_trainer.engine.shared import Desk, SharedFile
from parallel_trainer.engine.template import Template
from parallel_trainer.errors import portable
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.partial import Vectors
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
            worker = worker or _Worker(opening.rebuild(template.context.trials), opening, weights, desk, channel)
            reply: object = worker.compute(wire.unpack_shards(shards), wire.unpack_shards(upcoming))
        except Exception as error:
            reply = portable(explained(error))
        channel.send(reply)
        if spin:
            channel.spin(_SPIN_SECONDS)


class _Worker:
    def __init__(
        self, fold: Fold, opening: wire.Opening, weights: SharedFile, desk: SharedFile, channel: Channel
    ) -> None:
        lent = functools.partial(borrow, channel)
        network = build_network(
            fold, opening.device, lambda nbytes: weights.tensor(opening.check_size(nbytes)), lent, publish=False
        )
        self._device = network.weights.device
        self._desk = Desk(desk, network.layout)
        self._vectors = Vectors(network.layout, lent) if opening.device else self._desk.vectors
        self._clock = Clock()
        self._computer = Computer(fold, network, self._vectors, self._advance, self._clock)

    def compute(self, shards: list[Shard], upcoming: list[Shard]) -> tuple[list[object], float, float]:
        """Return the results, the seconds spent reading, and the seconds spent in all."""
        started, self._clock.reading = time.perf_counter(), 0.0
        results: list[object] = []
        if shards[0].subset == Subset.TRAINING:
            self._computer.reader.expect(itertools.chain(shards, upcoming))
            self._vectors.give_back_all()
            results += [(batch, wire.pack_partial(node)) for batch, node in run_sums(self._computer, shards)]
        else:
            results += map(self._computer.evaluate, shards)
        synchronize(self._device)
        return results, self._clock.reading, time.perf_counter() - started

    def _advance(self, shard: Shard) -> None:
        self._desk.place[0] += 1

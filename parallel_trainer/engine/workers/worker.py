"""A worker's main loop: build the model over the shared weights, then compute the shards that it is sent."""

import functools
import time

from parallel_trainer.engine import messages
from parallel_trainer.engine.cuda.failures import explain_gpu_error
from parallel_trainer.engine.devices import build_flat_model
from parallel_trainer.engine.workers.cuda_ipc import open_handle
from parallel_trainer.engine.workers.shared_memory import SharedFile, WorkerBuffers
from parallel_trainer.processes.channel import Channel
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.support.errors import picklable_error
from parallel_trainer.support.transfers import synchronize
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.runner import ShardRunner
from parallel_trainer.training.types.reduction import Vectors
from parallel_trainer.training.types.shards import Clock, Shard, Subset

SPIN_SECONDS = 0.005


def serve(channel: Channel, fork_server: ForkServer) -> None:
    weights, buffers = map(SharedFile, channel.receive_descriptors(2))
    init: messages.WorkerInit = channel.receive()
    worker: _Worker | None = None
    while True:
        shards, upcoming, spin = channel.receive()
        try:
            worker = worker or _Worker(init.rebuild(fork_server.context.trials), init, weights, buffers, channel)
            reply: object = worker.compute(messages.unpack_shards(shards), messages.unpack_shards(upcoming))
        except Exception as error:
            reply = picklable_error(explain_gpu_error(error))
        channel.send(reply)
        if spin:
            channel.spin(SPIN_SECONDS)


class _Worker:
    def __init__(
        self, fold: Fold, init: messages.WorkerInit, weights: SharedFile, buffers: SharedFile, channel: Channel
    ) -> None:
        opened = functools.partial(open_handle, channel)
        flat_model = build_flat_model(
            fold, init.device, lambda nbytes: weights.tensor(init.check_size(nbytes)), opened, publish=False
        )
        self._device = flat_model.weights.device
        self._buffers = WorkerBuffers(buffers, flat_model.layout)
        vectors = Vectors(flat_model.layout, opened) if init.device else self._buffers.vectors
        self._clock = Clock()
        self._runner = ShardRunner(fold, flat_model, vectors, self._advance, self._clock)

    def compute(self, shards: list[Shard], upcoming: list[Shard]) -> tuple[list[object], float, float]:
        """Return the results, the seconds spent reading, and the seconds spent in all."""
        started, self._clock.reading = time.perf_counter(), 0.0
        results: list[object] = []
        if shards[0].subset == Subset.TRAINING:
            results += [(batch, messages.pack_sum(node)) for batch, node in self._runner.sums(shards, upcoming)]
        else:
            results += self._runner.evaluate(shards)
        synchronize(self._device)
        return results, self._clock.reading, time.perf_counter() - started

    def _advance(self, shard: Shard) -> None:
        self._buffers.position[0] += 1

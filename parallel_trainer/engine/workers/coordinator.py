"""A round on several worker processes.

    coordinator                                worker k
    ───────────                                ────────
    writes the weights ───▶ shared memory ───▶ reads them
    sends a run of shards ───▶ socket k ─────▶ computes each, adds siblings in the tree
    waits on every socket ◀─── socket k ◀───── says which vectors hold its sums
    adds the rest ◀──── shared memory k ◀───── (the gradients themselves)

The wait is the barrier. In a round workers only read the weights, so when one dies or hangs, a new one is simply sent
the same shards. The coordinator owns every shared block, and on CPUs it is the first of the workers. On GPUs,
CUDA IPC takes the place of shared memory for the weights and the gradients.
"""

import functools
import select
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from parallel_trainer.engine import messages
from parallel_trainer.engine.inline import Host, InlineEngine, share
from parallel_trainer.engine.workers import worker
from parallel_trainer.engine.workers.cuda_ipc import DeviceMemory, HandleRequest, IpcBuffers
from parallel_trainer.engine.workers.shared_memory import SharedFile, WorkerBuffers
from parallel_trainer.processes.fork_server import Child, ForkServer
from parallel_trainer.processes.supervision import SHARD_TRIES, TICK_SECONDS, Retries, Watchdog
from parallel_trainer.support.errors import LESS_MEMORY, MachineError, TrainerError
from parallel_trainer.support.machine import usable_cpus
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.types.reduction import GradientSum, add_siblings, add_sums
from parallel_trainer.training.types.shards import Clock, Round, Scored, Shard

_Compute = Callable[[Sequence[Shard], Sequence[Shard]], list[Any]]


@dataclass(eq=False)
class _WorkerSlot:
    """A worker's slot, which outlives the processes that fill it."""

    number: int
    buffers: WorkerBuffers
    watchdog: Watchdog
    ipc: IpcBuffers | None
    child: Child | None = None
    shards: Sequence[Shard] = ()
    message: Any = None
    results: list[Any] = field(default_factory=list)


class ProcessEngine:
    def __init__(
        self, fold: Fold, flat_model: FlatModel, weights: SharedFile, fork_server: ForkServer, host: Host, clock: Clock
    ) -> None:
        self.clock = clock
        self._weights = weights
        self._fork_server = fork_server
        self._host = host
        self._layout = flat_model.layout
        self._add = functools.partial(add_sums, layout=flat_model.layout)
        self._timeout_seconds = fold.config.workers.timeout_seconds
        self._reads_ahead = fold.trial.source.slow
        self._init = messages.WorkerInit.of(fold, flat_model)
        self._on_gpus = DeviceMemory(flat_model, host.gpus[0]) if host.gpus else None
        self._cpus, self._math_threads = usable_cpus(), fold.config.train.math_threads
        self._slots: list[_WorkerSlot] = []
        self._poller = select.poll()
        self._by_descriptor: dict[int, _WorkerSlot] = {}
        self._retries = Retries(SHARD_TRIES)

    def gradients(self, round_: Round, upcoming: Round, workers: int, own: InlineEngine | None) -> list[GradientSum]:
        """With `own`, this process is the first of the workers."""
        coming = [shard for batch in upcoming for shard in batch] if self._reads_ahead else []
        nodes: dict[int, list[GradientSum]] = {batch[0].batch: [] for batch in round_}
        first, slots = self._compute(
            [shard for batch in round_ for shard in batch], coming, workers, own.runner.sums if own else None
        )
        for batch, node in first:
            nodes[batch].append(node)
        for slot in slots:
            for batch, packed in slot.results:
                nodes[batch].append(node := messages.unpack_sum(packed, (slot.ipc or slot.buffers).vectors))
                if self._on_gpus and slot.ipc:
                    self._on_gpus.gather(node, slot.ipc.device)
        return [add_siblings(nodes[batch[0].batch], len(batch), self._add)[0] for batch in round_]

    def evaluate(self, shards: Sequence[Shard], workers: int, own: InlineEngine | None) -> list[Scored]:
        first, slots = self._compute(shards, [], workers, (lambda run, _: own.evaluate(run)) if own else None)
        return [*first, *(scored for slot in slots for scored in slot.results)]

    def pids(self) -> list[int]:
        return [slot.child.pid for slot in self._slots if slot.child]

    def close(self) -> None:
        for slot in self._slots:
            self._stop_worker(slot)
            slot.buffers.file.close()
        self._slots = []

    def _compute(
        self, shards: Sequence[Shard], upcoming: Sequence[Shard], workers: int, here: _Compute | None
    ) -> tuple[list[Any], list[_WorkerSlot]]:
        """Assign the shards in neighbouring runs, the first to `here` if it is given. Return once every run is in."""
        started, count, own = time.perf_counter(), min(workers, len(shards)), int(here is not None)
        while len(self._slots) < count - own:
            buffers = WorkerBuffers(SharedFile(), self._layout)
            ipc = IpcBuffers(self._on_gpus, self._host.gpus[len(self._slots)]) if self._on_gpus else None
            self._slots.append(_WorkerSlot(len(self._slots) + 1, buffers, Watchdog(self._timeout_seconds), ipc))
        if self._on_gpus and shards[0].begins:
            self._on_gpus.publish()
        slots, spin = self._slots[: count - own], (len(self._slots) + own) * self._math_threads <= self._cpus
        for index, slot in enumerate(slots, own):
            slot.shards, coming = share(shards, index, count), share(upcoming, index, count)
            slot.message = messages.pack_shards(slot.shards), messages.pack_shards(coming), spin
            self._send(slot)
        read_before = self.clock.reading
        first = here(share(shards, 0, count), share(upcoming, 0, count)) if here else []
        pending, reading, busy = set(slots), self.clock.reading - read_before, own * (time.perf_counter() - started)
        while pending:
            if own and spin and (child := next(iter(pending)).child):
                child.channel.spin(worker.SPIN_SECONDS)
            events = self._poller.poll(TICK_SECONDS * 1000)
            if not events:
                self._watch(pending)
            elif reply := self._receive(slot := self._by_descriptor[events[0][0]], events[0][0], pending):
                slot.results, reading, busy = reply[0], reading + reply[1], busy + reply[2]
                pending.remove(slot)
        self._retries.reset()
        self.clock.reading = read_before + reading / count
        self.clock.waiting += time.perf_counter() - started - busy / count
        return first, slots

    def _send(self, slot: _WorkerSlot) -> None:
        slot.buffers.position[0] = WorkerBuffers.IDLE
        slot.watchdog.reset()
        init = slot.child is None
        if slot.child is None:
            slot.child = self._fork_server.start(worker.serve)
            slot.child.channel.socket.settimeout(self._timeout_seconds)
            for source in (slot.child.channel.socket, slot.child.status):
                self._poller.register(source, select.POLLIN)
                self._by_descriptor[source.fileno()] = slot
        with suppress(OSError):  # a worker that cannot be reached is dead or hung, and the wait finds that out
            if init:
                slot.child.channel.send_descriptors([self._weights.descriptor, slot.buffers.file.descriptor])
                slot.child.channel.send(self._init._replace(device=slot.ipc.device if slot.ipc else None))
            slot.child.channel.send(slot.message)

    def _receive(self, slot: _WorkerSlot, descriptor: int, pending: set[_WorkerSlot]) -> Any:
        """Return a worker's reply, or None if what woke us was its death or a request for memory."""
        assert slot.child is not None
        try:
            reply = slot.child.channel.receive() if descriptor != slot.child.status.fileno() else None
        except OSError:
            reply = None
        if isinstance(reply, TrainerError):
            raise reply
        if slot.ipc and isinstance(reply, HandleRequest):
            with suppress(ConnectionError):
                slot.child.channel.send(slot.ipc.export(reply))
            return None
        if reply is None and slot in pending:
            self._replace(slot)
        elif reply is None:
            self._host.warn(f"{_name(slot)} {self._stop_worker(slot)} while idle. A new one will take its place.")
        return reply

    def _watch(self, pending: set[_WorkerSlot]) -> None:
        self._host.check()
        for slot in pending:
            verdict = slot.watchdog.tick(slot.buffers.position[0])
            if verdict == "slow":
                self._host.warn(f"{_name(slot)} {slot.watchdog.warning}")
            elif verdict == "hung":
                self._replace(slot, slot.watchdog.hang)

    def _replace(self, slot: _WorkerSlot, cause: str | None = None) -> None:
        name, ending = _name(slot), self._stop_worker(slot)
        position = slot.buffers.position[0]
        if not self._retries.should_retry((slot.number, position)):
            shard = slot.shards[min(position, len(slot.shards) - 1)]
            where = f"in {shard}" if position != WorkerBuffers.IDLE else "while building the model"
            raise MachineError(
                f"{SHARD_TRIES} workers in a row were lost {where}. The last {cause or ending}.\n"
                "Run with --debug to compute it in one process. If the shard is just slow, raise "
                f"workers.timeout_seconds. If memory ran out, use fewer --threads. {LESS_MEMORY}"
            )
        self._host.warn(f"{name} {cause or ending}. A new one is doing its work again.")
        self._send(slot)

    def _stop_worker(self, slot: _WorkerSlot) -> str:
        child, slot.child = slot.child, None
        if child is None:
            return ""
        for source in (child.channel.socket, child.status):
            self._poller.unregister(source)
            del self._by_descriptor[source.fileno()]
        ending = child.end()
        if slot.ipc:
            slot.ipc.release_handles()
        return ending


def _name(slot: _WorkerSlot) -> str:
    return f"Worker {slot.number} (pid {slot.child and slot.child.pid})"

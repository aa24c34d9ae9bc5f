"""A round on several worker processes.

    coordinator                                worker k
    ───────────                                ────────
    writes the weights ───▶ shared memory ───▶ reads them
    sends a run of shards ───▶ socket k ─────▶ computes each, adds siblings in the tree
    waits on every socket ◀─── socket k ◀───── says which vectors hold its sums
    adds the rest of the tree ◀─── desk k ◀─── (the gradients themselves)

The wait is the barrier. Workers only read the weights, so when one dies or hangs, a new one is simply sent the
same shards. The coordinator owns every shared block, and computes no shard. On GPUs, `lending` takes the
place of shared memory for the weights and the gradients.
"""

import functools
import select
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from parallel_trainer.engine import wire, worker
from parallel_trainer.engine.host import Host
from parallel_trainer.engine.inline import share
from parallel_trainer.engine.lending import DeviceMemory, Loans, Wanted
from parallel_trainer.engine.shared import Desk, SharedFile
from parallel_trainer.engine.template import Child, Template
from parallel_trainer.engine.watchdog import MAX_TRIES, TICK_SECONDS, Watchdog
from parallel_trainer.environment import usable_cpus
from parallel_trainer.errors import TrainerError, TrainingError
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.network import Network
from parallel_trainer.training.partial import Partial, add_partials
from parallel_trainer.training.tree import add_siblings
from parallel_trainer.training.work import Clock, Round, Scored, Shard


@dataclass(eq=False)
class _Seat:
    """A worker's place, which outlives the processes that fill it."""

    number: int
    desk: Desk
    watchdog: Watchdog
    loans: Loans | None
    child: Child | None = None
    shards: Sequence[Shard] = ()
    message: Any = None
    results: list[Any] = field(default_factory=list)


class ProcessEngine:
    def __init__(
        self, fold: Fold, network: Network, weights: SharedFile, template: Template, host: Host, clock: Clock
    ) -> None:
        self.clock = clock
        self._weights = weights
        self._template = template
        self._host = host
        self._layout = network.layout
        self._add = functools.partial(add_partials, layout=network.layout)
        self._timeout_seconds = fold.config.workers.timeout_seconds
        self._reads_ahead = fold.trial.source.slow
        self._opening = wire.Opening.of(fold, network)
        self._on_gpus = DeviceMemory(network, host.gpus[0]) if host.gpus else None
        self._cpus = usable_cpus()
        self._seats: list[_Seat] = []
        self._poller = select.poll()
        self._by_descriptor: dict[int, _Seat] = {}
        self._deaths: Counter[tuple[int, int]] = Counter()

    def gradients(self, round_: Round, upcoming: Round) -> list[Partial]:
        coming = [shard for batch in upcoming for shard in batch] if self._reads_ahead else []
        nodes: dict[int, list[Partial]] = {batch[0].batch: [] for batch in round_}
        for seat in self._compute([shard for batch in round_ for shard in batch], coming):
            for batch, packed in seat.results:
                nodes[batch].append(node := wire.unpack_partial(packed, (seat.loans or seat.desk).vectors))
                if self._on_gpus and seat.loans:
                    self._on_gpus.bring_home(node, seat.loans.device)
        return [add_siblings(nodes[batch[0].batch], len(batch), self._add)[0] for batch in round_]

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        return [scored for seat in self._compute(shards, []) for scored in seat.results]

    def pids(self) -> list[int]:
        return [seat.child.pid for seat in self._seats if seat.child]

    def close(self) -> None:
        for seat in self._seats:
            self._vacate(seat)
            seat.desk.file.close()
        self._seats = []

    def _compute(self, shards: Sequence[Shard], upcoming: Sequence[Shard]) -> list[_Seat]:
        """Deal out the shards in neighbouring runs, and return once every run is in."""
        started = time.perf_counter()
        count = min(self._host.workers, len(shards))
        while len(self._seats) < count:
            desk = Desk(SharedFile(), self._layout)
            loans = Loans(self._on_gpus, self._host.gpus[len(self._seats)]) if self._on_gpus else None
            self._seats.append(_Seat(len(self._seats) + 1, desk, Watchdog(self._timeout_seconds), loans))
        if self._on_gpus:
            self._on_gpus.publish()
        seats, spin = self._seats[:count], len(self._seats) <= self._cpus
        for index, seat in enumerate(seats):
            seat.shards = share(shards, index, count)
            seat.message = (wire.pack_shards(seat.shards), wire.pack_shards(share(upcoming, index, count)), spin)
            self._send(seat)
        pending, reading, busy = set(seats), 0.0, 0.0
        while pending:
            events = self._poller.poll(TICK_SECONDS * 1000)
            if not events:
                self._watch(pending)
            elif reply := self._receive(seat := self._by_descriptor[events[0][0]], events[0][0], pending):
                seat.results, reading, busy = reply[0], reading + reply[1], busy + reply[2]
                pending.remove(seat)
        self._deaths.clear()
        self.clock.reading += reading / count
        self.clock.waiting += time.perf_counter() - started - busy / count
        return seats

    def _send(self, seat: _Seat) -> None:
        seat.desk.place[0] = Desk.IDLE
        seat.watchdog.reset()
        opening = seat.child is None
        if seat.child is None:
            seat.child = self._template.start(worker.serve)
            seat.child.channel.socket.settimeout(self._timeout_seconds)
            for source in (seat.child.channel.socket, seat.child.status):
                self._poller.register(source, select.POLLIN)
                self._by_descriptor[source.fileno()] = seat
        with suppress(OSError):  # a worker that cannot be reached is dead or hung, and the wait finds that out
            if opening:
                seat.child.channel.send_descriptors([self._weights.descriptor, seat.desk.file.descriptor])
                seat.child.channel.send(self._opening._replace(device=seat.loans.device if seat.loans else None))
            seat.child.channel.send(seat.message)

    def _receive(self, seat: _Seat, descriptor: int, pending: set[_Seat]) -> Any:
        """Return a worker's reply, or None if what woke us was its death or a request for memory."""
        assert seat.child is not None
        try:
            reply = seat.child.channel.receive() if descriptor != seat.child.status.fileno() else None
        except OSError:
            reply = None
        if isinstance(reply, TrainerError):
            raise reply
        if seat.loans and isinstance(reply, Wanted):
            with suppress(ConnectionError):
                seat.child.channel.send(seat.loans.lend(reply))
            return None
        if reply is None and seat in pending:
            self._replace(seat)
        elif reply is None:
            self._host.warn(f"{_name(seat)} {self._vacate(seat)} while idle. A new one will take its place.")
        return reply

    def _watch(self, pending: set[_Seat]) -> None:
        self._host.check()
        for seat in pending:
            verdict = seat.watchdog.tick(seat.desk.place[0])
            if verdict == "slow":
                self._host.warn(f"{_name(seat)} {seat.watchdog.warning}")
            elif verdict == "hung":
                self._replace(seat, seat.watchdog.sentence)

    def _replace(self, seat: _Seat, cause: str | None = None) -> None:
        name, ending = _name(seat), self._vacate(seat)
        place = seat.desk.place[0]
        self._deaths[seat.number, place] += 1
        if self._deaths[seat.number, place] >= MAX_TRIES:
            where = f"in {seat.shards[place]}" if place != Desk.IDLE else "while building the model"
            raise TrainingError(
                f"{MAX_TRIES} workers in a row were lost {where}. The last {cause or ending}.\n"
                "Run with --debug to compute it in one process. If memory ran out, lower train.shard_size "
                "or --threads; if the shard is just slow, raise workers.timeout_seconds."
            )
        self._host.warn(f"{name} {cause or ending}. A new one is doing its work again.")
        self._send(seat)

    def _vacate(self, seat: _Seat) -> str:
        child, seat.child = seat.child, None
        if child is None:
            return ""
        for source in (child.channel.socket, child.status):
            self._poller.unregister(source)
            del self._by_descriptor[source.fileno()]
        ending = child.end()
        if seat.loans:
            seat.loans.write_off()
        return ending


def _name(seat: _Seat) -> str:
    return f"Worker {seat.number} (pid {seat.child and seat.child.pid})"

"""Folds through one pool of workers.

    supervisor ── job, number of workers ──▶ runner 1 (trains a whole fold or stack, with no barrier)
               ◀── events, outcome ──────────┘
               ── more workers ────────────▶ runner 2 ──▶ worker, worker, …

While folds outnumber workers, each runner computes its own shards. When a runner has no fold left to take, it
leaves, and its slot goes to a fold that is still running, whose runner then coordinates workers of its own. On CPUs
it is one of them.
A runner that dies is replaced, and its fold goes on from its last checkpoint. On GPUs, each worker slot
belongs to one of them, so that folds are spread over all.
"""

import functools
import select
import signal
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from parallel_trainer.engine.inline import LocalHost
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.execution.driver import train_group
from parallel_trainer.execution.plan import Group, Job, Outcome, Plan
from parallel_trainer.interface.events import Advance, Event, Message, Notice, Printed, WithModel, name_fold
from parallel_trainer.processes.channel import Channel
from parallel_trainer.processes.fork_server import Child, ForkServer
from parallel_trainer.processes.supervision import FOLD_TRIES, TICK_SECONDS, Retries, Watchdog
from parallel_trainer.support.errors import Stopped, TrainerError
from parallel_trainer.training.stacks.variants import KeptTraces


class _Allocation(NamedTuple):
    workers: int
    cores: int
    gpus: Sequence[str]


class _Ended(NamedTuple):
    job: Job
    outcome: Outcome


class _Assignment(NamedTuple):
    jobs: Group
    allocation: _Allocation
    isolate: bool
    rung: int | None
    waits: bool


@dataclass(eq=False)
class _Runner:
    child: Child
    watchdog: Watchdog
    jobs: Group  # that have not ended
    max_useful_workers: int
    slots: list[int]  # one for each of its workers
    allocation: _Allocation | None = None
    messages: int = 0


class Runners:
    """The fork server of one experiment, and its idle runners. Between a search's rungs they keep their traces."""

    def __init__(self, plan: Plan) -> None:
        self.experiment, self.fork_server = plan.experiment, ForkServer(plan)
        self.idle: dict[int, Child] = {}  # by their slot, since a process stays on its GPU

    def end_idle(self) -> None:
        while self.idle:
            self.idle.popitem()[1].end()

    def close(self) -> None:
        self.end_idle()
        self.fork_server.close()


class Pool:
    """`useful_workers` gives, for each fold or stack in the order of training, the most workers that it can feed."""

    def __init__(
        self,
        plan: Plan,
        useful_workers: Mapping[Group, int],
        runners: Runners,
        host: LocalHost,
        *,
        exclusive_gpus: bool = False,
    ) -> None:
        self._may_isolate = not exclusive_gpus  # which take one process each
        self._plan, self._useful_workers, self._spare = plan, useful_workers, runners
        self._threads, self._gpus, self._stop, self._emit = host.workers, host.gpus, host.stop, host.emit
        self._cores = host.cores
        self._timeout_seconds = plan.trials[1].config.workers.timeout_seconds
        self._several_trials = len(plan.trials) > 1
        self._queue = deque(useful_workers)
        self._runners: list[_Runner] = []
        self._retries = Retries(FOLD_TRIES)
        self._error: TrainerError | None = None

    def run(self) -> Iterator[tuple[Job, Outcome]]:
        """Yield each fold's outcome. On a stop or a full disk, have every runner save, and then raise."""
        try:
            while self._runners or self._queue:
                if self._stop.signal_number is not None:
                    self._stop_all(Stopped(self._stop.signal_number))
                self._assign()
                yield from self._poll()
        finally:
            for runner in self._runners:
                runner.child.end()
        if self._error is not None:
            raise self._error

    def _assign(self) -> None:
        """Give free workers a waiting fold or, if there is none, to the running folds that have the fewest."""
        taken = {slot for runner in self._runners for slot in runner.slots}
        free = deque(slot for slot in range(self._threads) if slot not in taken)
        before = {runner: runner.allocation for runner in self._runners}
        while free and self._queue:
            slot = free.popleft()
            child = self._spare.idle.pop(slot, None) or self._spare.fork_server.start(_serve)
            child.channel.socket.settimeout(self._timeout_seconds)
            jobs = self._queue.popleft()
            self._runners.append(
                _Runner(child, Watchdog(self._timeout_seconds), jobs, self._useful_workers.get(jobs, 1), [slot])
            )
        if self._plan.rung is None or self._gpus or any(runner.max_useful_workers > 1 for runner in self._runners):
            self._spare.end_idle()
        while free and (can_grow := [r for r in self._runners if len(r.slots) < r.max_useful_workers]):
            min(can_grow, key=lambda runner: len(runner.slots)).slots.append(free.popleft())
        idle = max(0, self._cores - sum(len(runner.slots) for runner in self._runners))
        for runner in self._runners:
            workers, gpus = len(runner.slots), [self._gpus[slot] for slot in runner.slots if self._gpus]
            runner.allocation = _Allocation(workers, min(self._cores, workers + idle // len(self._runners)), gpus)
            if runner not in before:
                # After a death, shards go to a process of their own, so that one which crashes can be named.
                isolate = self._may_isolate and len(runner.jobs) == 1 and self._retries.losses(runner.jobs[0]) > 0
                _send(
                    runner,
                    _Assignment(runner.jobs, runner.allocation, isolate, self._plan.rung, self._plan.waits),
                )
            elif runner.allocation != before[runner]:
                _send(runner, runner.allocation)

    def _poll(self) -> Iterator[tuple[Job, Outcome]]:
        poller, started = select.poll(), time.monotonic()
        for runner in self._runners:
            poller.register(runner.child.channel.socket, select.POLLIN)
            poller.register(runner.child.status, select.POLLIN)
        ready = dict(poller.poll(TICK_SECONDS * 1000 if self._runners else 0))
        waited = min(time.monotonic() - started, TICK_SECONDS)
        for runner in list(self._runners):
            if runner.child.channel.socket.fileno() in ready:
                yield from self._receive(runner)
            elif runner.child.status.fileno() in ready:
                yield from self._on_death(runner)
            # A runner with workers has its own watchdog, and keeps reporting while it waits for them.
            elif (verdict := runner.watchdog.tick(runner.messages, waited)) == "slow":
                self._emit(Notice(f"{self._name(runner)} {runner.watchdog.warning}", warning=True, passing=True))
            elif verdict == "hung":
                yield from self._on_death(runner, runner.watchdog.hang)

    def _receive(self, runner: _Runner) -> Iterator[tuple[Job, Outcome]]:
        try:
            message = runner.child.channel.receive()
        except OSError:
            yield from self._on_death(runner)
            return
        runner.messages += 1
        if isinstance(message, _Ended):
            runner.jobs = tuple(job for job in runner.jobs if job != message.job)
            if not runner.jobs:
                self._release(runner, healthy=message.outcome.result.status != "failed")
            yield message
        elif isinstance(message, TrainerError):
            self._release(runner, healthy=False)
            self._stop_all(message)
        elif isinstance(message, Notice | Printed | Advance | Event | WithModel):
            self._emit(message)

    def _release(self, runner: _Runner, *, healthy: bool) -> None:
        self._runners.remove(runner)
        if self._gpus and not healthy:
            runner.child.end()  # after some errors, CUDA refuses all further work
        else:
            self._spare.idle[runner.slots[0]] = runner.child

    def _on_death(self, runner: _Runner, cause: str | None = None) -> Iterator[tuple[Job, Outcome]]:
        self._runners.remove(runner)
        ending = runner.child.end()
        text = f"{self._name(runner)} {cause or ending}."
        tries_left = [self._retries.should_retry(job) for job in runner.jobs]
        if not all(tries_left):
            error = f"{text} {self._retries.exhausted} If memory ran out, lower --threads."
            for job in runner.jobs:
                yield job, Outcome.failed(job, error, by_machine=True)
        elif self._error is None:
            self._emit(Notice(f"{text} A new one goes on from the fold's last checkpoint.", warning=True, passing=True))
            self._queue.appendleft(runner.jobs)

    def _stop_all(self, error: TrainerError) -> None:
        if self._error is None:
            self._error = error
            self._queue.clear()
            for runner in self._runners:
                _send(runner, error if isinstance(error, Stopped) else Stopped(signal.SIGTERM))

    def _name(self, runner: _Runner) -> str:
        others = f" and {len(runner.jobs) - 1} more" if len(runner.jobs) > 1 else ""
        return f"The worker of {name_fold(*runner.jobs[0], self._several_trials)}{others} (pid {runner.child.pid})"


def _send(runner: _Runner, message: Any) -> None:
    with suppress(OSError):  # its death shows in the next wait
        runner.child.channel.send(message)


class _RunnerHost:
    def __init__(self, channel: Channel, allocation: _Allocation) -> None:
        self.workers, self.cores, self.gpus = allocation
        self._channel = channel
        self._checked_at = time.monotonic()

    def emit(self, message: Message) -> None:
        self._channel.send(message)

    def warn(self, message: str) -> None:
        self.emit(Notice(message, warning=True, passing=True))

    def check(self) -> None:
        if (now := time.monotonic()) - self._checked_at < TICK_SECONDS:
            return
        self._checked_at = now
        self._channel.send(None)  # a sign of life
        while self._channel.ready():
            if isinstance(message := self._channel.receive(), Stopped):
                raise message
            self.workers, self.cores, self.gpus = message


def _serve(channel: Channel, fork_server: ForkServer) -> None:
    kept = KeptTraces()
    while True:
        assignment = channel.receive()
        if not isinstance(assignment, _Assignment):  # it was meant for a fold that has ended
            continue
        host = _RunnerHost(channel, assignment.allocation)
        workers_from = fork_server if len(assignment.jobs) == 1 else None
        new_engine = functools.partial(LocalEngine, host=host, fork_server=workers_from, isolate=assignment.isolate)
        plan = replace(fork_server.context, rung=assignment.rung, waits=assignment.waits)
        try:
            for job, outcome in train_group(plan, assignment.jobs, host, new_engine, kept):
                channel.send(_Ended(job, outcome))
        except TrainerError as error:
            channel.send(error)

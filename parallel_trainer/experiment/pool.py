"""Several folds through one pool of workers.

    supervisor ── job, number of workers ──▶ runner 1 (trains a whole fold or stack, with no barrier)
               ◀── events, outcome ──────────┘
               ── more workers ────────────▶ runner 2 ──▶ worker, worker, …

While folds outnumber workers, each runner computes its own shards. When a runner has no fold left to take, it
leaves, and its place goes to a fold that is still running, whose runner then coordinates workers of its own.
A runner that dies is replaced, and its fold goes on from its last checkpoint. On GPUs, each place for a worker
belongs to one of them, so that folds are spread over all.
"""

import select
import signal
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from parallel_trainer.engine.channel import Channel
from parallel_trainer.engine.template import Child, Template
from parallel_trainer.engine.watchdog import TICK_SECONDS, Watchdog
from parallel_trainer.errors import Stopped, TrainerError
from parallel_trainer.experiment.events import Advance, Event, Message, Notice, name_fold
from parallel_trainer.experiment.jobs import Group, Outcome, run_group
from parallel_trainer.experiment.plan import Job, LocalHost, Plan
from parallel_trainer.experiment.stored import blank_result

_MAX_TRIES = 10  # generous: a try may cover hours, and a shard that always crashes is caught sooner


class _Allowance(NamedTuple):
    workers: int
    gpus: Sequence[str]


class _Ended(NamedTuple):
    job: Job
    outcome: Outcome


class _Order(NamedTuple):
    jobs: Group
    allowance: _Allowance
    isolate: bool


@dataclass(eq=False)
class _Runner:
    child: Child
    watchdog: Watchdog
    jobs: Group  # that have not ended
    appetite: int
    places: list[int]  # one for each of its workers
    messages: int = 0


class Pool:
    """`appetites` gives, for each fold or stack in the order of training, the most workers that it can feed."""

    def __init__(self, plan: Plan, appetites: Mapping[Group, int], template: Template, host: LocalHost) -> None:
        self._appetites, self._template = appetites, template
        self._threads, self._gpus, self._stop, self._emit = host.workers, host.gpus, host.stop, host.emit
        self._timeout_seconds = plan.trials[1].config.workers.timeout_seconds
        self._several_trials = len(plan.trials) > 1
        self._queue = deque(appetites)
        self._runners: list[_Runner] = []
        self._idle: dict[int, Child] = {}  # by their place, since a process stays on its GPU
        self._deaths: Counter[Job] = Counter()
        self._error: TrainerError | None = None

    def run(self) -> Iterator[tuple[Job, Outcome]]:
        """Yield each fold's outcome. On a stop or a full disk, have every runner save, and then raise."""
        try:
            while self._runners or self._queue:
                if self._stop.signal_number is not None:
                    self._wind_down(Stopped(self._stop.signal_number))
                self._deal()
                yield from self._listen()
        finally:
            for child in [*self._idle.values(), *(runner.child for runner in self._runners)]:
                child.end()
        if self._error is not None:
            raise self._error

    def _deal(self) -> None:
        """Give free workers a waiting fold or, if there is none, to the running folds that have the fewest."""
        taken = {place for runner in self._runners for place in runner.places}
        free = deque(place for place in range(self._threads) if place not in taken)
        before = {runner: len(runner.places) for runner in self._runners}
        while free and self._queue:
            place = free.popleft()
            child = self._idle.pop(place, None) or self._template.start(_serve)
            child.channel.socket.settimeout(self._timeout_seconds)
            jobs = self._queue.popleft()
            self._runners.append(
                _Runner(child, Watchdog(self._timeout_seconds), jobs, self._appetites.get(jobs, 1), [place])
            )
        while self._idle:
            self._idle.popitem()[1].end()
        while free and (hungry := [r for r in self._runners if len(r.places) < r.appetite]):
            min(hungry, key=lambda runner: len(runner.places)).places.append(free.popleft())
        for runner in self._runners:
            if runner not in before:
                # After a death, shards go to a process of their own, so that one which crashes can be named.
                _tell(runner, _Order(runner.jobs, self._allowance(runner), isolate=self._deaths[runner.jobs[0]] > 0))
            elif len(runner.places) != before[runner]:
                _tell(runner, self._allowance(runner))

    def _allowance(self, runner: _Runner) -> _Allowance:
        return _Allowance(len(runner.places), [self._gpus[place] for place in runner.places if self._gpus])

    def _listen(self) -> Iterator[tuple[Job, Outcome]]:
        poller, started = select.poll(), time.monotonic()
        for runner in self._runners:
            poller.register(runner.child.channel.socket, select.POLLIN)
            poller.register(runner.child.status, select.POLLIN)
        ready = dict(poller.poll(TICK_SECONDS * 1000 if self._runners else 0))
        waited = min(time.monotonic() - started, TICK_SECONDS)
        for runner in list(self._runners):
            if runner.child.channel.socket.fileno() in ready:
                yield from self._hear(runner)
            elif runner.child.status.fileno() in ready:
                yield from self._lose(runner)
            # A runner with workers has its own watchdog, and keeps reporting while it waits for them.
            elif (verdict := runner.watchdog.tick(runner.messages, waited)) == "slow":
                self._emit(Notice(f"{self._name(runner)} {runner.watchdog.warning}", warning=True))
            elif verdict == "hung":
                yield from self._lose(runner, runner.watchdog.sentence)

    def _hear(self, runner: _Runner) -> Iterator[tuple[Job, Outcome]]:
        try:
            message = runner.child.channel.receive()
        except OSError:
            yield from self._lose(runner)
            return
        runner.messages += 1
        if isinstance(message, _Ended):
            runner.jobs = tuple(job for job in runner.jobs if job != message.job)
            if not runner.jobs:
                self._release(runner, sound=message.outcome.result.status == "finished")
            yield message
        elif isinstance(message, TrainerError):
            self._release(runner, sound=False)
            self._wind_down(message)
        elif isinstance(message, Notice | Advance | Event):
            self._emit(message)

    def _release(self, runner: _Runner, *, sound: bool) -> None:
        self._runners.remove(runner)
        if self._gpus and not sound:
            runner.child.end()  # after some errors, CUDA refuses all further work
        else:
            self._idle[runner.places[0]] = runner.child

    def _lose(self, runner: _Runner, cause: str | None = None) -> Iterator[tuple[Job, Outcome]]:
        self._runners.remove(runner)
        ending = runner.child.end()
        text = f"{self._name(runner)} {cause or ending}."
        self._deaths.update(runner.jobs)
        if self._deaths[runner.jobs[0]] >= _MAX_TRIES:
            error = f"{text} It was the last of {_MAX_TRIES} tries. If memory ran out, lower --threads."
            for job in runner.jobs:
                yield job, Outcome(replace(blank_result(*job), status="failed", error=error))
        elif self._error is None:
            self._emit(Notice(f"{text} A new one goes on from the fold's last checkpoint.", warning=True))
            self._queue.appendleft(runner.jobs)

    def _wind_down(self, error: TrainerError) -> None:
        if self._error is None:
            self._error = error
            self._queue.clear()
            for runner in self._runners:
                _tell(runner, error if isinstance(error, Stopped) else Stopped(signal.SIGTERM))

    def _name(self, runner: _Runner) -> str:
        others = f" and {len(runner.jobs) - 1} more" * (len(runner.jobs) > 1)
        return f"The worker of {name_fold(*runner.jobs[0], self._several_trials)}{others} (pid {runner.child.pid})"


def _tell(runner: _Runner, message: Any) -> None:
    with suppress(OSError):  # its death shows in the next wait
        runner.child.channel.send(message)


class _RunnerHost:
    def __init__(self, channel: Channel, allowance: _Allowance) -> None:
        self.workers, self.gpus = allowance
        self._channel = channel
        self._checked_at = time.monotonic()

    def emit(self, message: Message) -> None:
        self._channel.send(message)

    def warn(self, message: str) -> None:
        self.emit(Notice(message, warning=True))

    def check(self) -> None:
        if (now := time.monotonic()) - self._checked_at < TICK_SECONDS:
            return
        self._checked_at = now
        self._channel.send(None)  # a sign of life
        while self._channel.ready():
            if isinstance(message := self._channel.receive(), Stopped):
                raise message
            self.workers, self.gpus = message


def _serve(channel: Channel, template: Template) -> None:
    while True:
        if isinstance(order := channel.receive(), _Order):  # anything else was meant for a fold that has ended
            try:
                host = _RunnerHost(channel, order.allowance)
                for job, outcome in run_group(template.context, order.jobs, host, template, isolate=order.isolate):
                    channel.send(_Ended(job, outcome))
            except TrainerError as error:
                channel.send(error)

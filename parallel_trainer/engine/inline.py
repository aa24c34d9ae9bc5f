"""A round in one process, which is the reference for every other engine; and what an engine needs of its process."""

from collections.abc import Sequence
from typing import Protocol

import torch

from parallel_trainer.interface.events import Emit, Message, Notice
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.support.machine import usable_cpus
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.runner import ShardRunner
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.types.reduction import GradientSum, Vectors
from parallel_trainer.training.types.shards import Clock, Round, Scored, Shard


class Host(Protocol):
    workers: int
    """How many workers the fold may use now. It can grow while the fold runs."""

    cores: int
    """How many cores it may use now: those of its workers, and its share of the idle ones."""

    gpus: Sequence[str]
    """The device of each of those workers, or nothing on the CPU. The first is the coordinator's too."""

    def check(self) -> None:
        """Called often, between shards and while waiting. Raises `Stopped` to abandon the round."""

    def emit(self, message: Message) -> None: ...

    def warn(self, message: str) -> None:
        """Warn of something that leaves the result as it is, such as a lost worker."""


class LocalHost:
    """Hosts a fold in the process that the user started."""

    def __init__(
        self, workers: int, stop: StopRequest, emit: Emit, gpus: Sequence[str] = (), cores: int | None = None
    ) -> None:
        self.workers, self.cores = workers, cores or min(workers, usable_cpus())
        self.gpus = gpus
        self.stop = stop
        self._emit = emit

    def check(self) -> None:
        self.stop.check()

    def emit(self, message: Message) -> None:
        self._emit(message)

    def warn(self, message: str) -> None:
        self._emit(Notice(message, warning=True, passing=True))


class InlineEngine:
    def __init__(self, fold: Fold, flat_model: FlatModel, host: Host, clock: Clock) -> None:
        self.clock, self.flat_model = clock, flat_model
        vectors = Vectors(flat_model.layout, lambda number: torch.zeros_like(flat_model.weights))
        self.runner = ShardRunner(fold, flat_model, vectors, lambda shard: host.check(), clock)

    def gradients(self, round_: Round, upcoming: Round) -> list[GradientSum]:
        return self.runner.gradients(round_, upcoming)

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        return self.runner.evaluate(shards)

    def close(self) -> None:
        self.runner.close()


def share(shards: Sequence[Shard], index: int, count: int) -> Sequence[Shard]:
    """Return the run of neighbouring shards that falls to one of `count` workers."""
    return shards[len(shards) * index // count : len(shards) * (index + 1) // count]

"""A fold on this machine: inline while it has one worker, and on processes from the round that it gets more."""

from collections.abc import Sequence
from typing import Self

from parallel_trainer.engine.devices import build_network
from parallel_trainer.engine.host import Host
from parallel_trainer.engine.inline import InlineEngine
from parallel_trainer.engine.processes import ProcessEngine
from parallel_trainer.engine.shared import SharedFile
from parallel_trainer.engine.template import Template
from parallel_trainer.environment import usable_cpus
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.partial import Partial
from parallel_trainer.training.work import Clock, Round, Scored, Shard


class LocalEngine:
    """Owns the fold's network and its memory. With `isolate`, even a single worker is a process of its own."""

    def __init__(self, fold: Fold, host: Host, template: Template | None, *, isolate: bool = False) -> None:
        self.clock = Clock()
        self._weights = SharedFile()
        self.network = build_network(fold, host.gpus[0] if host.gpus else None, self._weights.tensor)
        self._host = host
        self._cpus = usable_cpus()
        self._isolate = isolate
        self._inline = InlineEngine(fold, self.network, host, self.clock)
        self._processes = template and ProcessEngine(fold, self.network, self._weights, template, host, self.clock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._processes:
            self._processes.close()
        self._inline.close()
        self.network.layout.blocks.close()
        self._weights.close()

    def gradients(self, round_: Round, upcoming: Round) -> list[Partial]:
        self.network.layout.blocks.threads = min(self._host.workers, self._cpus)
        return self._current().gradients(round_, upcoming)

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        return self._current().evaluate(shards)

    def worker_pids(self) -> list[int]:
        return self._processes.pids() if self._processes else []

    def _current(self) -> InlineEngine | ProcessEngine:
        return self._processes if self._processes and (self._isolate or self._host.workers > 1) else self._inline

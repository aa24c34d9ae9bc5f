"""A fold on this machine: inline while it uses one worker, and on processes in the rounds that use more."""

from collections.abc import Sequence
from typing import Self

from parallel_trainer.engine.devices import build_flat_model
from parallel_trainer.engine.inline import Host, InlineEngine
from parallel_trainer.engine.placement import Placement
from parallel_trainer.engine.workers.coordinator import ProcessEngine
from parallel_trainer.engine.workers.shared_memory import SharedFile
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.types.reduction import GradientSum
from parallel_trainer.training.types.shards import Clock, Round, Scored, Shard


class LocalEngine:
    """Owns the fold's model and its memory. With `isolate`, even a single worker is a process of its own."""

    def __init__(self, fold: Fold, host: Host, fork_server: ForkServer | None, *, isolate: bool = False) -> None:
        self.clock = Clock()
        self._weights = SharedFile()
        self.flat_model = build_flat_model(fold, host.gpus[0] if host.gpus else None, self._weights.tensor)
        self._host = host
        self.isolate = isolate
        self._processes = fork_server and ProcessEngine(
            fold, self.flat_model, self._weights, fork_server, host, self.clock
        )
        self._inline = InlineEngine(fold, self.flat_model, host, self.clock)
        self._own = None if isolate or host.gpus else self._inline  # which then computes beside the workers
        self._placement = Placement(self.clock, host, is_timed=self._own is not None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._processes:
            self._processes.close()
        self._inline.close()
        self.flat_model.layout.blocks.close()
        self._weights.close()

    def gradients(self, round_: Round, upcoming: Round) -> list[GradientSum]:
        self.flat_model.layout.blocks.threads = self._host.cores
        workers = self._placement.workers(self._host.workers, round_)
        if self._processes and (self.isolate or workers > 1):
            return self._processes.gradients(round_, upcoming, workers, self._own)
        return self._inline.gradients(round_, upcoming)

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        if self._processes and (self.isolate or self._host.workers > 1):
            return self._processes.evaluate(shards, self._host.workers, self._own)
        return self._inline.evaluate(shards)

    @property
    def why_not_traced(self) -> str | None:
        """Of the shards that this process has computed."""
        return self._inline.runner.why_not_traced

    def worker_pids(self) -> list[int]:
        return self._processes.pids() if self._processes else []

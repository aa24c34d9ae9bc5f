"""A fold on this machine: inline while it uses one worker, and on processes in the rounds that use more."""

from collections.abc import Sequence
from typing import Self

from parallel_trainer.engine.devices import build_flat_model
from parallel_trainer.engine.host import Host
from parallel_trainer.engine.inline import InlineEngine
from parallel_trainer.engine.placement import Placement
from parallel_trainer.engine.workers.coordinator import ProcessEngine
from parallel_trainer.engine.workers.shared_memory import SharedFile
from parallel_trainer.engine.workers.shared_steps import can_share_steps
from parallel_trainer.environment import ALL_WORKERS, is_set
from parallel_trainer.interface.events import Notice
from parallel_trainer.machine import usable_cpus
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.protocol import Clock, Round, Scored, Shard
from parallel_trainer.training.reduction.gradient_sum import GradientSum


class LocalEngine:
    """Owns the fold's model and its memory. With `isolate`, even a single worker is a process of its own."""

    def __init__(self, fold: Fold, host: Host, fork_server: ForkServer | None, *, isolate: bool = False) -> None:
        self.clock = Clock()
        self._weights = SharedFile()
        self.flat_model = build_flat_model(fold, host.gpus[0] if host.gpus else None, self._weights.tensor)
        self._host = host
        self._cpus = usable_cpus()
        self._place, self._workers = (0, 0), 1
        self._isolate = isolate
        self._processes = fork_server and ProcessEngine(
            fold, self.flat_model, self._weights, fork_server, host, self.clock
        )
        takes_part = host.is_supervised and not (isolate or host.gpus or is_set(ALL_WORKERS))
        shares_steps = takes_part and can_share_steps(fold.config, self.flat_model.layout)
        new_vector = self._processes.new_shared_vector if self._processes and shares_steps else None
        self._inline = InlineEngine(fold, self.flat_model, host, self.clock, new_vector)
        self._own = self._inline if takes_part else None
        self._placement = Placement(self.clock, lambda text: host.emit(Notice(text))) if takes_part else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._processes:
            self._processes.close()
        self._inline.close()
        self.flat_model.layout.blocks.close()
        self._weights.close()

    def gradients(self, round_: Round, upcoming: Round) -> list[GradientSum]:
        self.flat_model.layout.blocks.threads = min(self._host.workers, self._cpus)
        if (place := (round_[0][0].epochs_run, round_[0][0].batch)) != self._place:  # not for a batch's later passes
            offered, self._place = self._host.workers, place
            self._workers = self._placement.workers(offered) if self._placement else offered
        workers = self._workers
        if self._processes and (self._isolate or workers > 1):
            return self._processes.gradients(round_, upcoming, workers, self._own)
        return self._inline.gradients(round_, upcoming)

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        if self._processes and (self._isolate or self._host.workers > 1):
            return self._processes.evaluate(shards, self._host.workers, self._own)
        return self._inline.evaluate(shards)

    @property
    def why_not_replayed(self) -> str | None:
        """Of the shards that this process has computed."""
        return self._inline.runner.why_not_replayed

    def worker_pids(self) -> list[int]:
        return self._processes.pids() if self._processes else []

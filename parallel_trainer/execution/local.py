"""Trains folds on this machine: one after another, or through the pool."""

# MERGED-DOC """Where a run is computed. None of it is part of the experiment."""
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import NamedTuple

from parallel_trainer.engine.devices import Gpus, choose_gpus
from parallel_trainer.engine.distributed.transport import Ranks
from parallel_trainer.engine.inline import LocalHost
from parallel_trainer.engine.portable_kernels import pin_portable_kernels
from parallel_trainer.execution.driver import train_group
from parallel_trainer.execution.plan import Job, Outcome, Plan
from parallel_trainer.execution.pool import Pool
from parallel_trainer.execution.stacking import group_jobs
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.interface.requests import GpuChoice
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.storage.run.provenance import current_platform
from parallel_trainer.support.environment import ALL_WORKERS, is_set
from parallel_trainer.support.machine import usable_cpus
from parallel_trainer.support.text import counted


class Resources(NamedTuple):
    platform: dict[str, str]  # of whoever computes
    gpus: Gpus = Gpus()
    ranks: Ranks | None = None


def local_resources(wanted: GpuChoice) -> Resources:
    """Call it before the user's code is loaded, which may compute too."""
    pin_portable_kernels()
    gpus = choose_gpus(wanted)
    return Resources(current_platform() | gpus.platform, gpus)


@dataclass(frozen=True)
class LocalExecutor:
    resources: Resources
    threads: int | None
    emit: Emit
    stackable: set[Hashable] = field(default_factory=set)  # see `group_jobs`

    def platform(self) -> dict[str, str]:
        return self.resources.platform

    def train(self, plan: Plan, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        ranks, gpus = self.resources.ranks, self.resources.gpus
        useful = {job: 1 if gpus.exclusive and not ranks else max_useful_workers(plan, job) for job in jobs}
        if ranks is not None:
            ranks.send_objects(dict.fromkeys(ranks.others, plan.briefing(jobs)))
        workers, note = self._count_workers(plan, list(useful.values()))
        # A fold that could use several workers is supervised, so that its coordinator may compute too.
        is_supervised = workers > 1 and not (gpus.devices or is_set(ALL_WORKERS))
        threads, cores = max(plan.trials[job.trial].config.train.math_threads for job in jobs), usable_cpus()
        if is_supervised and (most := max(1, cores // threads)) < workers:
            each = f", and train.math_threads gives each worker {threads}" * (threads > 1)
            offered, workers = gpus.workers(self.threads), most
            note = f"Using {most} of {offered} workers: this process may use {counted(cores, 'core')}{each}."
        if plan.has_sequel and (gpus.devices or threads > 1) and not (plan.debug or ranks):
            is_supervised = True  # a process that has used CUDA or math threads cannot fork
        if note is not None and not plan.stage.rescores:
            self.emit(Notice(note))
        host = LocalHost(workers, StopRequest(), self.emit, gpus.for_workers(workers))
        with ExitStack() as stack:
            if not plan.debug:
                stack.enter_context(host.stop)
            obstacle = "stacks are for CPUs" if host.gpus else "torchrun trains one fold at a time" if ranks else None
            groups, line = group_jobs(
                plan, jobs, workers, "nothing is trained" if plan.stage.rescores else obstacle, self.stackable
            )
            if len(jobs) > 1 and not plan.stage.rescores:
                self.emit(Notice(line))
            fork_server = stack.enter_context(closing(ForkServer(plan))) if workers > 1 or is_supervised else None
            if fork_server is not None and (len(jobs) > 1 or is_supervised):
                yield from Pool(plan, {g: useful[g[0]] if len(g) == 1 else 1 for g in groups}, fork_server, host).run()
            else:
                for group in groups:
                    yield from train_group(plan, group, host, fork_server, ranks=ranks)
            if plan.has_sequel:
                host.stop.check()

    def _count_workers(self, plan: Plan, useful: list[int]) -> tuple[int, str | None]:
        """Return the number of workers to start here, and why, if it is not the number asked for."""
        if (ranks := self.resources.ranks) is not None:
            if (self.threads or 1) > 1:
                text = "Under torchrun each rank is one worker, whatever --threads is. Raise --nproc-per-node for more."
                self.emit(Notice(text))
            offered, used, noun = ranks.count, min(ranks.count, max(useful)), "ranks"
        else:
            offered = 1 if plan.debug else self.resources.gpus.workers(self.threads)
            used, noun = min(offered, sum(useful)), "workers"
            if self.resources.gpus.exclusive and offered > (most := min(len(self.resources.gpus.devices), used)):
                text = (
                    f"Using {most} of {offered} workers: the GPUs are in exclusive mode, so each takes one process "
                    "and a fold takes one GPU. To spread a fold over several, use torchrun."
                )
                return most, text
        text = (
            f"Using {used} of {offered} {noun}: a round has {counted(max(useful), 'shard')}. "
            "A smaller train.shard_size or a larger train.batches_per_round would feed more."
        )
        return 1 if ranks else used, text if used < offered else None


def max_useful_workers(plan: Plan, job: Job) -> int:
    """Return the most workers that a fold can feed."""
    return sum(map(len, next(plan.experiment.bare_fold(*job).rounds(1))))

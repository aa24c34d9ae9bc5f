"""Trains folds on this machine: one after another, or through the pool."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from parallel_trainer.engine.host import LocalHost
from parallel_trainer.execution.jobs import train_group
from parallel_trainer.execution.plan import Job, Outcome, Plan
from parallel_trainer.execution.pool import Pool
from parallel_trainer.execution.resources import Resources
from parallel_trainer.execution.stacking import group_jobs
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.text import counted


@dataclass(frozen=True)
class LocalExecutor:
    resources: Resources
    threads: int | None
    emit: Emit

    def platform(self) -> dict[str, str]:
        return self.resources.platform

    def train(self, plan: Plan, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        ranks, gpus = self.resources.ranks, self.resources.gpus
        useful = {job: 1 if gpus.exclusive and not ranks else max_useful_workers(plan, job) for job in jobs}
        if ranks is not None:
            ranks.send_objects(dict.fromkeys(ranks.others, plan.folder.path.absolute()))
        workers = self._count_workers(plan, list(useful.values()))
        host = LocalHost(workers, StopRequest(), self.emit, gpus.for_workers(workers))
        with ExitStack() as stack:
            if not plan.debug:
                stack.enter_context(host.stop)
            obstacle = "stacks are for CPUs" if host.gpus else "torchrun trains one fold at a time" if ranks else None
            groups, line = group_jobs(plan, jobs, workers, obstacle)
            if len(jobs) > 1:
                self.emit(Notice(line))
            fork_server = stack.enter_context(closing(ForkServer(plan))) if workers > 1 else None
            if fork_server is not None and len(jobs) > 1:
                yield from Pool(plan, {g: useful[g[0]] if len(g) == 1 else 1 for g in groups}, fork_server, host).run()
            else:
                for group in groups:
                    yield from train_group(plan, group, host, fork_server, ranks=ranks)

    def _count_workers(self, plan: Plan, useful: list[int]) -> int:
        """Return the number of workers to start here, and say why if it is not the number asked for."""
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
                self.emit(Notice(text))
                return most
        if used < offered:
            text = (
                f"Using {used} of {offered} {noun}: a round has {counted(max(useful), 'shard')}. "
                "A smaller train.shard_size or a larger train.batches_per_round would feed more."
            )
            self.emit(Notice(text))
        return 1 if ranks else used


def max_useful_workers(plan: Plan, job: Job) -> int:
    """Return the most workers that a fold can feed."""
    return sum(map(len, next(plan.experiment.bare_fold(*job).rounds(1))))

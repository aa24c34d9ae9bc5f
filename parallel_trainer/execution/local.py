"""Trains folds on this machine.

They go through the pool, whose supervisor is the first process. So that process never takes a backward pass or starts
CUDA, either of which would keep it from forking. Only under --debug and torchrun do folds train in the first process.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from parallel_trainer import exact
from parallel_trainer.engine.devices import Gpus, choose_gpus
from parallel_trainer.engine.distributed.engine import DistributedEngine
from parallel_trainer.engine.distributed.transport import Ranks
from parallel_trainer.engine.inline import LocalHost
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.execution.driver import train_group
from parallel_trainer.execution.plan import Group, Job, Outcome, Plan
from parallel_trainer.execution.pool import Pool, Runners
from parallel_trainer.execution.stacking import group_jobs
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.interface.requests import GpuChoice
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.storage.run.provenance import current_platform
from parallel_trainer.support.environment import ALL_WORKERS, EAGER, is_set
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.machine import usable_cpus
from parallel_trainer.support.text import counted
from parallel_trainer.training.fold.fold import Fold


class Resources(NamedTuple):
    platform: dict[str, str]  # of whoever computes
    gpus: Gpus = Gpus()
    ranks: Ranks | None = None


def local_resources(wanted: GpuChoice, portable: bool) -> Resources:
    """Call it before the user's code is loaded, which may compute too."""
    if portable and wanted is not None:
        raise InputError("This run has train.portable, which has not been tried on a GPU. Leave --gpus out.")
    exact.switch(portable)
    gpus = choose_gpus(wanted)
    return Resources(current_platform() | gpus.platform, gpus)


class LocalExecutor:
    def __init__(self, resources: Resources, threads: int | None, emit: Emit) -> None:
        self.resources, self.threads, self.emit = resources, threads, emit
        self._tried: dict[str, int | str] = {}  # see `group_jobs`
        self._runners: Runners | None = None

    def close(self) -> None:
        runners, self._runners = self._runners, None
        if runners is not None:
            runners.close()

    def platform(self) -> dict[str, str]:
        return self.resources.platform

    def train(self, plan: Plan, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        ranks, gpus = self.resources.ranks, self.resources.gpus
        useful = {job: 1 if gpus.exclusive and not ranks else max_useful_workers(plan, job) for job in jobs}
        if ranks is not None:
            ranks.send_objects(dict.fromkeys(ranks.others, plan.briefing(jobs)))
        workers, note = self._count_workers(plan, useful)
        groups: list[Group] = [(job,) for job in jobs]
        if not all(map(plan.copied_result, jobs)):  # which are only scored
            if note is not None:
                self.emit(Notice(note))
            groups, line = group_jobs(plan, jobs, workers, self._why_not_stacked(plan), self._tried)
            if len(jobs) > 1 and not plan.trials[1].config.fit:
                self.emit(Notice(line))

        cores = 1 if plan.debug or ranks else min(gpus.workers(self.threads), usable_cpus())
        host = LocalHost(workers, StopRequest(), self.emit, gpus.for_workers(workers), cores)

        def new_engine(fold: Fold) -> LocalEngine | DistributedEngine:
            return DistributedEngine(fold, host, ranks) if ranks else LocalEngine(fold, host, None)

        with nullcontext() if plan.debug else host.stop:
            if plan.debug or ranks:  # torchrun supervises its ranks
                for group in groups:
                    yield from train_group(plan, group, host, new_engine)
            else:
                useful_workers = {group: useful[group[0]] if len(group) == 1 else 1 for group in groups}
                yield from self._in_pool(plan, useful_workers, host)
            host.stop.check()  # a signal that came as the last fold ended

    def _in_pool(self, plan: Plan, useful: Mapping[Group, int], host: LocalHost) -> Iterator[tuple[Job, Outcome]]:
        """Runners that have come to a rung stay for the next."""
        if self._runners is None or self._runners.experiment is not plan.experiment:
            self.close()
        self._runners, stay = self._runners or Runners(plan), False
        try:
            yield from Pool(plan, useful, self._runners, host, exclusive_gpus=self.resources.gpus.exclusive).run()
            stay = plan.rung is not None
        finally:
            if not stay:
                self.close()

    def _why_not_stacked(self, plan: Plan) -> str | None:
        if plan.tracing == "never":
            return "--debug is given" if plan.debug else f"{EAGER} is set"
        if self.resources.gpus.devices:
            return "stacks are for CPUs"
        return "torchrun trains one fold at a time" if self.resources.ranks else None

    def _count_workers(self, plan: Plan, useful: Mapping[Job, int]) -> tuple[int, str | None]:
        """Return the number of workers to start here, and why, if it is not the number asked for."""
        ranks, gpus = self.resources.ranks, self.resources.gpus
        too_few_shards = f"a round has {counted(max(useful.values()), 'shard')}."
        if plan.trials[1].config.fit:
            too_few_shards = "a fit is one process, and train.math_threads gives that more threads."
        elif gpus.devices or ranks:
            train = plan.trials[next(iter(useful)).trial].config.train
            shards = ranks.count if ranks else math.ceil(gpus.workers(self.threads) / len(useful))
            rows = max(1, train.batch_size * train.batches_per_round // shards)
            too_few_shards += f" To use them all, set train.shard_size to {rows}."
        else:
            too_few_shards += " A smaller train.shard_size or a larger train.batches_per_round would feed more."
        if ranks is not None:
            if (self.threads or 1) > 1:
                text = "Under torchrun each rank is one worker, whatever --threads is. Raise --nproc-per-node for more."
                self.emit(Notice(text))
            used = max(useful.values())
            return 1, f"Using {used} of {ranks.count} ranks: {too_few_shards}" if used < ranks.count else None

        limits = [(sum(useful.values()), too_few_shards)]
        if gpus.exclusive:
            reason = (
                "the GPUs are in exclusive mode, so each takes one process and a fold takes one GPU. "
                "To spread a fold over several, use torchrun."
            )
            limits = [(min(len(gpus.devices), len(useful)), reason)]
        elif not gpus.devices and not is_set(ALL_WORKERS):
            cores, threads = usable_cpus(), max(plan.trials[job.trial].config.train.math_threads for job in useful)
            each = f", and train.math_threads gives each worker {threads}" if threads > 1 else ""
            limits.append((max(1, cores // threads), f"this process may use {counted(cores, 'core')}{each}."))
        offered = 1 if plan.debug else gpus.workers(self.threads)
        most, reason = min(limits, key=lambda limit: limit[0])
        return (most, f"Using {most} of {offered} workers: {reason}") if most < offered else (offered, None)


def max_useful_workers(plan: Plan, job: Job) -> int:
    """Return the most workers that a fold can feed."""
    if plan.trials[job.trial].config.fit:
        return 1
    return sum(map(len, next(plan.experiment.bare_fold(*job).rounds(1))))

"""Trains folds on this machine: one after another, or through the pool."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing

from parallel_trainer.engine.template import Template
from parallel_trainer.errors import counted
from parallel_trainer.experiment.events import Emit, Notice
from parallel_trainer.experiment.jobs import Group, Outcome, run_group
from parallel_trainer.experiment.plan import Job, LocalHost, Plan
from parallel_trainer.experiment.pool import Pool
from parallel_trainer.experiment.setting import Setting
from parallel_trainer.experiment.signals import StopRequest
from parallel_trainer.training.stacks.stack import stack_key

_MOST_MEMBERS = 32


def train_jobs(
    plan: Plan, jobs: Sequence[Job], threads: int | None, setting: Setting, emit: Emit
) -> Iterator[tuple[Job, Outcome]]:
    """Yield each fold's outcome as it ends."""
    appetites = {job: appetite(plan, job) for job in jobs}
    workers = _workers(plan, list(appetites.values()), threads, setting, lambda text: emit(Notice(text)))
    host = LocalHost(workers, StopRequest(), emit, setting.gpus.for_workers(workers))
    with ExitStack() as stack:
        if not plan.debug:
            stack.enter_context(host.stop)
        template = stack.enter_context(closing(Template(plan))) if workers > 1 else None
        groups = [(job,) for job in jobs] if plan.debug or host.gpus or setting.ranks else _stacked(plan, jobs, workers)
        if template is not None and len(jobs) > 1:
            yield from Pool(plan, {g: appetites[g[0]] if len(g) == 1 else 1 for g in groups}, template, host).run()
        else:
            for group in groups:
                yield from run_group(plan, group, host, template, ranks=setting.ranks)


def _stacked(plan: Plan, jobs: Sequence[Job], workers: int) -> list[Group]:
    """Cut the folds that can share a batched pass into stacks, equally many for each worker."""
    keys = {number: stack_key(plan.trials[number]) for number in {job.trial for job in jobs}}
    alike: dict[Hashable, list[Job]] = {}
    for job in jobs:
        alike.setdefault(keys[job.trial] or job, []).append(job)
    groups = []
    for own in alike.values():
        count = min(len(own), workers * math.ceil(len(own) / (workers * _MOST_MEMBERS)))
        groups += [tuple(own[len(own) * at // count : len(own) * (at + 1) // count]) for at in range(count)]
    return groups


def appetite(plan: Plan, job: Job) -> int:
    """Return the most workers that a fold can feed."""
    return sum(map(len, next(plan.experiment.outline(*job).rounds(1))))


def _workers(
    plan: Plan, appetites: list[int], threads: int | None, setting: Setting, say: Callable[[str], None]
) -> int:
    """Return the number of workers to start here, and say why if it is not the number asked for."""
    if setting.ranks is not None:
        if (threads or 1) > 1:
            say("Under torchrun each rank is one worker, whatever --threads is. Raise --nproc-per-node for more.")
        offered, fed, noun = setting.ranks.count, min(setting.ranks.count, max(appetites)), "ranks"
    else:
        offered = 1 if plan.debug else setting.gpus.workers(threads)
        fed, noun = min(offered, sum(appetites)), "workers"
    if fed < offered:
        say(
            f"Using {fed} of {offered} {noun}: a round has {counted(max(appetites), 'shard')}. "
            "A smaller train.shard_size or a larger train.batches_per_round would feed more."
        )
    return 1 if setting.ranks else fed

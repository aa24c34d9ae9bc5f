"""Decides which of a sweep's folds train together, and says so."""

import math
from collections.abc import Sequence

from parallel_trainer.engine.inline import LocalHost
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.execution.plan import Group, Job, Plan
from parallel_trainer.processes.forked_call import call_in_fork
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.support.errors import TrainerError
from parallel_trainer.support.text import counted
from parallel_trainer.training.gradients.trace.program import about_the_model
from parallel_trainer.training.loop.state import FoldState
from parallel_trainer.training.loop.train import Member
from parallel_trainer.training.stacks.gradients import CannotStack
from parallel_trainer.training.stacks.stack import StackBuilder, stack_key, why_alone
from parallel_trainer.training.stacks.variants import KeptTraces

_STACKS_TO_BALANCE = 1.5  # for each worker


def group_jobs(
    plan: Plan, jobs: Sequence[Job], workers: int, obstacle: str | None, tried: dict[str, int | str]
) -> tuple[list[Group], str]:
    """Return the folds and stacks, the largest first, and a line that describes them.

    `tried` remembers, from one call to the next, how many folds of a model can share a stack, or why none can.
    """
    trials = {number: plan.trials[number] for number in {job.trial for job in jobs}}
    reasons = {number: obstacle or why_alone(trial) for number, trial in trials.items()}
    keys = {number: stack_key(trial) for number, trial in trials.items() if not reasons[number]}
    alike: dict[str, list[Job]] = {}
    for job in jobs:
        alike.setdefault(keys.get(job.trial, str(job)), []).append(job)
    # Folds of one shape are spread evenly over the workers, unless there are enough other shapes to go round.
    of_many = {key for key, own in alike.items() if len(own) * max(2, workers) * _STACKS_TO_BALANCE <= len(jobs)}
    spread = {key: 1 if key in of_many else workers for key in alike}
    stackable = {key: own for key, own in alike.items() if not reasons[own[0].trial] and len(own) > spread[key]}
    # Of a search's many shapes, one stands for the rest. A stack that cannot form after all says so itself.
    names = {key: trials[own[0].trial].config.model.name if key in of_many else key for key, own in stackable.items()}
    for key, name in names.items():
        tried[name] = tried.get(name) or _try_models(plan, stackable[key][:2])
    groups: list[Group] = []
    first_reason = None
    for key, own in alike.items():
        few = "there are no more folds of one shape than workers"
        width = tried[names[key]] if key in stackable else reasons[own[0].trial] or few
        if isinstance(width, str):
            first_reason, count = first_reason or width, len(own)
        else:
            count = min(len(own), spread[key] * math.ceil(len(own) / (spread[key] * width)))
            # Trials that share a seed and a fold share their rows and their dropout, so they belong in one stack.
            own = sorted(own, key=lambda job: (trials[job.trial].config.seed, job.fold))
        groups += [tuple(sorted(own[len(own) * at // count : len(own) * (at + 1) // count])) for at in range(count)]
    groups.sort(key=len, reverse=True)
    if not (stacks := [group for group in groups if len(group) > 1]):
        return groups, f"Not stacked: {first_reason}."
    line = f"Stacked: {sum(map(len, stacks))} of {counted(jobs, 'fold')}, in {counted(stacks, 'stack')}"
    return groups, f"{line}; for others, {first_reason}." if first_reason else f"{line}."


def _try_models(plan: Plan, jobs: Sequence[Job]) -> int | str:
    """Return the width of these folds' stacks, or what keeps them out. The user's code runs in a process of its own."""

    def attempt() -> int | str:
        builder, host = StackBuilder(KeptTraces()), LocalHost(1, StopRequest(), lambda message: None)
        try:
            for fold in map(plan.fold, jobs):
                engine = LocalEngine(fold, host, None)
                builder.add(Member(fold, FoldState(fold, engine.flat_model), engine))
        except CannotStack as refusal:
            return about_the_model(str(refusal))
        return builder.most_members if builder.most_members > 1 else "the model is too large to gain from it"

    try:
        return call_in_fork(attempt, "tries a stack", plan.trials[jobs[0].trial].config.workers.timeout_seconds)
    except TrainerError:  # alone, the folds have the same bits, and each gives its own error
        return "a trial of the model failed"

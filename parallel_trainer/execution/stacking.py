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

_MOST_MEMBERS = 32
_STACKS_TO_BALANCE = 1.5  # for each worker


def group_jobs(
    plan: Plan, jobs: Sequence[Job], workers: int, obstacle: str | None, stackable: set[str]
) -> tuple[list[Group], str]:
    """Return the folds and stacks, the largest first, and a line that describes them.

    `stackable` remembers, from one call to the next, the models that have been found to stack.
    """
    trials = {number: plan.trials[number] for number in {job.trial for job in jobs}}
    reasons = {number: obstacle or why_alone(trial) for number, trial in trials.items()}
    keys = {number: stack_key(trial) for number, trial in trials.items() if not reasons[number]}
    alike: dict[str, list[Job]] = {}
    for job in jobs:
        alike.setdefault(keys.get(job.trial, str(job)), []).append(job)
    groups: list[Group] = []
    first_reason = None
    for key, own in alike.items():
        reason, count = reasons[own[0].trial], _stack_count(len(own), len(jobs), workers)
        if count >= len(own):
            reason = reason or "there are no more folds of one shape than workers"
        # Of a search's many shapes, one stands for the rest. A stack that cannot form after all says so itself.
        key = trials[own[0].trial].config.model.name if _is_one_of_many(len(own), len(jobs), workers) else key
        if not reason and key not in stackable:
            reason = _try_models(plan, own[:2])
        if not reason:
            stackable.add(key)
        first_reason, count = first_reason or reason, len(own) if reason else count
        # Trials that share a seed and a fold share their rows and their dropout, so they belong in one stack.
        own = own if reason else sorted(own, key=lambda job: (trials[job.trial].config.seed, job.fold))
        groups += [tuple(sorted(own[len(own) * at // count : len(own) * (at + 1) // count])) for at in range(count)]
    groups.sort(key=len, reverse=True)
    if not (stacks := [group for group in groups if len(group) > 1]):
        return groups, f"Not stacked: {first_reason}."
    line = f"Stacked: {sum(map(len, stacks))} of {counted(jobs, 'fold')}, in {counted(stacks, 'stack')}"
    return groups, f"{line}; for others, {first_reason}." if first_reason else f"{line}."


def _is_one_of_many(alike: int, folds: int, workers: int) -> bool:
    return alike * max(2, workers) * _STACKS_TO_BALANCE <= folds


def _stack_count(alike: int, folds: int, workers: int) -> int:
    """Folds of one shape are spread evenly over the workers, unless there are enough other shapes to go round."""
    if _is_one_of_many(alike, folds, workers):
        return math.ceil(alike / _MOST_MEMBERS)
    return workers * math.ceil(alike / (workers * _MOST_MEMBERS))


def _try_models(plan: Plan, jobs: Sequence[Job]) -> str | None:
    """Return what keeps these folds' models out of stacks. The user's code runs in a process of its own."""

    def attempt() -> str | None:
        builder, host = StackBuilder(), LocalHost(1, StopRequest(), lambda message: None)
        try:
            for fold in map(plan.fold, jobs):
                engine = LocalEngine(fold, host, None)
                builder.add(Member(fold, FoldState(fold, engine.flat_model), engine))
        except CannotStack as refusal:
            return about_the_model(str(refusal))
        return None

    try:
        return call_in_fork(attempt, "tries a stack", plan.trials[jobs[0].trial].config.workers.timeout_seconds)
    except TrainerError:  # alone, the folds have the same bits, and each gives its own error
        return "a trial of the model failed"

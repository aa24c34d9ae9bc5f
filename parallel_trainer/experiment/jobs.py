"""Jobs at work: hold each fold, put it on an engine or in a stack, and turn a failure into an outcome."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from parallel_trainer.engine.devices import explained
from parallel_trainer.engine.distributed import DistributedEngine
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.engine.ranks import Ranks
from parallel_trainer.engine.template import Template
from parallel_trainer.errors import InputError, Stopped, StorageError, portable
from parallel_trainer.experiment.fold_run import FoldRun
from parallel_trainer.experiment.plan import FoldHost, Job, Plan
from parallel_trainer.experiment.results import FoldResult
from parallel_trainer.experiment.stored import blank_result, store_result
from parallel_trainer.training.stacks.stack import Member, Stack


class Outcome(NamedTuple):
    result: FoldResult
    bad_input: bool = False


Group = tuple[Job, ...]
"""Folds that one process takes on together: a single one, or a stack."""


def run_group(
    plan: Plan, jobs: Group, host: FoldHost, template: Template | None, **options: Any
) -> Iterator[tuple[Job, Outcome]]:
    """Yield each fold's outcome as it ends. Only a stop or a full disk, which concern every fold, is raised."""
    stacked = len(jobs) > 1
    turns = {job: _turns(plan, job, host, None if stacked else template, stacked=stacked, **options) for job in jobs}
    stack = None
    try:
        while turns:
            members = []
            for job, turn in list(turns.items()):
                try:
                    members.append(next(turn))
                except StopIteration as end:
                    del turns[job]
                    yield job, end.value
            if members:
                stack = stack or Stack(members)
                stack.train_epoch(members, host.check)
    except Stopped as stop:
        for turn in turns.values():
            with suppress(Stopped, StopIteration):
                turn.throw(stop)  # so that it saves
        raise
    finally:
        for turn in turns.values():
            turn.close()


def _turns(
    plan: Plan,
    job: Job,
    host: FoldHost,
    template: Template | None,
    *,
    stacked: bool,
    isolate: bool = False,
    ranks: Ranks | None = None,
) -> Generator[Member, None, Outcome]:
    folder = plan.folder.fold(*job)
    with ExitStack() as held:
        locked = False
        try:
            held.enter_context(folder.locked())
            locked = True
            if (stored := plan.stored(job)).status == "finished":  # by another command, while this one queued
                return Outcome(stored)
            fold = plan.experiment.fold(*job)
            engine = (
                DistributedEngine(fold, host, ranks) if ranks else LocalEngine(fold, host, template, isolate=isolate)
            )
            with engine:
                return Outcome((yield from FoldRun(plan, fold, engine.network, engine, host).turns(stacked=stacked)))
        except (Stopped, StorageError):
            raise
        except Exception as raised:
            error = explained(raised)
            if plan.debug and not isinstance(error, InputError):
                raise
            bad_input = isinstance(error, InputError)
            text = str(plan.experiment.checked.located(error) if isinstance(error, InputError) else portable(error))
            failed = replace(blank_result(*job), status="failed", error=text)
            if locked and (folder.result() or {}).get("status") != "finished":  # keep a shorter run's result
                store_result(folder, failed)
            return Outcome(failed, bad_input)

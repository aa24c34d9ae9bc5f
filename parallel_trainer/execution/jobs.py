"""Trains a job, or a stack of jobs, in this process: locks each fold, and turns a failure into an outcome."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager

from parallel_trainer.engine.cuda.failures import explain_gpu_error
from parallel_trainer.engine.distributed.engine import DistributedEngine
from parallel_trainer.engine.distributed.transport import Ranks
from parallel_trainer.engine.host import Host
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.errors import InputError, MachineError, Stopped, StorageError, picklable_error
from parallel_trainer.execution.fold_run import FoldRun
from parallel_trainer.execution.plan import Group, Job, Outcome, Plan
from parallel_trainer.execution.rescoring import rescore
from parallel_trainer.interface.events import Notice
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.storage.fold_folder import FoldHeld
from parallel_trainer.storage.fold_integrity import mark_as_of
from parallel_trainer.storage.fold_result import store_result
from parallel_trainer.training.replay.record import about_the_model
from parallel_trainer.training.stacks.forming import StackBuilder
from parallel_trainer.training.stacks.provider import CannotStack, Member
from parallel_trainer.training.stacks.stack import Stack


def train_group(
    plan: Plan,
    jobs: Group,
    host: Host,
    fork_server: ForkServer | None,
    *,
    isolate: bool = False,
    ranks: Ranks | None = None,
) -> Iterator[tuple[Job, Outcome]]:
    """Yield each fold's outcome as it ends. Only a stop or a full disk, which concern every fold, is raised."""
    if len(jobs) > 1:
        for group in (yield from _train_stack(plan, jobs, host)):
            yield from train_group(plan, group, host, None)
        return
    with _Attempt(plan, jobs[0]) as attempt, attempt.catching_failure():
        if run := attempt.open(host, fork_server, isolate=isolate, ranks=ranks):
            attempt.outcome = Outcome(run.run())
    assert attempt.outcome is not None
    yield attempt.job, attempt.outcome


def _train_stack(plan: Plan, jobs: Group, host: Host) -> Generator[tuple[Job, Outcome], None, list[Group]]:
    """Train the folds that fit the first. Returns the groups that are left, whose models must be built anew."""
    runs: dict[_Attempt, FoldRun] = {}
    members: dict[_Attempt, Member] = {}
    builder: StackBuilder | None = None
    left, unlike = list(jobs), []
    with ExitStack() as opened:
        try:
            for job in jobs:
                attempt = opened.enter_context(_Attempt(plan, job))
                with attempt.catching_failure():
                    if run := attempt.open(host):
                        run.start()
                        attempt.outcome = Outcome(run.finish()) if run.is_paused else None
                if attempt.outcome is not None:
                    attempt.close()
                    left.remove(job)
                    yield job, attempt.outcome
                    continue
                assert run is not None
                member = Member(run.fold, run.state)
                if builder is None or builder.add(member):
                    builder = builder or StackBuilder(member)
                    runs[attempt], members[attempt] = run, member
                else:
                    attempt.close()
                    unlike.append(job)
            stack = builder.build() if builder else None
        except CannotStack as refusal:
            _tell_of_leaving(host, str(refusal) if len(left) > 1 else None)
            return [(job,) for job in left]
        if stack is not None:
            yield from _train_members(stack, runs, members, host)
    return [tuple(unlike)] if unlike else []


def _train_members(
    stack: Stack, runs: dict["_Attempt", FoldRun], members: dict["_Attempt", Member], host: Host
) -> Iterator[tuple[Job, Outcome]]:
    """In each epoch the stack takes the steps of all folds. Then each fold's own loop ends that epoch."""
    try:
        while runs:
            started = time.perf_counter()
            stack.train_epoch([members[attempt] for attempt in runs], host.check)
            seconds = time.perf_counter() - started
            _tell_of_leaving(host, stack.refusal)
            for attempt, run in list(runs.items()):
                with attempt.catching_failure():
                    run.train_epoch(stacked_seconds=seconds)
                    if run.is_trained or run.is_paused:
                        del runs[attempt]  # `finish` saves it, and leaves no state to save again
                        attempt.outcome = Outcome(run.finish())
                if attempt.outcome is not None:
                    runs.pop(attempt, None)
                    attempt.close()
                    yield attempt.job, attempt.outcome
    except Stopped:
        for run in runs.values():
            run.save()
        raise


def _tell_of_leaving(host: Host, reason: str | None) -> None:
    if reason is not None:
        host.emit(Notice(f"Some folds go on outside their stack: {about_the_model(reason)}."))


class _Attempt(ExitStack):
    """One try at a job. It holds the fold's lock and its engine until it is closed."""

    def __init__(self, plan: Plan, job: Job) -> None:
        super().__init__()
        self.job = job
        self.outcome: Outcome | None = None
        self._plan = plan
        self._folder = plan.folder.fold(*job)
        self._is_locked = False

    def open(
        self, host: Host, fork_server: ForkServer | None = None, *, isolate: bool = False, ranks: Ranks | None = None
    ) -> FoldRun | None:
        """Return None if there is nothing to train, as when another command has done that while this one queued."""

        def wait(held: str) -> None:
            host.emit(Notice(f"{held} Waiting for it."))
            host.check()

        self.enter_context(self._folder.locked(wait if self._plan.waits else None))
        self._is_locked = True
        if not self._plan.needs_training(self.job):
            self.outcome = Outcome(self._plan.stored(self.job))
            return None
        if self._plan.folder.exists():  # a replay trains in a bare one
            mark_as_of(self._folder, self._plan.folder.record["experiment"])
        fold = self._plan.fold(self.job)
        engine = (
            DistributedEngine(fold, host, ranks) if ranks else LocalEngine(fold, host, fork_server, isolate=isolate)
        )
        self.enter_context(engine)
        if self._plan.stage.rescores:
            self.outcome = Outcome(rescore(self._plan, fold, engine.flat_model, engine, host))
            return None
        return self.enter_context(closing(FoldRun(self._plan, fold, engine.flat_model, engine, host)))

    @contextmanager
    def catching_failure(self) -> Iterator[None]:
        """Make an error that concerns this fold alone its outcome."""
        try:
            yield
        except (Stopped, StorageError):
            raise
        except FoldHeld as held:
            self.outcome = Outcome.failed(self.job, str(held), bad_input=True)._replace(held=True)
        except Exception as raised:
            error = explain_gpu_error(raised)
            if isinstance(error, InputError):
                self.outcome = Outcome.failed(
                    self.job, str(self._plan.experiment.checked.located(error)), bad_input=True
                )
            elif self._plan.debug:
                raise
            else:
                error = picklable_error(error)
                self.outcome = Outcome.failed(self.job, str(error), by_machine=isinstance(error, MachineError))
            if self._is_locked and (self._folder.result() or {}).get("status") != "finished":
                store_result(self._folder, self.outcome.result)  # but never over the result of fewer epochs

"""The driver of folds: every command, and the estimators, train through it. One fold is a group of one."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

from parallel_trainer.engine.inline import Host
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.execution.fit_run import FitRun
from parallel_trainer.execution.fold_run import FoldRun, NewEngine
from parallel_trainer.execution.plan import Group, Job, Outcome, Plan
from parallel_trainer.interface.events import Notice
from parallel_trainer.support.errors import Stopped
from parallel_trainer.training.gradients.trace.program import about_the_model
from parallel_trainer.training.gradients.trace.traced import why_not_traced
from parallel_trainer.training.loop.train import Member, train
from parallel_trainer.training.stacks.feed import runs_users_code
from parallel_trainer.training.stacks.gradients import CannotStack
from parallel_trainer.training.stacks.stack import StackBuilder, why_alone
from parallel_trainer.training.stacks.variants import KeptTraces

_STEPS_THAT_PAY = 200  # for the traces of a single fold


def train_group(
    plan: Plan, jobs: Group, host: Host, new_engine: NewEngine, kept: KeptTraces | None = None
) -> Iterator[tuple[Job, Outcome]]:
    """Yield each fold's outcome as it ends. Only a stop or a full disk, which concern every fold, is raised."""

    def tell_of_leaving(reason: str) -> None:
        host.emit(Notice(f"Some folds go on outside their stack: {about_the_model(reason)}."))

    if plan.trials[jobs[0].trial].config.fit:
        yield from ((job, FitRun(plan, job, host).run()) for job in jobs)
        return
    groups = deque([jobs])
    while groups:
        left = list(groups.popleft())
        runs = [FoldRun(plan, job, host) for job in left]
        try:
            with closing(drive(runs, host, new_engine, tell_of_leaving, kept)) as ended:
                for run in ended:
                    run.close()
                    if run.outcome is not None:
                        left.remove(run.job)
                        yield run.job, run.outcome
        except CannotStack as refusal:
            if len(left) > 1:
                tell_of_leaving(str(refusal))
            groups.extend((job,) for job in left)
        else:
            if left:
                groups.append(tuple(left))


def drive(
    runs: Sequence[FoldRun],
    host: Host,
    new_engine: NewEngine,
    on_leaving: Callable[[str], None],
    kept: KeptTraces | None = None,
) -> Generator[FoldRun, None, None]:
    """Train folds as a stack, and yield each as it ends. All are closed afterwards.

    A fold that does not fit the first one's stack is yielded without an outcome, and its model must be built anew. So
    must all, if `CannotStack` is raised, which it is only for several. Those past the stack's width are not begun.
    """
    builder = StackBuilder(kept or KeptTraces())
    training: dict[Member, FoldRun] = {}
    with ExitStack() as opened:
        for run in runs:
            if builder.is_full:
                break
            opened.enter_context(run).start(new_engine)
            if run.outcome is None and (len(runs) == 1 or builder.add(run.member)):
                training[run.member] = run
            else:
                yield run
        if len(runs) == 1 and training and _gains_from_a_stack_of_one(runs[0]):
            with suppress(CannotStack):
                builder.add(runs[0].member)
        try:
            stack = builder.build(lambda: host.cores, on_leaving if len(runs) > 1 else lambda reason: None)
            for member, boundary in train(list(training), stack):
                training[member].handle(boundary)
                if training[member].outcome is not None:
                    yield training.pop(member)
                else:  # after its last fold, a runner's next message is its next assignment
                    host.check()
        except Stopped:
            for run in training.values():
                if not run.is_ending:
                    run.save()
            raise
        for run in training.values():  # those that have taken the plan's `most_steps`
            run.end()
            yield run


def _gains_from_a_stack_of_one(run: FoldRun) -> bool:
    """That takes many steps at a time, without the rounds that workers need."""
    fold, train = run.fold, run.fold.config.train
    if not isinstance(run.engine, LocalEngine) or run.engine.isolate or why_not_traced(fold, run.engine.flat_model):
        return False
    steps_left = train.epochs * fold.batches_per_epoch - run.state.progress.steps
    is_one_shard = (train.shard_size or train.batch_size) >= train.batch_size
    return is_one_shard and steps_left >= _STEPS_THAT_PAY and not (why_alone(fold.trial) or runs_users_code(fold))

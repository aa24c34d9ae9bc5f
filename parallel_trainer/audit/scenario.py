"""Trains a fold once for `verify`, in a process of its own that loads the user's code and data afresh."""

import os
import signal
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from parallel_trainer.audit.probe import Probe
from parallel_trainer.audit.trace import Address, Paused, Trace, TracingEngine, digest
from parallel_trainer.data.folds import pick_fold
from parallel_trainer.engine.cuda.failures import explain_gpu_error
from parallel_trainer.engine.devices import Gpus
from parallel_trainer.engine.inline import LocalHost
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.execution.driver import FoldRun
from parallel_trainer.execution.local import max_useful_workers
from parallel_trainer.execution.plan import Job, Plan
from parallel_trainer.experiment.experiment import check_fold, prepare
from parallel_trainer.experiment.identity import experiment_hash, identity_of
from parallel_trainer.interface.events import Message, Notice
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.processes.channel import Channel
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.storage.fold.checkpoint import Checkpoints, read_checkpoint
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError, TrainerError, TrainingError, picklable_error
from parallel_trainer.training.gradients.trace.program import about_the_model
from parallel_trainer.training.loop.evaluate import score
from parallel_trainer.training.stacks.eligibility import why_alone
from parallel_trainer.training.stacks.gradients import CannotStack, Member
from parallel_trainer.training.stacks.stack import StackBuilder
from parallel_trainer.training.types.fingerprint import fingerprint
from parallel_trainer.training.types.shards import Subset

_COMPANIONS = 3  # other folds in the stack
_EVALUATED_ROWS = 1024  # at the end of a bounded run


class Context(NamedTuple):
    """What every scenario inherits."""

    request: TrainRequest
    trial: int
    gpus: Gpus
    most_steps: int | None


class Segment(NamedTuple):
    """One process's part of a scenario. The steps are those after which something happens."""

    workers: int
    kill_after: int | None = None
    stop_after: int | None = None
    way: Literal["eager", "replayed", "stacked"] = "eager"


@dataclass
class ScenarioResult:
    trace: Trace = field(default_factory=Trace)
    complete: bool = False
    max_useful_workers: int = 1
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: TrainerError | None = None
    obstacle: str | None = None  # to replaying or stacking


def run_scenario(
    fork_server: ForkServer, segments: list[Segment], folder: Path, probed: Collection[Address] = ()
) -> ScenarioResult:
    """Train a scenario in `folder`, one segment after another."""
    result = ScenarioResult()
    for segment in segments:
        child = fork_server.start(_serve)
        try:
            child.channel.send((segment, folder, probed, result))
            result = child.channel.receive()
        except OSError:
            result.error = TrainingError(f"The process that trained the fold {child.end()}.")
        finally:
            child.end()
        if result.error is not None:
            break
    return result


def _serve(channel: Channel, fork_server: ForkServer) -> None:
    segment, folder, probed, result = channel.receive()
    if probed:
        Probe(folder, probed)
    try:
        _train(fork_server.context, segment, folder, bool(probed), result)
    except Exception as raised:
        error = picklable_error(explain_gpu_error(raised))
        result.error = fork_server.context.request.config.located(error) if isinstance(error, InputError) else error
    channel.send(result)


def _train(context: Context, segment: Segment, folder: Path, detailed: bool, result: ScenarioResult) -> None:
    request, trace, to_kill = context.request, result.trace, segment.kill_after

    def emit(message: Message) -> None:
        if isinstance(message, Notice) and message.warning:
            result.warnings.append(message.text)

    def before_round(steps: int) -> None:
        nonlocal to_kill
        steps = _steps_taken(run) if segment.way == "stacked" else steps
        if any(limit is not None and steps >= limit for limit in (segment.stop_after, context.most_steps)):
            raise Paused
        if to_kill is not None and steps >= to_kill and (pids := engine.worker_pids()):
            os.kill(pids[0], signal.SIGKILL)
            to_kill = None

    experiment = prepare(request.config, request.objects, result.warnings.append, context.gpus.first)
    job = Job(context.trial, pick_fold((request.folds or [1])[0], experiment.splits.count))
    check_fold(experiment.bare_fold(*job))
    result.notes = experiment.notes(job.trial)
    plan = Plan(experiment, RunFolder(folder))
    fold, files, result.max_useful_workers = (
        experiment.fold(*job),
        plan.folder.fold(*job),
        max_useful_workers(plan, job),
    )
    fold = replace(fold, tracing="at once" if segment.way == "replayed" else "never")
    host = LocalHost(segment.workers, StopRequest(), emit, context.gpus.for_workers(segment.workers))
    with ExitStack() as stack:
        stack.enter_context(files.locked())
        fork_server = stack.enter_context(closing(ForkServer(plan)))
        engine = stack.enter_context(LocalEngine(fold, host, fork_server, isolate=to_kill is not None))
        tracing = TracingEngine(engine, trace, before_round, detailed)
        run = stack.enter_context(closing(FoldRun(plan, fold, engine.flat_model, tracing, host)))
        try:
            finished = _run_stacked(plan, run, host, context.most_steps) if segment.way == "stacked" else run.run()
            trace.fingerprint, result.complete = finished.fingerprint, True
            figures = [finished.metrics, finished.test_metrics]
        except CannotStack as refusal:
            result.obstacle = about_the_model(str(refusal))
            return
        except Paused:
            if segment.stop_after is not None:
                return
            epoch = run.state.progress.epoch + bool(run.state.progress.batch)
            scored = score(fold, tracing, Subset.HELD_OUT, fold.rows.held_out[:_EVALUATED_ROWS], epoch)
            trace.fingerprint = fingerprint(engine.flat_model.state_dict(), scored and scored.outputs)
            figures = [scored.figures if scored else None]
        if segment.way == "replayed" and (obstacle := engine.why_not_traced):
            result.obstacle = about_the_model(obstacle)
    saved = read_checkpoint(Checkpoints(files.path).newest)
    trace.ending = {
        "data": experiment_hash(identity_of(experiment)),
        "update": digest(saved and saved[0]),
        "metrics": digest([figures, [line | {"seconds": None} for line in files.history()]]),
    }


def _run_stacked(plan: Plan, run: FoldRun, host: LocalHost, most_steps: int | None) -> FoldResult:
    """Train the fold as the last member of a stack. Raises `CannotStack`."""
    fold = run.fold
    if reason := "stacks are for CPUs" if host.gpus else why_alone(fold.trial):
        raise CannotStack(reason)
    others = [other for other in plan.experiment.splits.folds if other != fold.id][:_COMPANIONS]
    with ExitStack() as opened:
        run.start()
        builder, runs = StackBuilder(member := Member(run.fold, run.state)), []
        for other in others:
            opened.enter_context(plan.folder.fold(fold.trial.number, other).locked())
            own = plan.experiment.fold(fold.trial.number, other)
            engine = opened.enter_context(LocalEngine(own, host, None))
            companion = opened.enter_context(closing(FoldRun(plan, own, engine.flat_model, engine, host)))
            companion.start()
            runs += [companion] * builder.add(Member(companion.fold, companion.state))
        builder.members.reverse()
        stack = builder.build()
        try:
            while not run.is_trained:
                if member not in stack.members:
                    raise CannotStack(stack.refusal)
                left = None if most_steps is None else most_steps - _steps_taken(run) + run.state.progress.batch
                stack.train_epoch(builder.members, host.check, until_batch=left)
                run.train_epoch(stacked_seconds=0)
                for companion in runs:
                    with suppress(TrainingError):  # it is not the fold in question
                        companion.train_epoch(stacked_seconds=0)
        except Paused:
            run.save()
            raise
    return run.finish()


def _steps_taken(run: FoldRun) -> int:
    """Those of epochs that were rolled back too."""
    return len(run.state.progress.history) * run.fold.batches_per_epoch + run.state.progress.batch

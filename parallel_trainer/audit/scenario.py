"""Trains a fold once for `verify`, in a process of its own that loads the user's code and data afresh."""

import math
import os
import signal
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from parallel_trainer.audit.digests import Address, DigestLog, LoggingEngine, Probe, digest
from parallel_trainer.data.folds import pick_fold
from parallel_trainer.engine.cuda.failures import explain_gpu_error
from parallel_trainer.engine.devices import Gpus
from parallel_trainer.engine.inline import LocalHost
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.execution.driver import drive
from parallel_trainer.execution.fit_run import FitRun
from parallel_trainer.execution.fold_run import FoldRun
from parallel_trainer.execution.local import max_useful_workers
from parallel_trainer.execution.plan import Job, Plan
from parallel_trainer.experiment.experiment import check_fold, prepare
from parallel_trainer.interface.events import Event, Message, Notice
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.processes.channel import Channel
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.storage.fold.checkpoint import Checkpoints, read_checkpoint
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError, TrainerError, TrainingError, picklable_error
from parallel_trainer.training.fold.fold import Fold, Tracing
from parallel_trainer.training.gradients.trace.program import about_the_model
from parallel_trainer.training.loop.evaluate import score
from parallel_trainer.training.stacks.gradients import CannotStack
from parallel_trainer.training.stacks.stack import why_alone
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
    way: Literal["eager", "traced", "stacked"] = "eager"


@dataclass
class ScenarioResult:
    log: DigestLog = field(default_factory=DigestLog)
    complete: bool = False
    max_useful_workers: int = 1
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: TrainerError | None = None
    obstacle: str | None = None  # to tracing or stacking
    epochs: list[str] = field(default_factory=list)  # the fingerprints of a fit's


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
    request, log = context.request, result.log

    def emit(message: Message) -> None:
        if isinstance(message, Notice) and message.warning:
            result.warnings.append(message.text)

    experiment = prepare(request.config, request.objects, result.warnings.append, context.gpus.first, strict=False)
    fold = pick_fold((request.folds or [1])[0], experiment.splits.count)
    job = Job(context.trial, experiment.members(context.trial, fold)[0])  # one member stands for a bag
    check_fold(experiment.bare_fold(*job))
    most_steps = min(limit for limit in (segment.stop_after, context.most_steps, math.inf) if limit is not None)
    tracing: Tracing = "at once" if segment.way == "traced" else "never"
    plan = Plan(experiment, RunFolder(folder), tracing=tracing, most_steps=most_steps)
    result.notes, result.max_useful_workers = experiment.notes(job.trial), max_useful_workers(plan, job)
    host = LocalHost(segment.workers, StopRequest(), emit, context.gpus.for_workers(segment.workers))
    if experiment.trials[job.trial].config.fit:
        _fit(replace(plan, rung=segment.stop_after), job, host, segment.kill_after, result)
        return
    jobs = [job]
    if segment.way == "stacked":
        result.obstacle = "stacks are for CPUs" if host.gpus else why_alone(experiment.trials[job.trial])
        # It goes last, since the first member is the one that is traced.
        alike = [other for other in experiment.splits.folds if bool(other.member) == bool(job.fold.member)]
        jobs[:0] = [Job(job.trial, other) for other in alike if other != job.fold][:_COMPANIONS]
    if result.obstacle is not None:
        return

    def new_engine(fold: Fold) -> LocalEngine | LoggingEngine:
        if fold.id != job.fold:
            return LocalEngine(fold, host, None)
        engine = LocalEngine(fold, host, fork_server, isolate=segment.kill_after is not None)
        return LoggingEngine(engine, log, segment.kill_after, detailed)

    def leave(reason: str) -> None:
        raise CannotStack(reason)

    runs = [FoldRun(plan, own, host) for own in jobs]
    with closing(ForkServer(plan)) as fork_server, closing(drive(runs, host, new_engine, leave)) as ended:
        try:
            run = next((run for run in ended if run.job == job), None)
        except CannotStack as refusal:
            result.obstacle = about_the_model(str(refusal))
            return
        if run is None:
            result.obstacle = "the model is too large to gain from it"
        elif (outcome := run.outcome) is None:
            result.obstacle = "the model's folds differ in more than their weights"
        elif outcome.result.error is not None:
            result.error = (InputError if outcome.bad_input else TrainingError)(outcome.result.error)
        elif outcome.result.status == "finished" or segment.stop_after is None:
            _note_ending(run, outcome.result, plan, result)
            if segment.way == "traced" and isinstance(run.engine, LoggingEngine) and run.engine.why_not_traced:
                result.obstacle = about_the_model(run.engine.why_not_traced)


def _fit(plan: Plan, job: Job, host: LocalHost, kill_after: int | None, result: ScenarioResult) -> None:
    """Its steps are its epochs."""

    def emit(message: Message) -> None:
        nonlocal kill_after
        if isinstance(message, Event) and message.epoch == kill_after and run.process:
            kill_after = None
            os.kill(run.process.pid, signal.SIGKILL)
        elif isinstance(message, Notice) and not message.warning and not message.text.startswith("Resuming"):
            result.warnings.append(message.text)

    run = FitRun(plan, job, LocalHost(1, host.stop, emit, host.gpus))
    outcome, log = run.run(), result.log
    if outcome.result.error is not None:
        result.error = (InputError if outcome.bad_input else TrainingError)(outcome.result.error)
    log.fingerprint, log.steps, result.complete = outcome.result.fingerprint, outcome.result.epochs, True
    result.epochs = [line["fingerprint"] for line in plan.folder.fold(*job).history()]
    metrics = [outcome.result.metrics, outcome.result.test_metrics, result.epochs]
    log.ending = {"data": plan.experiment.identity.hash, "metrics": digest(metrics)}


def _note_ending(run: FoldRun, ended: FoldResult, plan: Plan, result: ScenarioResult) -> None:
    """A fold that has paused is scored as it is."""
    log, fold, files = result.log, run.fold, plan.folder.fold(*run.job)
    log.fingerprint, result.complete = ended.fingerprint, ended.status == "finished"
    metrics = [ended.metrics, ended.test_metrics]
    if not result.complete:
        epoch = run.state.progress.epoch + bool(run.state.progress.batch)
        scored = score(fold, run.engine, Subset.HELD_OUT, fold.rows.held_out[:_EVALUATED_ROWS], epoch)
        log.fingerprint = fingerprint(run.engine.flat_model.state_dict(), scored and scored.outputs)
        metrics = [scored.metrics if scored else None]
    saved = read_checkpoint(Checkpoints(files.path).newest)
    log.ending = {
        "data": plan.experiment.identity.hash,
        "update": digest(saved and saved[0]),
        "metrics": digest([metrics, [line | {"seconds": None} for line in files.history()]]),
    }

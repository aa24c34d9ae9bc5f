"""Trains a fold once for `verify`, in a process of its own that loads the user's code and data afresh."""

import os
import signal
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from parallel_trainer.audit.probe import Probe
from parallel_trainer.audit.trace import Address, Paused, Trace, TracingEngine, digest
from parallel_trainer.engine.channel import Channel
from parallel_trainer.engine.devices import Gpus, explained
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.engine.template import Template
from parallel_trainer.errors import InputError, TrainerError, TrainingError, portable
from parallel_trainer.experiment.dispatch import appetite
from parallel_trainer.experiment.events import Message, Notice
from parallel_trainer.experiment.fold_run import FoldRun, score
from parallel_trainer.experiment.identity import experiment_hash, identity_of
from parallel_trainer.experiment.plan import Job, LocalHost, Plan
from parallel_trainer.experiment.preparation import check_fold, prepare
from parallel_trainer.experiment.requests import TrainRequest
from parallel_trainer.experiment.run import pick_fold
from parallel_trainer.experiment.signals import StopRequest
from parallel_trainer.runs.checkpoint import Checkpoints, read_checkpoint
from parallel_trainer.runs.folder import RunFolder
from parallel_trainer.training.fingerprint import fingerprint
from parallel_trainer.training.work import Subset

_EVALUATED_ROWS = 1024  # at the end of a bounded run


class Context(NamedTuple):
    """What every scenario inherits."""

    request: TrainRequest
    gpus: Gpus
    most_steps: int | None


class Leg(NamedTuple):
    """One process's part of a scenario. The steps are those after which something happens."""

    workers: int
    kill_after: int | None = None
    stop_after: int | None = None


@dataclass
class Taken:
    trace: Trace = field(default_factory=Trace)
    complete: bool = False
    appetite: int = 1
    warnings: list[str] = field(default_factory=list)
    error: TrainerError | None = None


def take(template: Template, legs: list[Leg], folder: Path, probed: Collection[Address] = ()) -> Taken:
    """Train a scenario in `folder`, leg after leg."""
    taken = Taken()
    for leg in legs:
        child = template.start(_serve)
        try:
            child.channel.send((leg, folder, probed, taken))
            taken = child.channel.receive()
        except OSError:
            taken.error = TrainingError(f"The process that trained the fold {child.end()}.")
        finally:
            child.end()
        if taken.error is not None:
            break
    return taken


def _serve(channel: Channel, template: Template) -> None:
    leg, folder, probed, taken = channel.receive()
    if probed:
        Probe(folder, probed)
    try:
        _train(template.context, leg, folder, bool(probed), taken)
    except Exception as raised:
        error = portable(explained(raised))
        taken.error = template.context.request.config.located(error) if isinstance(error, InputError) else error
    channel.send(taken)


def _train(context: Context, leg: Leg, folder: Path, detailed: bool, taken: Taken) -> None:
    request, trace, to_kill = context.request, taken.trace, leg.kill_after

    def emit(message: Message) -> None:
        if isinstance(message, Notice) and message.warning:
            taken.warnings.append(message.text)

    def before_round(steps: int) -> None:
        nonlocal to_kill
        if any(limit is not None and steps >= limit for limit in (leg.stop_after, context.most_steps)):
            raise Paused
        if to_kill is not None and steps >= to_kill and (pids := engine.worker_pids()):
            os.kill(pids[0], signal.SIGKILL)
            to_kill = None

    experiment = prepare(request.config, request.objects, taken.warnings.append)
    job = Job(request.trials[0], pick_fold((request.folds or [1])[0], experiment.splits.count))
    check_fold(experiment.outline(*job))
    plan = Plan(experiment, RunFolder(folder))
    fold, files, taken.appetite = experiment.fold(*job), plan.folder.fold(*job), appetite(plan, job)
    host = LocalHost(leg.workers, StopRequest(), emit, context.gpus.for_workers(leg.workers))
    with ExitStack() as stack:
        stack.enter_context(files.locked())
        template = stack.enter_context(closing(Template(plan)))
        engine = stack.enter_context(LocalEngine(fold, host, template, isolate=to_kill is not None))
        tracing = TracingEngine(engine, trace, before_round, detailed)
        try:
            result = FoldRun(plan, fold, engine.network, tracing, host).run()
            trace.fingerprint, figures, taken.complete = result.fingerprint, [result.metrics, result.test_metrics], True
        except Paused:
            if leg.stop_after is not None:
                return
            scored = score(fold, tracing, Subset.HELD_OUT, fold.rows.held_out[:_EVALUATED_ROWS], trace.calls[-1].epoch)
            trace.fingerprint = fingerprint(engine.network.state_dict(), scored and scored.outputs)
            figures = [scored.figures if scored else None]
    saved = read_checkpoint(Checkpoints(files.path).newest)
    trace.ending = {
        "data": experiment_hash(identity_of(experiment)),
        "update": digest(saved and saved[0]),
        "metrics": digest([figures, [line | {"seconds": None} for line in files.history()]]),
    }

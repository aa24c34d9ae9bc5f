"""A sweep on a Dask cluster, over a folder that all its machines share.

    this command ── a task for each fold ──▶ scheduler ──▶ Dask worker ──▶ fresh interpreter (trains the fold,
                 ◀── events, outcome ────────────────────────────────────┘                  and writes its files)

Only the request travels; the data, the code and the checkpoints lie in the shared file system. So a fold whose
worker is lost is simply a task again, and goes on from its last checkpoint.
"""

import itertools
import pickle
import queue
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from parallel_trainer.execution import dask_task
from parallel_trainer.execution.plan import Job, Outcome, Plan
from parallel_trainer.interface.events import Emit, Event, Notice, WithModel, name_fold
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.processes.fresh_interpreter import Operation, pickled
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.processes.supervision import FOLD_TRIES, TICK_SECONDS, Retries
from parallel_trainer.support.errors import (
    InputError,
    Stopped,
    StorageError,
    TrainerError,
    TrainingError,
    missing_extra,
)

_CONNECT_SECONDS = 10


class DaskExecutor:
    """The connection to a scheduler. Closing it stops the folds that are running, each with a checkpoint."""

    def __init__(self, request: TrainRequest, emit: Emit) -> None:
        try:
            import distributed
        except ImportError:
            raise missing_extra("--scheduler", "distributed") from None
        self._request, self._emit = replace(request, security=None), emit  # the workers get it, and no key
        self._topic = f"parallel-trainer-{uuid.uuid4().hex}"
        self._stages = itertools.count(1)
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        address = request.scheduler or ""
        try:
            where: Any = {"scheduler_file" if Path(address).is_file() else "address": address}
            self._client = distributed.Client(
                **where, security=request.security, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError, KeyError) as error:
            raise InputError(
                f"Cannot reach a Dask scheduler at {address}: {error}. Give the address that `dask scheduler` "
                "prints, such as tcp://host:8786, or its scheduler file."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(Exception):  # or the scheduler logs an error as it tells this client that it has left
            self._client.unsubscribe_topic("all")
        self._client.close()

    def platform(self) -> dict[str, str]:
        """Return the platform of the workers, which this machine need not share."""
        if not self._client.nthreads():
            self._emit(Notice(f"Waiting for a worker to join {self._request.scheduler}."))
        wanted = self._request.gpus, self._request.portable
        future = self._submit("platform", dask_task.worker_platform, *wanted, retries=FOLD_TRIES - 1)
        try:
            answer = future.result()
        except Exception as error:
            raise _unusable(error) from None
        if isinstance(answer, TrainerError):
            raise answer
        return answer

    def train(self, plan: Plan, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        """Yield each fold's outcome as it ends."""
        self._client.subscribe_topic(self._topic, lambda event: self._inbox.put(pickle.loads(event[1])))
        self._client.subscribe_topic("all", self._tell_of_lost_worker)
        # A task of its own, so that it is sent once and can be made again if its worker is lost.
        stage = next(self._stages)
        work = pickled((self._request, plan.briefing(jobs), plan.rung, plan.sends_models, plan.final_epochs))
        payload = str(Path.cwd()), list(map(str, sys.path)), work
        shared = self._client.submit(tuple, payload, key=f"{self._topic}-request-{stage}")
        running: dict[Any, Job] = {}
        retries = Retries(FOLD_TRIES)

        def start(job: Job) -> None:
            name = f"trial-{job.trial}-fold-{job.fold}-stage-{stage}-try-{retries.losses(job) + 1}"
            running[future := self._submit(name, dask_task.train_fold, shared, job.trial, str(job.fold))] = job
            future.add_done_callback(self._inbox.put)

        for job in jobs:
            start(job)
        with StopRequest() as stop:
            while running:
                job = running.pop(future := self._next_ending(plan, stop))
                if isinstance(ending := self._ending(future), tuple):
                    result, bad_input, by_machine = ending
                    result = plan.stored(job) if result.status == "finished" else result
                    yield job, Outcome(result, bad_input, by_machine=by_machine)
                    continue
                text = f"The worker of {name_fold(*job, len(plan.trials) > 1)} {ending}."
                if retries.should_retry(job):
                    self._emit(
                        Notice(f"{text} Another goes on from the fold's last checkpoint.", warning=True, passing=True)
                    )
                    start(job)
                else:
                    yield job, Outcome.failed(job, f"{text} {retries.exhausted}", by_machine=True)

    def _tell_of_lost_worker(self, event: tuple[float, Any]) -> None:
        """Dask itself starts such a worker's tasks again, without a word."""
        tasks = event[1].get("processing-tasks", ()) if isinstance(event[1], dict) else ()
        if any(str(key).startswith(self._topic) for key in tasks):
            text = f"The Dask worker {event[1]['worker']} was lost. Others go on from its folds' last checkpoints."
            self._inbox.put(Notice(text, warning=True, passing=True))

    def _submit(self, name: str, operation: Operation[Any], *arguments: Any, **options: Any) -> Any:
        task = (self._topic, operation, *arguments)
        return self._client.submit(dask_task.call, *task, key=f"{self._topic}-{name}", **options)

    def _next_ending(self, plan: Plan, stop: StopRequest) -> Any:
        """Pass on the folds' messages until a task ends, and return its future."""
        while True:
            stop.check()
            with suppress(queue.Empty):
                if hasattr(message := self._inbox.get(timeout=TICK_SECONDS), "key"):
                    return message
                if isinstance(message, WithModel):
                    message = message._replace(event=replace(message.event, run=plan.folder.path))
                self._emit(replace(message, run=plan.folder.path) if isinstance(message, Event) else message)

    def _ending(self, future: Any) -> tuple[FoldResult, bool, bool] | str:
        """Return a fold's outcome, or how its worker was lost. Raise what concerns every fold."""
        from distributed import KilledWorker

        try:
            ending = future.result()
        except KilledWorker:
            return "was lost"
        except Exception as error:
            raise _unusable(error) from None
        if isinstance(ending, InputError | StorageError):
            raise ending
        if isinstance(ending, TrainerError):
            return "was told to stop" if isinstance(ending, Stopped) else f"failed: {str(ending).rstrip('.')}"
        return ending


def _unusable(error: Exception) -> TrainingError:
    return TrainingError(
        f"The cluster failed with {type(error).__name__}: {error}\nCheck that its scheduler still runs and that its "
        "workers have this version of parallel-trainer, then run the same command again."
    )

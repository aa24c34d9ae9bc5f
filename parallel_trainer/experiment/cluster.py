"""A sweep on a Dask cluster, over a folder that all its machines share.

    this command ── a task for each fold ──▶ scheduler ──▶ Dask worker ──▶ fresh interpreter (trains the fold,
                 ◀── events, outcome ────────────────────────────────────┘                  and writes its files)

Only the request travels; the data, the code and the checkpoints lie in the shared file system. So a fold whose
worker is lost is simply a task again, and goes on from its last checkpoint.
"""

import os
import pickle
import queue
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from parallel_trainer.data.folds import FoldId
from parallel_trainer.engine.watchdog import TICK_SECONDS
from parallel_trainer.errors import InputError, Stopped, StorageError, TrainerError, TrainingError
from parallel_trainer.experiment import cluster_task
from parallel_trainer.experiment.bridge import packed
from parallel_trainer.experiment.dispatch import train_jobs
from parallel_trainer.experiment.events import Emit, Event, Notice, name_fold
from parallel_trainer.experiment.identity import differences, experiment_hash, identity_of
from parallel_trainer.experiment.jobs import Outcome
from parallel_trainer.experiment.plan import Job, Plan
from parallel_trainer.experiment.preparation import prepare
from parallel_trainer.experiment.recording import continue_run
from parallel_trainer.experiment.requests import GpuChoice, TrainRequest
from parallel_trainer.experiment.results import FoldResult
from parallel_trainer.experiment.setting import local_setting
from parallel_trainer.experiment.signals import StopRequest
from parallel_trainer.experiment.stored import blank_result
from parallel_trainer.experiment.upgrades import adopt
from parallel_trainer.runs.folder import RunFolder

_MAX_TRIES = 10
_CONNECT_SECONDS = 10


class Cluster:
    """The connection to a scheduler. Closing it stops the folds that are running, each with a checkpoint."""

    def __init__(self, request: TrainRequest, emit: Emit) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError('--scheduler needs an extra package: pip install "parallel-trainer[dask]"') from None
        self._request, self._emit = request, emit
        self._topic = f"parallel-trainer-{uuid.uuid4().hex}"
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        address = request.scheduler or ""
        try:
            where: Any = {"scheduler_file" if Path(address).is_file() else "address": address}
            self._client = distributed.Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, KeyError) as error:
            raise InputError(
                f"Cannot reach a Dask scheduler at {address}: {error}. Give the address that `dask scheduler` "
                "prints, such as tcp://host:8786, or its scheduler file."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def platform(self) -> dict[str, str]:
        """Return the platform of the workers, which this machine need not share."""
        if not self._client.nthreads():
            self._emit(Notice(f"Waiting for a worker to join {self._request.scheduler}."))
        future = self._submit("platform", "platform_here", self._request.gpus, retries=_MAX_TRIES)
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
        # A task of its own, so that it is sent once and can be made again if its worker is lost.
        order = (str(Path.cwd()), list(map(str, sys.path)), packed((self._request, plan.folder.path.absolute())))
        shared = self._client.submit(tuple, order, key=f"{self._topic}-request")
        running: dict[Any, Job] = {}
        tries: Counter[Job] = Counter()

        def start(job: Job) -> None:
            tries[job] += 1
            name = f"trial-{job.trial}-fold-{job.fold}-try-{tries[job]}"
            running[future := self._submit(name, "train_here", shared, job.trial, str(job.fold))] = job
            future.add_done_callback(self._inbox.put)

        for job in jobs:
            start(job)
        with StopRequest() as stop:
            while running:
                job = running.pop(future := self._next_ending(plan, stop))
                if isinstance(ending := self._ending(future), tuple):
                    result, bad_input = ending
                    yield job, Outcome(plan.stored(job) if result.status == "finished" else result, bad_input)
                    continue
                text = f"The worker of {name_fold(*job, len(plan.trials) > 1)} {ending}."
                if tries[job] < _MAX_TRIES:
                    self._emit(Notice(f"{text} Another goes on from the fold's last checkpoint.", warning=True))
                    start(job)
                else:
                    error = f"{text} It was the last of {_MAX_TRIES} tries."
                    yield job, Outcome(replace(blank_result(*job), status="failed", error=error))

    def _submit(self, name: str, function: str, *arguments: Any, **options: Any) -> Any:
        task = (self._topic, self._request.portable, f"experiment.cluster:{function}", *arguments)
        return self._client.submit(cluster_task.call, *task, key=f"{self._topic}-{name}", **options)

    def _next_ending(self, plan: Plan, stop: StopRequest) -> Any:
        """Pass on the folds' messages until a task ends, and return its future."""
        while True:
            stop.check()
            with suppress(queue.Empty):
                if hasattr(message := self._inbox.get(timeout=TICK_SECONDS), "key"):
                    return message
                self._emit(replace(message, run=plan.folder.path) if isinstance(message, Event) else message)

    def _ending(self, future: Any) -> tuple[FoldResult, bool] | str:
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


def platform_here(gpus: GpuChoice, emit: Emit) -> dict[str, str]:
    return local_setting(gpus).platform


def train_here(order: tuple[str, list[str], bytes], trial: int, fold: str, emit: Emit) -> tuple[FoldResult, bool]:
    """Train one fold for a client, as if in its working folder."""
    working_folder, paths, payload = order
    with suppress(OSError):
        os.chdir(working_folder)
    sys.path += [path for path in paths if path not in sys.path]
    request, path = pickle.loads(payload)
    folder, job, machine = RunFolder(path), Job(trial, FoldId.parse(fold)), os.uname().nodename
    if not folder.exists():
        raise InputError(f"{machine} cannot see {path}. Give --out a folder that all machines share, by one path.")
    setting, experiment = local_setting(request.gpus), prepare(request.config, request.objects, lambda warning: None)
    identity = identity_of(experiment)
    if experiment_hash(identity) != folder.record["experiment"] and not adopt(experiment, folder, lambda text: None):
        changes = "; ".join(differences(folder.record["identity"], identity))
        raise InputError(f"{machine} finds another experiment: {changes}. Leave its files alone while a sweep runs.")
    experiment.splits = folder.splits()
    continue_run(folder, experiment, setting.platform, accept_platform=request.accept_platform)
    _wait_until_free(folder, job, request.config.trials[0].workers.timeout_seconds)
    ((_, outcome),) = train_jobs(Plan(experiment, folder), [job], request.threads, setting, emit)
    return outcome.result, outcome.bad_input


def _wait_until_free(folder: RunFolder, job: Job, seconds: float) -> None:
    """A worker that Dask has given up for lost may still be saving the fold."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(InputError), folder.fold(*job).locked():
            return


def _unusable(error: Exception) -> TrainingError:
    return TrainingError(
        f"The cluster failed with {type(error).__name__}: {error}\nCheck that its scheduler still runs and that its "
        "workers have this version of parallel-trainer, then run the same command again."
    )

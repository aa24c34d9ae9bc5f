"""What every process of a run knows: the plan, its jobs, and the host that a job runs under."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from parallel_trainer.data.folds import FoldId
from parallel_trainer.engine.host import Host
from parallel_trainer.experiment.events import Emit, Event, Message, Notice
from parallel_trainer.experiment.preparation import Experiment
from parallel_trainer.experiment.results import FoldResult
from parallel_trainer.experiment.signals import StopRequest
from parallel_trainer.experiment.stored import stored_result
from parallel_trainer.runs.folder import RunFolder
from parallel_trainer.training.trial import Trial


class Job(NamedTuple):
    trial: int
    fold: FoldId


class FoldHost(Host, Protocol):
    def emit(self, message: Message) -> None: ...


class LocalHost:
    """Hosts a fold in the process that the user started."""

    def __init__(self, workers: int, stop: StopRequest, emit: Emit, gpus: Sequence[str] = ()) -> None:
        self.workers = workers
        self.gpus = gpus
        self.stop = stop
        self._emit = emit

    def check(self) -> None:
        self.stop.check()

    def emit(self, message: Message) -> None:
        self._emit(message)

    def warn(self, message: str) -> None:
        self._emit(Notice(message, warning=True))


@dataclass(frozen=True)
class Plan:
    """What every process of a run inherits."""

    experiment: Experiment
    folder: RunFolder
    debug: bool = False

    @property
    def trials(self) -> dict[int, Trial]:
        return self.experiment.trials

    def stored(self, job: Job) -> FoldResult:
        return stored_result(self.folder, *job, self.trials[job.trial].config.train.epochs)

    def event(self, job: Job, epoch: int, **details: Any) -> Event:
        kind: Any = "fold" if "result" in details else "epoch"
        settings = self.experiment.checked.points[job.trial - 1]
        return Event(
            kind, self.folder.path, job.trial, job.fold.label, job.fold.nested or None, settings, epoch, **details
        )

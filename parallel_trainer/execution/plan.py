"""What every process of a run knows: the plan, its jobs, and how a job can end."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from parallel_trainer.data.folds import ALL, FoldId
from parallel_trainer.experiment.experiment import Experiment
from parallel_trainer.interface.events import Event
from parallel_trainer.interface.results import FoldResult, HistoryLine
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from parallel_trainer.storage.fold.folder import FoldFolder, damaged_files
from parallel_trainer.storage.results.folds import (
    blank_result,
    is_of_length,
    result_folder,
    result_from,
    stored_result,
    up_to,
)
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.environment import ALL_WORKERS, EAGER, is_set
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.fold import Fold, Tracing
from parallel_trainer.training.fold.trial import Trial


class Job(NamedTuple):
    trial: int
    fold: FoldId


Group = tuple[Job, ...]
"""Folds that one process takes on together: a single one, or a stack."""


class Outcome(NamedTuple):
    result: FoldResult
    bad_input: bool = False
    held: bool = False  # by another command
    by_machine: bool = False  # the failure is a `MachineError`

    @classmethod
    def failed(cls, job: Job, error: str, *, bad_input: bool = False, by_machine: bool = False) -> "Outcome":
        return cls(replace(blank_result(*job), status="failed", error=error), bad_input, by_machine=by_machine)


class Briefing(NamedTuple):
    """What processes that were not forked from this one need before they train."""

    folder: Path
    points: list[dict[str, Any]]
    trials: list[int]


def default_tracing() -> Tracing:
    if is_set(EAGER):
        return "never"
    return "at once" if is_set(ALL_WORKERS) else "when it pays"


@dataclass(frozen=True)
class Plan:
    """What every process of a run inherits."""

    experiment: Experiment
    folder: RunFolder
    debug: bool = False  # errors are raised as they are, and no checkpoint is written
    tracing: Tracing = field(default_factory=default_tracing)
    rung: int | None = None  # the epoch after which folds pause
    most_steps: float = math.inf  # and the step
    waits: bool = False  # for a fold that another command holds
    pid: int = field(default_factory=os.getpid)  # of the command, which is the process to stop
    sends_models: bool = False  # with events, for the callbacks that ask for one
    final_epochs: Mapping[int, int] = field(default_factory=dict)  # by trial: the length that its folds chose

    @property
    def trials(self) -> Mapping[int, Trial]:
        return self.experiment.trials

    def fold(self, job: Job) -> Fold:
        return replace(self.experiment.fold(*job, self.folder, self.last_epoch(job)), tracing=self.tracing)

    def is_bag(self, job: Job) -> bool:
        return bool(self.trials[job.trial].config.split.bag) and not job.fold.member

    def members(self, job: Job) -> list[Job]:
        """Return what is trained for a job: the members of a bag, or else itself."""
        return [Job(job.trial, own) for own in self.experiment.members(*job)]

    def last_epoch(self, job: Job) -> int | None:
        return self.final_epochs.get(job.trial) if job.fold == ALL else None

    def pauses(self, job: Job) -> bool:
        """A trial that is no longer than the rung simply ends."""
        return self.rung is not None and self.rung < self.trials[job.trial].config.train.epochs

    def is_at_rung(self, job: Job, history: Sequence[HistoryLine]) -> bool:
        if self.trials[job.trial].config.fit:  # its best line is its last, which comes with the result
            history = [line for line in history if not line["best"]]
        return self.pauses(job) and up_to(history, self.rung or 0) is not None

    def briefing(self, jobs: Sequence[Job]) -> Briefing:
        return Briefing(
            self.folder.path.absolute(), self.experiment.checked.points, sorted({job.trial for job in jobs})
        )

    def stored(self, job: Job) -> FoldResult:
        """A final model is unfinished again once its folds, trained further, have chosen another length."""
        result = stored_result(self.folder, *job, self.trials[job.trial].config.train.epochs)
        is_outdated = (
            result.status == "finished" and not result.best_epoch and self.last_epoch(job) not in (None, result.epochs)
        )
        return replace(blank_result(*job), epochs=result.epochs) if is_outdated else result

    def result_folder(self, job: Job) -> FoldFolder:
        return result_folder(self.folder, *job, self.trials[job.trial].config.train.epochs)

    def copied_result(self, job: Job) -> FoldResult | None:
        """Return the result that a fold had in the run that it was copied from, if it has none here yet."""
        folder, epochs = self.folder.fold(*job), self.trials[job.trial].config.train.epochs
        reuse = folder.reuse()
        if not reuse or not reuse["result"] or (folder.result() or {}).get("status") == "finished":
            return None
        known = replace(result_from(reuse["result"]), trial=job.trial, reused_from=reuse["run"])
        return known if is_of_length(known, epochs) else None

    def refuse_fewer_epochs(self, job: Job) -> None:
        folder, epochs = self.folder.fold(*job), self.trials[job.trial].config.train.epochs
        if (reached := max((line["epoch"] for line in folder.history()), default=0)) > epochs:
            raise too_few_epochs(folder.path, reached, epochs)

    def needs_training(self, job: Job) -> bool:
        """A finished fold with a damaged file is ended again: from its checkpoint or, for the model, from the start."""
        if self.stored(job).status != "finished":
            return True
        if (folder := self.result_folder(job)).is_kept:
            return False
        if self.is_bag(job):  # whose files follow from its members'
            return bool(damaged_files(folder))
        essential = [folder.weights, folder.preprocessing, folder.transformer, folder.predictions]
        return bool(damaged_files(folder, None if Checkpoints(folder.path).exist() else essential))

    def event(self, job: Job, epoch: int, **details: Any) -> Event:
        kind: Any = "fold" if "result" in details else "step" if "step" in details else "epoch"
        settings = self.experiment.checked.points[job.trial - 1]
        place = job.trial, job.fold.label, job.fold.nested or None
        return Event(kind, self.folder.path, *place, settings, epoch, member=job.fold.member or None, **details)


class Executor(Protocol):
    """Where folds are trained."""

    def platform(self) -> dict[str, str]:
        """Return the platform of the processes that will compute."""

    def train(self, plan: Plan, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        """Yield each fold's outcome as it ends."""


def too_few_epochs(path: Path, reached: int, epochs: int) -> InputError:
    return InputError(
        f"{path} has already reached epoch {reached}, and train.epochs is {epochs}. "
        f"Set it to {reached} or more, or start again with --fresh.",
        "train.epochs",
    )

"""What every process of a run knows: the plan, its jobs, and how a job can end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from parallel_trainer.checks.leaks import leak_warning
from parallel_trainer.data.folds import FoldId
from parallel_trainer.experiment.experiment import Experiment
from parallel_trainer.interface.events import Event
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from parallel_trainer.storage.fold.folder import FoldFolder, damaged_files
from parallel_trainer.storage.results.folds import blank_result, result_folder, stored_result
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


class Stage(NamedTuple):
    """What is to be done with each job. By default it is trained to its end."""

    rung: int | None = None  # pause after this epoch
    rescores: bool = False  # only score the model that was copied from another run


class Briefing(NamedTuple):
    """What processes that were not forked from this one need before a stage."""

    folder: Path
    points: list[dict[str, Any]]
    trials: list[int]


@dataclass(frozen=True)
class Plan:
    """What every process of a run inherits."""

    experiment: Experiment
    folder: RunFolder
    debug: bool = False
    waits: bool = False  # for a fold that another command holds
    stage: Stage = field(default_factory=Stage)
    has_sequel: bool = False  # this process may fork for another stage afterwards
    sends_models: bool = False  # with events, for the callbacks that ask for one

    @property
    def trials(self) -> dict[int, Trial]:
        return self.experiment.trials

    @property
    def tracing(self) -> Tracing:
        if self.debug or is_set(EAGER):
            return "never"
        return "at once" if is_set(ALL_WORKERS) else "when it pays"

    def fold(self, job: Job) -> Fold:
        return replace(self.experiment.fold(*job), tracing=self.tracing)

    def pauses(self, job: Job, rung: int | None) -> bool:
        """A trial that is no longer than a rung simply ends."""
        return rung is not None and rung < self.trials[job.trial].config.train.epochs

    def leak_warning(self, fold: Fold) -> str | None:
        warm = self.experiment.warm_weights.get(fold.trial.number)
        return leak_warning(fold, self.experiment.splits, warm.run, warm.file_of) if warm and warm.run else None

    def briefing(self, jobs: Sequence[Job]) -> Briefing:
        return Briefing(
            self.folder.path.absolute(), self.experiment.checked.points, sorted({job.trial for job in jobs})
        )

    def stored(self, job: Job) -> FoldResult:
        return stored_result(self.folder, *job, self.trials[job.trial].config.train.epochs)

    def result_folder(self, job: Job) -> FoldFolder:
        return result_folder(self.folder, *job, self.trials[job.trial].config.train.epochs)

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
        essential = (
            None if Checkpoints(folder.path).exist() else [folder.weights, folder.preprocessing, folder.predictions]
        )
        return bool(damaged_files(folder, essential))

    def event(self, job: Job, epoch: int, **details: Any) -> Event:
        kind: Any = "fold" if "result" in details else "step" if "step" in details else "epoch"
        settings = self.experiment.checked.points[job.trial - 1]
        return Event(
            kind, self.folder.path, job.trial, job.fold.label, job.fold.nested or None, settings, epoch, **details
        )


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

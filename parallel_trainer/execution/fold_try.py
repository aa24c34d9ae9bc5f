"""What every try at a fold does, whoever trains it: holds its folder, keeps a failure to it, and stores its result."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from parallel_trainer.engine.cuda.failures import explain_gpu_error
from parallel_trainer.engine.inline import Host
from parallel_trainer.execution.plan import Job, Outcome, Plan
from parallel_trainer.interface.events import Notice
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.storage.files.arrays import write_arrays
from parallel_trainer.storage.files.atomic import write_bytes
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from parallel_trainer.storage.fold.folder import FoldHeld, mark_as_of
from parallel_trainer.storage.fold.preprocessing import write_preprocessing
from parallel_trainer.storage.results.folds import store_result
from parallel_trainer.support.errors import InputError, MachineError, Stopped, StorageError, picklable_error
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.loop.evaluate import Evaluation, Scores
from parallel_trainer.training.types.shards import Subset


class FoldTry(ExitStack):
    """It holds the fold's lock until it is closed. Once it has an `outcome`, nothing else may follow."""

    def __init__(self, plan: Plan, job: Job, host: Host) -> None:
        super().__init__()
        self.job = job
        self.outcome: Outcome | None = None
        self._plan, self._host = plan, host
        self._folder = plan.folder.fold(*job)
        self._checkpoints = Checkpoints(self._folder.path)
        self._is_locked = False

    def _take_up(self) -> bool:
        """Return whether there is anything to do."""
        plan = self._plan
        self.enter_context(self._folder.locked(self._wait if plan.waits else None, plan.pid))
        self._is_locked = True
        if not plan.needs_training(self.job):  # another command has done that while this one queued
            self.outcome = Outcome(plan.stored(self.job))
            return False
        if plan.folder.exists():  # a replay trains in a bare one
            mark_as_of(self._folder, plan.folder.record["experiment"])
        self.fold = replace(plan.fold(self.job), scratch=self._folder.path)
        return True

    @contextmanager
    def _catching_failure(self) -> Iterator[None]:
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
                located = self._plan.experiment.checked.located(error)
                self.outcome = Outcome.failed(self.job, str(located), bad_input=True)
            elif self._plan.debug:
                raise
            else:
                error = picklable_error(error)
                self.outcome = Outcome.failed(self.job, str(error), by_machine=isinstance(error, MachineError))
            if self._is_locked and (self._folder.result() or {}).get("status") != "finished":
                store_result(self._folder, self.outcome.result)  # but never over the result of fewer epochs

    def _wait(self, held: str) -> None:
        self._host.emit(Notice(f"{held} Waiting for it."))
        self._host.check()

    @functools.cached_property
    def _seen(self) -> str:
        return self._plan.experiment.seen_by(self.fold).as_text()

    @property
    def _lacks_a_class(self) -> bool:
        return self.fold.trial.source.description.targets.lacks_a_class(self.fold.rows.held_out)

    def _store(self, result: FoldResult, scores: Scores) -> FoldResult:
        fold, folder = self.fold, self._folder
        write_preprocessing(folder.preprocessing, fold)
        if fold.trial.transformed:
            write_bytes(folder.transformer, fold.trial.transformed.transformer.content)
        if scores.held_out:
            write_arrays(folder.predictions, _predictions(fold, Subset.HELD_OUT, scores.held_out))
        if scores.test:
            write_arrays(folder.test_predictions, _predictions(fold, Subset.TEST, scores.test))
        store_result(folder, result)
        return self._plan.stored(self.job)


def _predictions(fold: Fold, subset: Subset, scored: Evaluation) -> dict[str, Any]:
    data = fold.trial.source_of(subset).description
    return {
        "rows": scored.rows,
        "ids": None if data.ids is None else data.ids[scored.rows],
        "groups": None if data.group_names is None or subset == Subset.TEST else data.group_names[scored.rows],
        "weights": fold.row_weights(subset, scored.rows),
        "outputs": scored.outputs if fold.config.evaluation.outputs else None,
        "targets": scored.targets,
        "classes": data.targets.classes,
    }

"""Takes one fold from wherever it was left to its result, saving and reporting on the way."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from parallel_trainer.errors import Stopped
from parallel_trainer.experiment.events import Advance, Notice
from parallel_trainer.experiment.plan import FoldHost, Job, Plan
from parallel_trainer.experiment.recording import too_few_epochs
from parallel_trainer.experiment.results import FoldResult
from parallel_trainer.experiment.stored import blank_result, store_result
from parallel_trainer.experiment.warm_start import apply_warm_start, leak_warning
from parallel_trainer.objectives.terms import loss_figures
from parallel_trainer.runs.array_files import write_arrays
from parallel_trainer.runs.checkpoint import Checkpoints
from parallel_trainer.runs.preprocessing import write_preprocessing
from parallel_trainer.runs.tensor_files import write_tensors
from parallel_trainer.runs.tensorboard import TensorBoard
from parallel_trainer.training.epochs import EpochEnd, EpochStart
from parallel_trainer.training.evaluation import Evaluation, evaluate
from parallel_trainer.training.fingerprint import fingerprint
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.loop import train
from parallel_trainer.training.loss_check import check_loss
from parallel_trainer.training.network import Network
from parallel_trainer.training.stacks.stack import Member
from parallel_trainer.training.state import FoldState
from parallel_trainer.training.work import Engine, Subset

_ADVANCE_SECONDS = 0.1


class FoldRun:
    def __init__(self, plan: Plan, fold: Fold, network: Network, engine: Engine, host: FoldHost) -> None:
        self._plan, self._engine, self._host = plan, engine, host
        self._job = Job(fold.trial.number, fold.id)
        self._folder = plan.folder.fold(*self._job)
        self._fold = replace(fold, scratch=self._folder.path)
        self._checkpoints = Checkpoints(self._folder.path)
        self._state = FoldState(fold, network)
        self._saved_at = time.monotonic()
        self._last: EpochEnd | None = None

    def run(self) -> FoldResult:
        """Train alone, to the end."""
        try:
            next(self.turns(stacked=False))
        except StopIteration as end:
            return end.value
        raise AssertionError("only a stacked fold takes turns")

    def turns(self, *, stacked: bool) -> Generator[Member, None, FoldResult]:
        """Train to the end. If `stacked`, stop before each epoch's rounds, so that a stack may take them."""
        self._start()
        try:
            yield from self._train(stacked)
        except Stopped:
            self._save()
            raise
        self._save()
        with self._state.average.in_place_of_weights():
            return self._finish()

    def _start(self) -> None:
        fold, state, config = self._fold, self._state, self._fold.config
        if saved := self._checkpoints.load(self._host.warn):
            state.restore(*saved)
            progress = state.progress
            reached = max([progress.epoch + bool(progress.batch), *(line["epoch"] for line in progress.history)])
            if reached > config.train.epochs:
                raise too_few_epochs(self._folder.path, reached, config.train.epochs)
            done = f"{self._place:,} of {config.train.epochs * fold.batches_per_epoch:,} steps"
            self._host.emit(Notice(f"Resuming {self._folder.path} after {done}."))
        else:
            if config.warm_start:
                warm = self._plan.experiment.warm_weights[fold.trial.number]
                apply_warm_start(fold, state, warm)
                if warning := leak_warning(fold, warm):
                    self._host.warn(warning)
            state.progress.initial_fingerprint = fingerprint(state.network.state_dict())
            if warning := check_loss(fold, self._engine, state.progress.epoch + 1):
                self._host.warn(warning)
        if self._plan.stored(self._job).status == "failed":
            self._folder.result_file.unlink()
        if state.progress.history or self._folder.history_file.exists():
            self._folder.write_history(state.progress.history)

    @property
    def _place(self) -> int:
        """The steps that lie behind the fold, not counting those that a regime rolled back."""
        return self._state.progress.epoch * self._fold.batches_per_epoch + self._state.progress.batch

    def _train(self, stacked: bool) -> Iterator[Member]:
        config, progress = self._fold.config, self._state.progress
        reported_at, member = 0.0, Member(self._fold, self._state)
        with ExitStack() as stack:
            board = None
            if config.logging.tensorboard:
                board = stack.enter_context(closing(TensorBoard(self._folder.path / "tensorboard", progress.history)))
            for ended in stack.enter_context(closing(train(self._fold, self._state, self._engine, stacked=stacked))):
                if isinstance(ended, EpochStart):
                    yield member
                elif ended is not None:
                    self._end_epoch(ended, board)
                now = time.monotonic()
                if now - self._saved_at >= config.checkpoint.every_seconds:
                    self._save()
                if not isinstance(ended, EpochEnd) and now - reported_at >= _ADVANCE_SECONDS:
                    reported_at = now
                    self._report()
                self._host.check()

    def _end_epoch(self, ended: EpochEnd, board: TensorBoard | None) -> None:
        self._last, epoch, config = ended, ended.line["epoch"], self._fold.config.checkpoint
        self._folder.append_history(ended.line)
        if board is not None:
            board.add(ended.line)
        if config.snapshot_every:
            if epoch % config.snapshot_every == 0:
                with self._state.average.in_place_of_weights():
                    self._folder.write_snapshot(self._state.network.state_dict(), self._state.progress.history)
            self._folder.prune_snapshots(epoch, config.keep_last)
        self._host.emit(self._plan.event(self._job, epoch, history=ended.line))

    def _report(self) -> None:
        fold, progress, epochs = self._fold, self._state.progress, self._fold.config.train.epochs
        loss, total = loss_figures(progress.totals)["loss"], epochs * fold.batches_per_epoch
        self._host.emit(Advance(fold.trial.number, str(fold.id), progress.epoch + 1, epochs, self._place, total, loss))

    def _save(self) -> None:
        if not self._plan.debug:
            self._checkpoints.save(*self._state.export())
        self._saved_at = time.monotonic()

    def _finish(self) -> FoldResult:
        """Score the reported model and write its files. The state is spent afterwards."""
        fold, folder, state, progress = self._fold, self._folder, self._state, self._state.progress
        epoch = progress.epoch
        if fold.config.evaluation.report == "best" and progress.best_epoch is not None:
            state.network.load(state.best)
            epoch = progress.best_epoch
        is_known = epoch == progress.epoch and not len(fold.rows.inner) and not fold.config.evaluation.max_shards
        held_out = self._last.evaluation if self._last and is_known else None
        held_out = held_out or score(fold, self._engine, Subset.HELD_OUT, fold.rows.held_out, epoch)
        test = score(fold, self._engine, Subset.TEST, test_rows(fold, self._plan.experiment.splits.test), epoch)
        weights = state.network.state_dict()
        result = replace(
            blank_result(*self._job),
            status="finished",
            epochs=progress.epoch,
            fingerprint=fingerprint(weights, held_out and held_out.outputs),
            metrics=held_out.figures if held_out else None,
            test_metrics=test.figures if test else None,
            reported_epoch=epoch,
            best_epoch=progress.best_epoch,
            stopped_early=progress.stopped_early,
            optimistic=fold.config.chooses_epoch and not len(fold.rows.inner),
            initial_fingerprint=progress.initial_fingerprint,
        )
        folder.result_file.unlink(missing_ok=True)
        write_tensors(folder.weights, weights)
        write_preprocessing(folder.preprocessing, fold)
        if held_out:
            write_arrays(folder.predictions, _predictions(fold, Subset.HELD_OUT, held_out))
        if test:
            write_arrays(folder.test_predictions, _predictions(fold, Subset.TEST, test))
        if progress.best_epoch not in (None, epoch):
            state.network.load(state.best)
            write_tensors(folder.best_weights, state.network.state_dict())
        else:
            folder.best_weights.unlink(missing_ok=True)
        store_result(folder, result)
        return self._plan.stored(self._job)


def _predictions(fold: Fold, subset: Subset, scored: Evaluation) -> dict[str, Any]:
    data = fold.trial.source_of(subset).description
    return {
        "rows": scored.rows,
        "ids": None if data.ids is None else data.ids[scored.rows],
        "weights": fold.trial.row_weights(subset, scored.rows),
        "outputs": scored.outputs if fold.config.evaluation.outputs else None,
        "targets": scored.targets,
        "classes": data.targets.classes,
    }


def score(fold: Fold, engine: Engine, subset: Subset, rows: np.ndarray, epoch: int) -> Evaluation | None:
    return evaluate(fold, engine, subset, rows, epoch) if len(rows) else None


def test_rows(fold: Fold, set_aside: np.ndarray) -> np.ndarray:
    """Return the rows of the test set. A nested fold has none: it only serves to choose a trial."""
    if fold.id.nested:
        return set_aside[:0]
    return np.arange(fold.trial.test_source.description.rows) if fold.trial.test_source else set_aside

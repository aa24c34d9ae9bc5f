"""One try at a fold that the trainer trains: takes it up where it was left, saves, reports, and writes its result."""

import functools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from typing import Any

from parallel_trainer.engine.inline import Host
from parallel_trainer.execution.fold_try import FoldTry
from parallel_trainer.execution.plan import Job, Outcome, Plan, too_few_epochs
from parallel_trainer.experiment.experiment import check_validation_rows
from parallel_trainer.experiment.warm_start import apply_warm_start
from parallel_trainer.interface.events import Advance, Notice, WithModel
from parallel_trainer.interface.results import FoldResult, HistoryLine, StepLine
from parallel_trainer.objectives.terms import loss_values
from parallel_trainer.runtime.weights import load_state
from parallel_trainer.storage.files.tensors import (
    Weights,
    as_bytes,
    read_weights,
    store_frozen,
    without_frozen,
    write_weights,
)
from parallel_trainer.storage.fold.checkpoint import Saved, epoch_reached
from parallel_trainer.storage.fold.folder import StepLog
from parallel_trainer.storage.fold.tensorboard import TensorBoard
from parallel_trainer.storage.results.folds import blank_result, keep_shorter_result
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import group_of
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.loop.engine import Engine
from parallel_trainer.training.loop.epochs import EpochEnd, load_reported, steers_by_scores
from parallel_trainer.training.loop.evaluate import Evaluation, Scores, score, test_rows, test_subset
from parallel_trainer.training.loop.state import FoldState
from parallel_trainer.training.loop.train import Boundary, Member
from parallel_trainer.training.passes.metrics import outputs_warning
from parallel_trainer.training.types.fingerprint import fingerprint
from parallel_trainer.training.types.shards import Subset

_ADVANCE_SECONDS = 0.1

NewEngine = Callable[[Fold], AbstractContextManager[Engine]]


class FoldRun(FoldTry):
    """It holds the fold's engine until it is closed."""

    def __init__(self, plan: Plan, job: Job, host: Host) -> None:
        super().__init__(plan, job, host)
        self.is_ending = False  # its last checkpoint is written, and its model may hold another epoch's weights
        self._steps = StepLog(self._folder.steps_file)
        self._saved_at, self._reported_at = time.monotonic(), 0.0
        self._last: EpochEnd | None = None
        self._board: TensorBoard | None = None
        self._frozen_files: list[str] = []

    def start(self, new_engine: NewEngine) -> None:
        """Make `member` ready for the loop, unless there is nothing to train."""
        plan = self._plan
        with self._catching_failure():
            if not self._take_up():
                return
            self.engine = self.enter_context(new_engine(self.fold))
            if copied := plan.copied_result(self.job):
                self.outcome = Outcome(self._end_copy(copied))
                return
            self.state = FoldState(self.fold, self.engine.flat_model)
            self.member = Member(self.fold, self.state, self.engine, plan.most_steps)
            self._restore()
        self._end_if_due()

    def handle(self, boundary: Boundary) -> None:
        """Act on what the loop has yielded for this fold."""
        with self._catching_failure():
            if isinstance(boundary, Exception):
                raise boundary
            if isinstance(boundary, EpochEnd):
                self._end_epoch(boundary)
            elif boundary:
                self._log_steps(boundary)
            if time.monotonic() - self._saved_at >= self.fold.config.checkpoint.every_seconds:
                self.save()
            if not isinstance(boundary, EpochEnd):
                self._report()
        if self.outcome is not None:
            self.member.is_active = False
        elif isinstance(boundary, EpochEnd):
            self._end_if_due()

    def end(self) -> None:
        """Save the fold and, if it is trained, score its reported model and write its files."""
        self.member.is_active, self.is_ending = False, True
        with self._catching_failure():
            self.save()
            if self.member.is_trained:
                with self.state.reported_weights():
                    self.outcome = Outcome(self._write_result())
            else:
                self.outcome = Outcome(replace(blank_result(*self.job), epochs=self.state.progress.epoch))

    def save(self) -> None:
        self.fold.trial.check_data()
        if self.fold.config.logging.every_steps:
            self._steps.sync()
        if not self._plan.debug:
            self._checkpoints.save(*self.state.export())
        self._saved_at = time.monotonic()

    def _end_if_due(self) -> None:
        if self.outcome is None and (
            self.member.is_trained or self._plan.is_at_rung(self.job, self.state.progress.history)
        ):
            self.end()

    def _restore(self) -> None:
        """Restore the newest checkpoint, or else begin the fold."""
        fold, state, config = self.fold, self.state, self.fold.config
        check_validation_rows(fold, steers=steers_by_scores(fold, state))
        if scheduler := state.phases[0].schedule.scheduler:
            unit = "batch" if scheduler.unit == "step" else "epoch"
            self._host.emit(Notice(f"The scheduler steps after each {unit} (schedule.per)."))
            self._warn(scheduler.warning)
        keep_shorter_result(self._folder, config.train.epochs)
        saved = self._checkpoints.load(self._host.warn)
        if saved and fold.last_epoch and (saved[1]["best_epoch"] or epoch_reached(saved[1]) > fold.last_epoch):
            saved = None  # it had inner rows, or the folds have chosen anew
        if saved:
            self._resume(saved)
        else:
            self._begin()
        if self._plan.stored(self.job).status == "failed":
            self._folder.result_file.unlink()
        if state.progress.history or self._folder.history_file.exists():
            self._folder.write_history(state.progress.history)
        self._steps.keep_up_to(state.progress.batches_run(fold.batches_per_epoch))
        self._open_board(state.progress.history)

    def _resume(self, saved: Saved) -> None:
        fold, epochs = self.fold, self.fold.epochs
        if (reached := epoch_reached(saved[1])) > epochs:
            raise too_few_epochs(self._folder.path, reached, epochs)
        frozen = self.state.flat_model.frozen
        if frozen:
            self._warm_start()
        self.state.restore(*saved)
        if self.state.progress.frozen_digest not in ("", frozen.digest):
            raise InputError(
                f"The model's frozen weights are not those that {self._folder.path} began with, and its checkpoint "
                "does not hold them. Restore the files that the model loads, or start again with --fresh.",
                "model",
            )
        self.state.progress.frozen_digest = frozen.digest
        if self.state.progress.batch or not self._plan.experiment.checked.sweep.pruning:  # which resumes at each rung
            done = f"{self._steps_done:,} of {epochs * fold.batches_per_epoch:,} steps"
            self._host.emit(Notice(f"Resuming {self._folder.path} after {done}."))

    def _begin(self) -> None:
        state = self.state
        if (self._folder.result() or {}).get("status") == "finished":
            text = "A finished fold has no checkpoint, as after `clean`. It trains from the start, to the same bits."
            self._host.emit(Notice(text))
        self._folder.reuse_file.unlink(missing_ok=True)
        self._warm_start()
        state.progress.initial_fingerprint = fingerprint(state.flat_model.state_dict())
        state.progress.frozen_digest = state.flat_model.frozen.digest

    def _warm_start(self) -> None:
        if self.fold.config.warm_start:
            apply_warm_start(self.fold, self.state, self._plan.experiment.warm_weights[self.fold.trial.number])

    def _open_board(self, history: list[HistoryLine]) -> None:
        if self.fold.config.logging.tensorboard:
            board = TensorBoard(self._folder.path / "tensorboard", history, self._steps.lines())
            self._board = self.enter_context(closing(board))

    @property
    def _steps_done(self) -> int:
        """The steps that lie behind the fold, not counting those that a regime rolled back."""
        return self.state.progress.epoch * self.fold.batches_per_epoch + self.state.progress.batch

    def _end_epoch(self, ended: EpochEnd) -> None:
        self._last, epoch, config = ended, ended.line["epoch"], self.fold.config.checkpoint
        progress = self.state.progress
        self._folder.append_history(ended.line)
        if self._board is not None:
            self._board.add(ended.line)
        if config.snapshot_every:
            if epoch % config.snapshot_every == 0:
                with self.state.reported_weights():
                    self._folder.write_snapshot(self._weights(), progress.history[-config.snapshot_every :])
            if config.keep_last or progress.rejected_epochs:
                self._folder.prune_snapshots(epoch, config.keep_last)
        self._tell(epoch, history=ended.line)

    def _log_steps(self, lines: list[StepLine]) -> None:
        self._steps.append(lines)
        if self._board is not None:
            self._board.add_steps(lines)
        for line in lines:
            self._tell(line["epoch"], step=line)

    def _tell(self, epoch: int, **details: Any) -> None:
        event = self._plan.event(self.job, epoch, **details)
        if not self._plan.sends_models:
            self._host.emit(event)
            return
        with self.state.reported_weights():
            self._host.emit(WithModel(event, as_bytes(self.state.flat_model.state_dict())))

    def _warn(self, warning: str | None) -> None:
        if warning is not None:
            self._host.emit(Notice(warning, warning=True))

    def _report(self) -> None:
        now = time.monotonic()
        if now - self._reported_at < _ADVANCE_SECONDS:
            return
        self._reported_at = now
        fold, progress, epochs = self.fold, self.state.progress, self.fold.epochs
        total = min(epochs, self._plan.rung or epochs) * fold.batches_per_epoch
        loss = loss_values(progress.totals)["loss"]
        self._host.emit(
            Advance(fold.trial.number, str(fold.id), progress.epoch + 1, epochs, self._steps_done, total, loss)
        )

    def _weights(self) -> Weights:
        """Return the model's weights as its files hold them."""
        flat_model = self.state.flat_model
        if not (flat_model.frozen and self.fold.config.checkpoint.frozen_once):
            return Weights(flat_model.state_dict(), seen=self._seen)
        self._frozen_files = self._frozen_files or store_frozen(self._plan.folder.path, flat_model)
        return without_frozen(flat_model, self._frozen_files)._replace(seen=self._seen)

    def _write_result(self) -> FoldResult:
        fold, folder, state, progress = self.fold, self._folder, self.state, self.state.progress
        epoch = load_reported(fold, state, self.engine)
        trained = replace(
            blank_result(*self.job),
            status="finished",
            epochs=progress.epoch,
            reported_epoch=epoch,
            best_epoch=progress.best_epoch,
            stopped_early=progress.stopped_early or fold.epochs < fold.config.train.epochs,
            optimistic=steers_by_scores(fold, state) and not (len(fold.rows.inner) or fold.last_epoch),
            lacks_a_class=self._lacks_a_class,
            initial_fingerprint=progress.initial_fingerprint,
            reused_from=folder.reused_from,
        )
        is_known = epoch == progress.epoch and not len(fold.rows.inner) and not fold.config.evaluation.max_shards
        scores = self._score(epoch, self._last.evaluation if self._last and is_known else None)
        result = scores.added_to(trained, state.flat_model.state_dict())
        folder.result_file.unlink(missing_ok=True)
        write_weights(folder.weights, self._weights())
        if progress.best_epoch not in (None, epoch):
            state.flat_model.load(state.best)
            best = without_frozen(state.flat_model, self._frozen_files or [folder.weights.name])
            write_weights(folder.best_weights, best._replace(seen=self._seen))
        else:
            folder.best_weights.unlink(missing_ok=True)
        return self._store(result, scores)

    def _end_copy(self, copied: FoldResult) -> FoldResult:
        """Score a model from another run. It stays unfinished unless it gives its fingerprint, loss and metrics.

        Its stored outputs would do for the metrics. But only the model shows a change in a file that its code reads.
        """
        flat_model, folder = self.engine.flat_model, self._folder
        try:
            if saved := self._checkpoints.peek():  # for the buffers that a state dict leaves out
                flat_model.load(group_of(saved[0], "model" if copied.reported_epoch == copied.epochs else "best"))
            flat_model.edit(functools.partial(load_state, tensors=read_weights(folder.weights)))
        except (InputError, RuntimeError, KeyError):
            return blank_result(*self.job)
        scores = self._score(copied.reported_epoch or 0)
        result = scores.added_to(copied, flat_model.state_dict())
        has_its_metrics = (copied.metrics or {}).items() <= (result.metrics or {}).items()
        if result.fingerprint != copied.fingerprint or not has_its_metrics:
            return blank_result(*self.job)
        self._open_board(folder.history())
        return self._store(result, scores)

    def _score(self, epoch: int, held_out: Evaluation | None = None) -> Scores:
        """Score the engine's weights, which are those of `epoch`. Give `held_out` if it is known already."""
        fold, engine = self.fold, self.engine
        held_out = held_out or score(fold, engine, Subset.HELD_OUT, fold.rows.held_out, epoch)
        test = score(fold, engine, test_subset(fold.trial), test_rows(fold, self._plan.experiment.splits.test), epoch)
        if either := held_out or test:
            self._warn(outputs_warning(fold.trial.scoring, either.outputs))
        fold.trial.check_data()
        return Scores(held_out, test)

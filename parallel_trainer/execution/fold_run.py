"""Takes one fold from wherever it was left to its result, saving and reporting on the way."""

import time
from contextlib import closing
from dataclasses import replace
from typing import Any

from parallel_trainer.engine.host import Host
from parallel_trainer.errors import InputError, Stopped
from parallel_trainer.execution.fold_scores import score_model
from parallel_trainer.execution.plan import Job, Plan, too_few_epochs
from parallel_trainer.experiment.prepare import check_validation_rows
from parallel_trainer.experiment.warm_start import apply_warm_start
from parallel_trainer.interface.events import Advance, Notice, WithModel
from parallel_trainer.interface.results import FoldResult, HistoryLine, StepLine
from parallel_trainer.objectives.terms import loss_figures
from parallel_trainer.storage.checkpoint import Checkpoints, Saved, epoch_reached
from parallel_trainer.storage.fold_result import blank_result, store_result
from parallel_trainer.storage.run_length import keep_shorter_result
from parallel_trainer.storage.rungs import up_to
from parallel_trainer.storage.step_log import StepLog
from parallel_trainer.storage.tensor_files import as_bytes
from parallel_trainer.storage.tensorboard import TensorBoard
from parallel_trainer.storage.weight_files import Weights, store_frozen, without_frozen, write_weights
from parallel_trainer.training import loop
from parallel_trainer.training.epochs import EpochEnd, load_reported, steers_by_scores
from parallel_trainer.training.fingerprint import fingerprint
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.protocol import Engine
from parallel_trainer.training.state import FoldState
from parallel_trainer.training.timing import Timer, add_computing_time

_ADVANCE_SECONDS = 0.1


class FoldRun:
    def __init__(self, plan: Plan, fold: Fold, flat_model: FlatModel, engine: Engine, host: Host) -> None:
        self._plan, self._engine, self._host = plan, engine, host
        self._job = Job(fold.trial.number, fold.id)
        self._folder = plan.folder.fold(*self._job)
        self.fold = replace(fold, scratch=self._folder.path)
        self._checkpoints, self._steps = Checkpoints(self._folder.path), StepLog(self._folder.steps_file)
        self.state = FoldState(fold, flat_model)
        self._saved_at = time.monotonic()
        self._reported_at = 0.0
        self._last: EpochEnd | None = None
        self._board: TensorBoard | None = None
        self._is_at_rung = False
        self._frozen_files: list[str] = []

    def run(self) -> FoldResult:
        """Train to the end, or to the plan's rung. A stop saves the fold first."""
        self.start()
        try:
            with closing(loop.train(self.fold, self.state, self._engine)) as rounds:
                for ended in () if self.is_paused else rounds:
                    self._after_round(ended)
                    if self.is_paused:
                        break
        except Stopped:
            self.save()
            raise
        return self.finish()

    def train_epoch(self, *, stacked_seconds: float) -> None:
        """Take the steps that a stack has left of this epoch, if any, and end it."""
        if not self.is_trained:
            add_computing_time(self.state.progress, stacked_seconds)
            self._report()
            with closing(
                loop.train_epoch(
                    self.fold,
                    self.state,
                    self._engine,
                    Timer(self.state.progress, self._engine.clock, self.fold.config.train.epochs),
                )
            ) as rounds:
                for ended in rounds:
                    self._after_round(ended)

    @property
    def is_trained(self) -> bool:
        return self.state.progress.is_trained(self.fold.config.train.epochs)

    @property
    def is_paused(self) -> bool:
        return self._is_at_rung and not self.is_trained

    def finish(self) -> FoldResult:
        """Save and, unless it is paused, score the reported model and write its files. Nothing may follow."""
        self.close()
        self.save()
        if self.is_paused:
            return replace(blank_result(*self._job), epochs=self.state.progress.epoch)
        with self.state.reported_weights():
            return self._write_result()

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
            self._board = None

    def start(self) -> None:
        """Restore the newest checkpoint, or else begin the fold."""
        fold, state, config = self.fold, self.state, self.fold.config
        check_validation_rows(fold, steers=steers_by_scores(fold, state))
        if scheduler := state.phases[0].schedule.scheduler:
            unit = "batch" if scheduler.unit == "step" else "epoch"
            self._host.emit(Notice(f"The scheduler steps after each {unit} (schedule.per)."))
            self._warn(scheduler.warning)
        keep_shorter_result(self._folder, config.train.epochs)
        if saved := self._checkpoints.load(self._host.warn):
            self._resume(saved)
        else:
            self._begin()
        self._warn(self._plan.leak_warning(fold))
        if self._plan.stored(self._job).status == "failed":
            self._folder.result_file.unlink()
        if state.progress.history or self._folder.history_file.exists():
            self._folder.write_history(state.progress.history)
        self._steps.keep_up_to(state.progress.batches_run(fold.batches_per_epoch))
        if config.logging.tensorboard:
            self._board = TensorBoard(self._folder.path / "tensorboard", state.progress.history, self._steps.lines())

    def _resume(self, saved: Saved) -> None:
        fold, epochs = self.fold, self.fold.config.train.epochs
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
        self._look_for_rung(self.state.progress.history)
        if self.state.progress.batch or not self._plan.experiment.checked.sweep.pruning:  # a rung is no news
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

    def _look_for_rung(self, lines: list[HistoryLine]) -> None:
        if (rung := self._plan.stage.rung) and self._plan.pauses(self._job, rung):
            self._is_at_rung |= up_to(lines, rung) is not None

    @property
    def _steps_done(self) -> int:
        """The steps that lie behind the fold, not counting those that a regime rolled back."""
        return self.state.progress.epoch * self.fold.batches_per_epoch + self.state.progress.batch

    def _after_round(self, ended: EpochEnd | list[StepLine]) -> None:
        if isinstance(ended, EpochEnd):
            self._end_epoch(ended)
        elif ended:
            self._log_steps(ended)
        if time.monotonic() - self._saved_at >= self.fold.config.checkpoint.every_seconds:
            self.save()
        if not isinstance(ended, EpochEnd):
            self._report()
        self._host.check()

    def _end_epoch(self, ended: EpochEnd) -> None:
        self._last, epoch, config = ended, ended.line["epoch"], self.fold.config.checkpoint
        history = self.state.progress.history
        self._look_for_rung([ended.line])
        self._folder.append_history(ended.line)
        if self._board is not None:
            self._board.add(ended.line)
        if config.snapshot_every:
            if epoch % config.snapshot_every == 0:
                with self.state.reported_weights():
                    self._folder.write_snapshot(self._weights(), history[-config.snapshot_every :])
            if config.keep_last or self.state.progress.rejected_epochs:
                self._folder.prune_snapshots(epoch, config.keep_last)
        self._tell(epoch, history=ended.line)

    def _log_steps(self, lines: list[StepLine]) -> None:
        self._steps.append(lines)
        if self._board is not None:
            self._board.add_steps(lines)
        for line in lines:
            self._tell(line["epoch"], step=line)

    def _tell(self, epoch: int, **details: Any) -> None:
        event = self._plan.event(self._job, epoch, **details)
        if not self._plan.sends_models:
            self._host.emit(event)
            return
        with self.state.reported_weights():
            self._host.emit(WithModel(event, as_bytes(self.state.flat_model.state_dict())))

    def _weights(self) -> Weights:
        """Return the model's weights as its files hold them."""
        flat_model = self.state.flat_model
        if not (flat_model.frozen and self.fold.config.checkpoint.frozen_once):
            return Weights(flat_model.state_dict())
        self._frozen_files = self._frozen_files or store_frozen(self._plan.folder.path, flat_model)
        return without_frozen(flat_model, self._frozen_files)

    def _warn(self, warning: str | None) -> None:
        if warning is not None:
            self._host.emit(Notice(warning, warning=True))

    def _report(self) -> None:
        if (now := time.monotonic()) - self._reported_at < _ADVANCE_SECONDS:
            return
        self._reported_at = now
        fold, progress, epochs = self.fold, self.state.progress, self.fold.config.train.epochs
        loss, total = (
            loss_figures(progress.totals)["loss"],
            min(epochs, self._plan.stage.rung or epochs) * fold.batches_per_epoch,
        )
        self._host.emit(
            Advance(fold.trial.number, str(fold.id), progress.epoch + 1, epochs, self._steps_done, total, loss)
        )

    def save(self) -> None:
        self.fold.trial.check_data()
        if self.fold.config.logging.every_steps:
            self._steps.sync()
        if not self._plan.debug:
            self._checkpoints.save(*self.state.export())
        self._saved_at = time.monotonic()

    def _write_result(self) -> FoldResult:
        fold, folder, state, progress = self.fold, self._folder, self.state, self.state.progress
        epoch = load_reported(fold, state, self._engine)
        is_known = epoch == progress.epoch and not len(fold.rows.inner) and not fold.config.evaluation.max_shards
        held_out = self._last.evaluation if self._last and is_known else None
        scores = score_model(self._plan, fold, self._engine, self._host, epoch, held_out)
        weights = state.flat_model.state_dict()
        result = replace(
            scores.added_to(blank_result(*self._job), weights),
            status="finished",
            epochs=progress.epoch,
            reported_epoch=epoch,
            best_epoch=progress.best_epoch,
            stopped_early=progress.stopped_early,
            optimistic=steers_by_scores(fold, state) and not len(fold.rows.inner),
            initial_fingerprint=progress.initial_fingerprint,
            reused_from=folder.reused_from,
        )
        folder.result_file.unlink(missing_ok=True)
        write_weights(folder.weights, self._weights())
        scores.write(folder, fold)
        if progress.best_epoch not in (None, epoch):
            state.flat_model.load(state.best)
            write_weights(
                folder.best_weights, without_frozen(state.flat_model, self._frozen_files or [folder.weights.name])
            )
        else:
            folder.best_weights.unlink(missing_ok=True)
        store_result(folder, result)
        return self._plan.stored(self._job)

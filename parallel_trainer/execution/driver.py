"""Takes one fold from wherever it was left to its result, saving and reporting on the way."""
# MERGED-DOC """Scores a fold's reported model, and writes the files that follow from that."""
# MERGED-DOC """Trains a job, or a stack of jobs, in this process: locks each fold, and turns a failure into an outcome."""
# MERGED-DOC """Ends a fold that was copied from another run: its model is scored here, and must give the same result."""

import functools
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from parallel_trainer.engine.cuda.failures import explain_gpu_error
from parallel_trainer.engine.distributed.engine import DistributedEngine
from parallel_trainer.engine.distributed.transport import Ranks
from parallel_trainer.engine.inline import Host
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.execution.plan import Group, Job, Outcome, Plan, too_few_epochs
from parallel_trainer.experiment.experiment import check_validation_rows
from parallel_trainer.experiment.warm_start import apply_warm_start
from parallel_trainer.interface.events import Advance, Notice, WithModel
from parallel_trainer.interface.results import FoldResult, HistoryLine, StepLine
from parallel_trainer.objectives.terms import loss_figures
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.runtime.weights import load_state
from parallel_trainer.storage.files.arrays import write_arrays
from parallel_trainer.storage.files.tensors import (
    Weights,
    as_bytes,
    read_weights,
    store_frozen,
    without_frozen,
    write_weights,
)
from parallel_trainer.storage.fold.checkpoint import Checkpoints, Saved, epoch_reached
from parallel_trainer.storage.fold.folder import FoldFolder, FoldHeld, StepLog, mark_as_of
from parallel_trainer.storage.fold.preprocessing import write_preprocessing
from parallel_trainer.storage.fold.tensorboard import TensorBoard
from parallel_trainer.storage.results.folds import blank_result, keep_shorter_result, result_from, store_result, up_to
from parallel_trainer.support.errors import InputError, MachineError, Stopped, StorageError, picklable_error
from parallel_trainer.support.nested import group_of
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.trace.program import about_the_model
from parallel_trainer.training.loop import train as loop
from parallel_trainer.training.loop.engine import Engine
from parallel_trainer.training.loop.epochs import EpochEnd, load_reported, steers_by_scores
from parallel_trainer.training.loop.evaluate import Evaluation, score, test_rows
from parallel_trainer.training.loop.state import FoldState, Timer, add_computing_time
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.passes.metrics import outputs_warning
from parallel_trainer.training.stacks.gradients import CannotStack, Member
from parallel_trainer.training.stacks.stack import Stack, StackBuilder
from parallel_trainer.training.types.fingerprint import fingerprint
from parallel_trainer.training.types.shards import Subset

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


class Scores(NamedTuple):
    held_out: Evaluation | None
    test: Evaluation | None

    def added_to(self, result: FoldResult, weights: dict[str, Tensor]) -> FoldResult:
        return replace(
            result,
            fingerprint=fingerprint(weights, self.held_out and self.held_out.outputs),
            metrics=self.held_out.figures if self.held_out else None,
            test_metrics=self.test.figures if self.test else None,
        )

    def write(self, folder: FoldFolder, fold: Fold) -> None:
        write_preprocessing(folder.preprocessing, fold)
        if self.held_out:
            write_arrays(folder.predictions, _predictions(fold, Subset.HELD_OUT, self.held_out))
        if self.test:
            write_arrays(folder.test_predictions, _predictions(fold, Subset.TEST, self.test))


def score_model(
    plan: Plan, fold: Fold, engine: Engine, host: Host, epoch: int, held_out: Evaluation | None = None
) -> Scores:
    """Score the engine's weights, which are those of `epoch`. Give `held_out` if it is known already."""
    held_out = held_out or score(fold, engine, Subset.HELD_OUT, fold.rows.held_out, epoch)
    test = score(fold, engine, Subset.TEST, test_rows(fold, plan.experiment.splits.test), epoch)
    if (scored := held_out or test) and (warning := outputs_warning(fold.trial.scoring, scored.outputs)):
        host.emit(Notice(warning, warning=True))
    fold.trial.check_data()
    return Scores(held_out, test)


def _predictions(fold: Fold, subset: Subset, scored: Evaluation) -> dict[str, Any]:
    data = fold.trial.source_of(subset).description
    return {
        "rows": scored.rows,
        "ids": None if data.ids is None else data.ids[scored.rows],
        "groups": None if data.groups is None or subset == Subset.TEST else data.groups[scored.rows],
        "weights": fold.trial.row_weights(subset, scored.rows),
        "outputs": scored.outputs if fold.config.evaluation.outputs else None,
        "targets": scored.targets,
        "classes": data.targets.classes,
    }


def train_group(
    plan: Plan,
    jobs: Group,
    host: Host,
    fork_server: ForkServer | None,
    *,
    isolate: bool = False,
    ranks: Ranks | None = None,
) -> Iterator[tuple[Job, Outcome]]:
    """Yield each fold's outcome as it ends. Only a stop or a full disk, which concern every fold, is raised."""
    if len(jobs) > 1:
        for group in (yield from _train_stack(plan, jobs, host)):
            yield from train_group(plan, group, host, None)
        return
    with _Attempt(plan, jobs[0]) as attempt, attempt.catching_failure():
        if run := attempt.open(host, fork_server, isolate=isolate, ranks=ranks):
            attempt.outcome = Outcome(run.run())
    assert attempt.outcome is not None
    yield attempt.job, attempt.outcome


def _train_stack(plan: Plan, jobs: Group, host: Host) -> Generator[tuple[Job, Outcome], None, list[Group]]:
    """Train the folds that fit the first. Returns the groups that are left, whose models must be built anew."""
    runs: dict[_Attempt, FoldRun] = {}
    members: dict[_Attempt, Member] = {}
    builder: StackBuilder | None = None
    left, unlike = list(jobs), []
    with ExitStack() as opened:
        try:
            for job in jobs:
                attempt = opened.enter_context(_Attempt(plan, job))
                with attempt.catching_failure():
                    if run := attempt.open(host):
                        run.start()
                        attempt.outcome = Outcome(run.finish()) if run.is_paused else None
                if attempt.outcome is not None:
                    attempt.close()
                    left.remove(job)
                    yield job, attempt.outcome
                    continue
                assert run is not None
                member = Member(run.fold, run.state)
                if builder is None or builder.add(member):
                    builder = builder or StackBuilder(member)
                    runs[attempt], members[attempt] = run, member
                else:
                    attempt.close()
                    unlike.append(job)
            stack = builder.build() if builder else None
        except CannotStack as refusal:
            _tell_of_leaving(host, str(refusal) if len(left) > 1 else None)
            return [(job,) for job in left]
        if stack is not None:
            yield from _train_members(stack, runs, members, host)
    return [tuple(unlike)] if unlike else []


def _train_members(
    stack: Stack, runs: dict["_Attempt", FoldRun], members: dict["_Attempt", Member], host: Host
) -> Iterator[tuple[Job, Outcome]]:
    """In each epoch the stack takes the steps of all folds. Then each fold's own loop ends that epoch."""
    try:
        while runs:
            started = time.perf_counter()
            stack.train_epoch([members[attempt] for attempt in runs], host.check)
            seconds = time.perf_counter() - started
            _tell_of_leaving(host, stack.refusal)
            for attempt, run in list(runs.items()):
                with attempt.catching_failure():
                    run.train_epoch(stacked_seconds=seconds)
                    if run.is_trained or run.is_paused:
                        del runs[attempt]  # `finish` saves it, and leaves no state to save again
                        attempt.outcome = Outcome(run.finish())
                if attempt.outcome is not None:
                    runs.pop(attempt, None)
                    attempt.close()
                    yield attempt.job, attempt.outcome
    except Stopped:
        for run in runs.values():
            run.save()
        raise


def _tell_of_leaving(host: Host, reason: str | None) -> None:
    if reason is not None:
        host.emit(Notice(f"Some folds go on outside their stack: {about_the_model(reason)}."))


class _Attempt(ExitStack):
    """One try at a job. It holds the fold's lock and its engine until it is closed."""

    def __init__(self, plan: Plan, job: Job) -> None:
        super().__init__()
        self.job = job
        self.outcome: Outcome | None = None
        self._plan = plan
        self._folder = plan.folder.fold(*job)
        self._is_locked = False

    def open(
        self, host: Host, fork_server: ForkServer | None = None, *, isolate: bool = False, ranks: Ranks | None = None
    ) -> FoldRun | None:
        """Return None if there is nothing to train, as when another command has done that while this one queued."""

        def wait(held: str) -> None:
            host.emit(Notice(f"{held} Waiting for it."))
            host.check()

        self.enter_context(self._folder.locked(wait if self._plan.waits else None))
        self._is_locked = True
        if not self._plan.needs_training(self.job):
            self.outcome = Outcome(self._plan.stored(self.job))
            return None
        if self._plan.folder.exists():  # a replay trains in a bare one
            mark_as_of(self._folder, self._plan.folder.record["experiment"])
        fold = self._plan.fold(self.job)
        engine = (
            DistributedEngine(fold, host, ranks) if ranks else LocalEngine(fold, host, fork_server, isolate=isolate)
        )
        self.enter_context(engine)
        if self._plan.stage.rescores:
            self.outcome = Outcome(rescore(self._plan, fold, engine.flat_model, engine, host))
            return None
        return self.enter_context(closing(FoldRun(self._plan, fold, engine.flat_model, engine, host)))

    @contextmanager
    def catching_failure(self) -> Iterator[None]:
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
                self.outcome = Outcome.failed(
                    self.job, str(self._plan.experiment.checked.located(error)), bad_input=True
                )
            elif self._plan.debug:
                raise
            else:
                error = picklable_error(error)
                self.outcome = Outcome.failed(self.job, str(error), by_machine=isinstance(error, MachineError))
            if self._is_locked and (self._folder.result() or {}).get("status") != "finished":
                store_result(self._folder, self.outcome.result)  # but never over the result of fewer epochs


def copied_result(plan: Plan, job: Job) -> FoldResult | None:
    """Return the result that a fold had in the run it came from, if it is yet to be scored here."""
    folder, epochs = plan.folder.fold(*job), plan.trials[job.trial].config.train.epochs
    if not (reuse := folder.reuse()) or not reuse["result"] or (folder.result() or {}).get("status") == "finished":
        return None
    known = replace(result_from(reuse["result"]), trial=job.trial, reused_from=reuse["run"])
    return known if known.epochs == epochs or (known.stopped_early and known.epochs < epochs) else None


def rescore(plan: Plan, fold: Fold, flat_model: FlatModel, engine: Engine, host: Host) -> FoldResult:
    """Return an unfinished result if the fingerprint, the loss or an unchanged metric is another."""
    job = Job(fold.trial.number, fold.id)
    folder, known = plan.folder.fold(*job), copied_result(plan, job)
    if known is None or known.reported_epoch is None:
        return blank_result(*job)
    fold = replace(fold, scratch=folder.path)
    try:
        if saved := Checkpoints(folder.path).peek():  # for the buffers that a state dict leaves out
            flat_model.load(group_of(saved[0], "model" if known.reported_epoch == known.epochs else "best"))
        flat_model.edit(functools.partial(load_state, tensors=read_weights(folder.weights)))
    except (InputError, RuntimeError, KeyError):
        return blank_result(*job)
    scores = score_model(plan, fold, engine, host, known.reported_epoch)
    result = scores.added_to(known, flat_model.state_dict())
    if result.fingerprint != known.fingerprint or not (known.metrics or {}).items() <= (result.metrics or {}).items():
        return blank_result(*job)
    if leak := plan.leak_warning(fold):
        host.emit(Notice(leak, warning=True))
    if fold.config.logging.tensorboard:
        TensorBoard(folder.path / "tensorboard", folder.history(), StepLog(folder.steps_file).lines()).close()
    scores.write(folder, fold)
    store_result(folder, result)
    return plan.stored(job)

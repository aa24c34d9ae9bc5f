"""One try at a fold that is the user's `fit`: calls it, scores what it returns, and writes the result.

The fit runs in a process that serves no other fold, so nothing that it leaves behind can reach one.
"""

import functools
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.data.dataset_source import DatasetSource
from parallel_trainer.data.splits import splitter_within
from parallel_trainer.engine.cuda import determinism
from parallel_trainer.engine.cuda.failures import explain_gpu_error
from parallel_trainer.engine.inline import Host
from parallel_trainer.execution.fit_process import FitProcess
from parallel_trainer.execution.fold_try import FoldTry
from parallel_trainer.execution.plan import Job, Outcome, Plan
from parallel_trainer.fitting.calling import call_fit, fold_parameter
from parallel_trainer.fitting.epochs import Epochs, Hooks, Paused, StartAgain
from parallel_trainer.fitting.handle import FoldHandle, seed_of
from parallel_trainer.fitting.predictors import check_predictor, evaluation_of, predictions, targets_of
from parallel_trainer.fitting.surroundings import own_surroundings, preload, seed_all
from parallel_trainer.interface.events import Advance, Emit, Message, Notice, Printed, name_fold
from parallel_trainer.interface.results import FoldResult, HistoryLine
from parallel_trainer.processes.supervision import SHARD_TRIES, Retries
from parallel_trainer.runtime.weights import dense_state
from parallel_trainer.storage.files.arrays import read_arrays
from parallel_trainer.storage.files.tensors import Weights, read_weights, write_weights
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from parallel_trainer.storage.fold.folder import FoldFolder
from parallel_trainer.storage.results.folds import blank_result, logged_name
from parallel_trainer.support.errors import InputError, MachineError, StorageError, TrainingError, picklable_error
from parallel_trainer.training.loop.evaluate import Evaluation, Scores, test_rows
from parallel_trainer.training.types.shards import Subset

_ROWS_FOR_A_FINGERPRINT = 64


class FitRun(FoldTry):
    def __init__(self, plan: Plan, job: Job, host: Host) -> None:
        super().__init__(plan, job, host)
        self.process: FitProcess | None = None
        self._folder = FoldFolder(self._folder.path.absolute())  # a fit may change the working folder
        self._checkpoints = Checkpoints(self._folder.path)

    def run(self) -> Outcome:
        with self, self._catching_failure():
            if self._take_up():
                if self._plan.stored(self.job).status == "failed":
                    self._folder.result_file.unlink()
                self.outcome = Outcome(self._result())
        assert self.outcome is not None
        return self.outcome

    def _result(self) -> FoldResult:
        if fold_parameter(self.fold.trial):
            preload(self.fold.trial.factory)
        name, retries = name_fold(*self.job, len(self._plan.trials) > 1), Retries(SHARD_TRIES)
        while True:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
                work = functools.partial(self._work, Path(temporary))
                ending = work(self._emit_here) if self._plan.debug else self._in_own_process(work)
            if isinstance(ending, FoldResult):
                return ending
            if isinstance(ending, Exception):
                raise ending
            if isinstance(ending, StartAgain):
                self._host.emit(Notice(f"The fit of {name} starts again, to the same result, since {ending}."))
                self._forget_checkpoints()
            elif retries.should_retry(len(self._folder.history())):
                self._host.warn(f"The fit of {name} {ending.how}. A new process goes on from its last checkpoint.")
            else:
                raise MachineError(
                    f"The fit {ending.how}. {retries.exhausted} See {self._folder.output_file}, or run with --debug. "
                    "If memory ran out, lower --threads."
                )

    def _emit_here(self, message: Message) -> None:
        self._host.emit(message)
        self._host.check()

    def _in_own_process(self, work: Callable[[Emit], FoldResult | StartAgain]) -> Any:
        def answer(emit: Emit) -> FoldResult | StartAgain | Exception:
            try:
                return work(emit)
            except Exception as error:
                return picklable_error(explain_gpu_error(error))

        def show(text: str) -> None:
            if fold_parameter(self.fold.trial):  # an estimator's own chatter is only kept
                self._host.emit(Printed(self.job.trial, str(self.job.fold), text))

        config, declared = self.fold.config, self.fold.trial.declared
        self.process = FitProcess(answer, self._folder.output_file)
        is_patient = "workers.timeout_seconds" not in declared
        return self.process.follow(self._host, show, config.workers.timeout_seconds, while_computing=is_patient)

    def _work(self, temporary: Path, emit: Emit) -> FoldResult | StartAgain:
        if copied := self._plan.copied_result(self.job):
            return self._end_copy(copied)
        self._emit, fold, debug = emit, self.fold, self._plan.debug
        device = torch.device(self._host.gpus[0] if self._host.gpus else "cpu")
        if self._host.gpus:
            determinism.use_deterministic_gpu(device)
        saved = None if debug else self._checkpoints.load(lambda text: emit(Notice(text, warning=True, passing=True)))
        self._folder.write_history(history := saved[1]["history"] if saved else [])
        self._lines_saved = len(history)
        if not saved:
            self._folder.reuse_file.unlink(missing_ok=True)
        self._epochs, experiment = Epochs(self._hooks(), saved), self._plan.experiment
        splitter = functools.partial(
            splitter_within, fold.config, fold.trial.source, experiment.loader, experiment.splits
        )
        handle = FoldHandle(fold, splitter, self._epochs, device, self._folder.users_files)
        try:
            with own_surroundings(handle.dir, temporary, fold.config.train.math_threads):
                self._seed()
                predictor = call_fit(fold.trial, handle)
                if self._epochs.left_by is not None:
                    raise self._epochs.left_by
                check_predictor(predictor)
                predicted, weights = self._predicted(predictor), self._weights_of(predictor)
        except Paused:
            return replace(blank_result(*self.job), epochs=len(self._epochs.history))
        except StartAgain as reason:
            return reason
        except (Exception, SystemExit) as error:
            if self._epochs.has_resumed and not isinstance(error, StorageError):
                return StartAgain(f"it raised {type(error).__name__} after its resume")
            if isinstance(error, SystemExit):
                raise TrainingError(f"fit called sys.exit({error.code!r}).") from None
            raise
        return self._write_result(predicted, weights)

    def _hooks(self) -> Hooks:
        config, is_declared = self.fold.config, "checkpoint.every_seconds" in self.fold.trial.declared
        return Hooks(
            self._folder.users_files,
            self._seed,
            self._end_epoch,
            self._tell_of_resume,
            None if self._plan.debug else self._checkpoints.save,
            lambda text: self._emit(Notice(text)),
            config.checkpoint.every_seconds if is_declared else None,
        )

    def _seed(self, *indices: int) -> None:
        seed_all(seed := seed_of(self.fold, *indices))
        if isinstance(source := self.fold.trial.source, DatasetSource):
            source.reseed(seed)

    def _end_epoch(self, line: HistoryLine, total: int | None) -> bool:
        """Return whether to pause."""
        self._check_can_be_ranked(line)
        history, epoch = self._epochs.history, line["epoch"]
        if epoch > self._lines_saved:  # an earlier loop is run again
            self._folder.append_history(line)
        self._emit(self._plan.event(self.job, epoch, history=line))
        if total:
            last = min(total, self._plan.rung or total)
            self._emit(
                Advance(self.job.trial, str(self.job.fold), min(epoch + 1, total), total, epoch, last, None, "epochs")
            )
        return self._plan.is_at_rung(self.job, history)

    def _check_can_be_ranked(self, line: HistoryLine) -> None:
        metric = self.fold.config.evaluation.rank_by or "loss"
        if self._plan.rung and self._plan.experiment.checked.sweep.pruning and not logged_name(line, metric):
            raise InputError(
                f"Halving ranks by {metric}, which fit has not logged in epoch {line['epoch']}. In each epoch, call "
                f"fold.log({metric}=…) with the value on validation rows, or set evaluation.rank_by to what you log.",
                "pruning",
            )

    def _tell_of_resume(self) -> None:
        if not self._plan.experiment.checked.sweep.pruning:  # which resumes at each rung
            self._emit(Notice(f"Resuming {self._folder.path} after epoch {len(self._epochs.history)}."))

    def _predicted(self, predictor: Any) -> dict[Subset, tuple[np.ndarray, np.ndarray, Any]]:
        """Return the rows, outputs and targets. The held-out rows come first, as they would in a script."""
        fold, trial, found = self.fold, self.fold.trial, {}
        test = test_rows(fold, self._plan.experiment.splits.test)
        sides = {Subset.HELD_OUT: fold.rows.held_out, Subset.TEST: test, Subset.INNER: fold.rows.inner}
        for subset, rows in sides.items():
            if len(rows):
                found[subset] = rows, predictions(predictor, trial, trial.source_of(subset), rows)
        return {at: (*own, targets_of(trial, trial.source_of(at), own[0])) for at, own in found.items()}

    def _weights_of(self, predictor: Any) -> Mapping[str, Tensor]:
        """Only a module has any. Where no row is held out, some outputs stand in, for the fingerprint's sake."""
        fold = self.fold
        if isinstance(predictor, nn.Module):
            return dense_state(predictor)
        if len(fold.rows.held_out):
            return {}
        outputs = predictions(predictor, fold.trial, fold.trial.source, fold.rows.train[:_ROWS_FOR_A_FINGERPRINT])
        return {"outputs_on_training_rows": torch.from_numpy(outputs)}

    def _write_result(
        self, predicted: Mapping[Subset, tuple[np.ndarray, np.ndarray, Any]], weights: Mapping[str, Tensor]
    ) -> FoldResult:
        folder, scored = self._folder, {at: evaluation_of(self.fold, at, *own) for at, own in predicted.items()}
        line = self._epochs.last_line(scored[Subset.INNER].metrics if Subset.INNER in scored else {})
        self._check_can_be_ranked(line)
        self.fold.trial.check_data()
        folder.result_file.unlink(missing_ok=True)
        folder.write_history(self._epochs.history)
        if line["epoch"]:
            self._emit(self._plan.event(self.job, line["epoch"], history=line))
        write_weights(folder.weights, Weights(weights, seen=self._seen))
        trained = replace(
            blank_result(*self.job),
            status="finished",
            epochs=line["epoch"],
            reported_epoch=line["epoch"],
            lacks_a_class=self._lacks_a_class,
            reused_from=folder.reused_from,
        )
        scores = Scores(scored.get(Subset.HELD_OUT), scored.get(Subset.TEST))
        result = self._store(scores.added_to(trained, weights), scores)
        self._forget_checkpoints()
        return result

    def _end_copy(self, copied: FoldResult) -> FoldResult:
        """Score the predictions that came from another run. It stays unfinished unless they have its fingerprint."""

        def scored(subset: Subset, path: Path) -> Evaluation | None:
            if not path.exists():
                return None
            own = read_arrays(path)
            return evaluation_of(self.fold, subset, own["rows"], own["outputs"], own.get("targets"))

        folder = self._folder
        scores = Scores(scored(Subset.HELD_OUT, folder.predictions), scored(Subset.TEST, folder.test_predictions))
        result = scores.added_to(copied, read_weights(folder.weights))
        return self._store(result, scores) if result.fingerprint == copied.fingerprint else blank_result(*self.job)

    def _forget_checkpoints(self) -> None:
        for path in self._checkpoints.files():
            path.unlink(missing_ok=True)

"""Ends a fold that was copied from another run: its model is scored here, and must give the same result."""

import functools
from dataclasses import replace

from parallel_trainer.engine.host import Host
from parallel_trainer.errors import InputError
from parallel_trainer.execution.fold_scores import score_model
from parallel_trainer.execution.plan import Job, Plan
from parallel_trainer.interface.events import Notice
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.nested import group_of
from parallel_trainer.storage.checkpoint import Checkpoints
from parallel_trainer.storage.fold_result import blank_result, result_from, store_result
from parallel_trainer.storage.step_log import StepLog
from parallel_trainer.storage.tensorboard import TensorBoard
from parallel_trainer.storage.weight_files import read_weights
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.saved_state import load_state
from parallel_trainer.training.protocol import Engine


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

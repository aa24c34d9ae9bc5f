"""`test`: scores saved models, without training and without writing anything."""

from dataclasses import replace
from typing import Literal

from parallel_trainer.data.splitting.folds import NO_ROWS
from parallel_trainer.errors import InputError
from parallel_trainer.inference.new_data import NewRows
from parallel_trainer.inference.saved_models import SavedModel, SavedModels
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import ModelRequest
from parallel_trainer.interface.results import RunResult
from parallel_trainer.storage.summary import summarise
from parallel_trainer.text import listing
from parallel_trainer.training.evaluation.evaluate import score, test_rows
from parallel_trainer.training.evaluation.metrics import outputs_warning
from parallel_trainer.training.fingerprint import fingerprint
from parallel_trainer.training.protocol import Subset
from parallel_trainer.training.trial import load_trial

Epoch = int | Literal["best"] | None

_IF_MOVED = "If it has moved, add --set data.path=FILE. To score other rows, use --data FILE."


def test_models(request: ModelRequest, epoch: Epoch, data: NewRows | None, emit: Emit) -> RunResult:
    """Score each fold's held-out rows and the test set or, if `data` is given, that as the test set."""
    saved = SavedModels(request, emit)
    models = [_at_epoch(saved, model, epoch) for model in saved.models]
    if data is None:
        trial = saved.recorded.trial(saved.number, saved.config, _IF_MOVED)
    else:
        source = saved.other_rows(data, labelled=True)
        trial = load_trial(saved.number, saved.config, source, source, saved.loader)
    results = []
    for model, fold, engine in saved.on_engines(trial, models, trial.source.description.rows // saved.splits.count):
        rows = saved.splits.folds[model.fold].held_out if data is None else NO_ROWS
        held_out = score(fold, engine, Subset.HELD_OUT, rows, model.epoch)
        test = score(fold, engine, Subset.TEST, test_rows(fold, saved.splits.test), model.epoch)
        if (scored := held_out or test) and (warning := outputs_warning(trial, scored.outputs)):
            saved.warn(warning)
        results.append(
            replace(
                model.result,
                fingerprint=fingerprint(engine.flat_model.state_dict(), held_out and held_out.outputs),
                metrics=held_out.figures if held_out else None,
                test_metrics=test.figures if test else None,
                weights=model.weights,
                predictions=None,
                reported_epoch=model.epoch,
                optimistic=model.result.optimistic or (epoch == "best" and not saved.config.split.inner),
            )
        )
    summary = summarise(saved.run, results)
    return replace(summary, warnings=sorted({*summary.warnings, *saved.warnings}))


def _at_epoch(saved: SavedModels, model: SavedModel, epoch: Epoch) -> SavedModel:
    folder, best = saved.run.fold(saved.number, model.fold), model.result.best_epoch
    kept = {number: folder.snapshot(number) for number in folder.snapshot_epochs()}
    if best is not None:
        kept[best] = model.folder.best_weights
    kept[model.epoch] = model.folder.weights
    wanted = model.epoch if epoch is None else best if epoch == "best" else epoch
    if wanted is None or wanted not in kept:
        raise InputError(
            f"Fold {model.fold} has no weights for epoch {epoch}; it has {listing(sorted(kept), limit=20)}. "
            "Train with checkpoint.snapshot_every to keep more."
        )
    return replace(model, weights=kept[wanted], epoch=wanted)

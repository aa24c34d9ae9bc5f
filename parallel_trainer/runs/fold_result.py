"""A fold's result in its folder. Paths are not stored, so the folder can move."""

from dataclasses import fields, replace

from parallel_trainer.data.splitting.folds import FoldId
from parallel_trainer.interface.results import FoldResult, as_json
from parallel_trainer.runs.atomic import write_json
from parallel_trainer.runs.fold_folder import FoldFolder
from parallel_trainer.runs.fold_integrity import checksums, refuse_foreign
from parallel_trainer.runs.folder import RunFolder

_STORED = [field.name for field in fields(FoldResult) if field.name not in ("weights", "predictions")]


def blank_result(trial: int, fold: FoldId) -> FoldResult:
    return FoldResult(trial, fold.label, "unfinished", nested_fold=fold.nested or None)


def store_result(folder: FoldFolder, result: FoldResult) -> None:
    content = as_json(result)
    files = {"files": checksums(folder)} if result.status == "finished" else {}
    write_json(folder.result_file, {name: content[name] for name in _STORED} | files)


def stored_result(run: RunFolder, trial: int, fold: FoldId, epochs: int) -> FoldResult:
    """Return a fold's result. One that has not had `epochs` epochs, or has lost a file, is unfinished."""
    folder, blank = run.fold(trial, fold), blank_result(trial, fold)
    content = folder.result()
    if content is None:
        return blank
    result = FoldResult(**{name: content[name] for name in _STORED if name in content})
    if result.status != "finished":
        return result
    predictions = folder.predictions if result.metrics is not None else None
    whole = all(path.exists() for path in (folder.weights, folder.preprocessing, predictions) if path)
    if not whole or (result.epochs < epochs and not result.stopped_early):
        return replace(blank, epochs=result.epochs)
    return replace(result, weights=folder.weights, predictions=predictions)


def stored_results(run: RunFolder, trial: int) -> list[FoldResult]:
    """Return the results of a trial's folds that have been started."""
    epochs, folds = run.config(trial).train.epochs, run.started_folds(trial)
    for fold in folds:
        refuse_foreign(run.fold(trial, fold), run.record["experiment"])
    return [stored_result(run, trial, fold, epochs) for fold in folds]

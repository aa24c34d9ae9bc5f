"""A fold's result in its folder. Paths are not stored, so the folder can move."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from parallel_trainer.data.splitting.folds import FoldId
from parallel_trainer.interface.results import FoldResult, as_json
from parallel_trainer.storage.atomic import write_json
from parallel_trainer.storage.fold_folder import FoldFolder
from parallel_trainer.storage.fold_integrity import checksums
from parallel_trainer.storage.folder import RunFolder

_STORED = [field.name for field in fields(FoldResult) if field.name not in ("weights", "predictions", "activity")]


def blank_result(trial: int, fold: FoldId) -> FoldResult:
    return FoldResult(trial, fold.label, "unfinished", nested_fold=fold.nested or None)


def result_from(content: Mapping[str, Any]) -> FoldResult:
    return FoldResult(**{name: content[name] for name in _STORED if name in content})


def store_result(folder: FoldFolder, result: FoldResult) -> None:
    content = as_json(result)
    files = {"files": checksums(folder)} if result.status == "finished" else {}
    write_json(folder.result_file, {name: content[name] for name in _STORED} | files)


def result_folder(run: RunFolder, trial: int, fold: FoldId, epochs: int) -> FoldFolder:
    """Return where the fold's result for `epochs` epochs lies, or will."""
    folder = run.fold(trial, fold)
    return kept if (kept := folder.kept(epochs)).result_file.exists() else folder


def folder_of(result: FoldResult) -> FoldFolder:
    """Return where a finished result's files lie."""
    assert result.weights is not None
    return FoldFolder(result.weights.parent)


def stored_result(run: RunFolder, trial: int, fold: FoldId, epochs: int) -> FoldResult:
    """Return a fold's result. One that is not that of `epochs` epochs, or has lost a file, is unfinished."""
    folder, blank = result_folder(run, trial, fold, epochs), blank_result(trial, fold)
    content = folder.result()
    if content is None:
        return blank
    result = result_from(content)
    if result.status != "finished":
        return result
    predictions = folder.predictions if result.metrics is not None else None
    whole = all(path.exists() for path in (folder.weights, folder.preprocessing, predictions) if path)
    if not whole or not (result.epochs == epochs or (result.stopped_early and result.epochs < epochs)):
        return replace(blank, epochs=result.epochs)
    return replace(result, weights=folder.weights, predictions=predictions)

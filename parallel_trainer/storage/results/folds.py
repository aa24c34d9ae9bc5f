"""The results that a run's folds have stored. Paths are not stored, so the folder can move.

Folds may have had unequally many epochs, as when `train.epochs` is raised for some only. A fold keeps its shorter
result until the folds beside it have the longer one too, and whatever is summed up over folds is of one length.

A pruned fold's result is read from its history, so it holds however far the fold has been trained since.
"""

import itertools
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.config.schema import ANY_EPOCHS
from parallel_trainer.data.folds import ALL, FoldId
from parallel_trainer.interface.results import FoldResult, HistoryLine, as_json
from parallel_trainer.storage.files.atomic import storing, write_json, writing
from parallel_trainer.storage.fold.folder import FoldFolder, checksums, refuse_foreign
from parallel_trainer.storage.run.folder import RunFolder

Place = tuple[int, FoldId]
"""A trial's number, and one of its folds."""

_STORED = [field.name for field in fields(FoldResult) if field.name not in ("weights", "predictions", "activity")]


def blank_result(trial: int, fold: FoldId) -> FoldResult:
    return FoldResult(trial, fold.label, "unfinished", nested_fold=fold.nested or None, member=fold.member or None)


def result_from(content: Mapping[str, Any]) -> FoldResult:
    return FoldResult(**{name: content[name] for name in _STORED if name in content})


def store_result(folder: FoldFolder, result: FoldResult) -> None:
    content = as_json(result)
    files = {"files": checksums(folder)} if result.status == "finished" else {}
    write_json(folder.result_file, {name: content[name] for name in _STORED} | files)


def result_folder(run: RunFolder, trial: int, fold: FoldId, epochs: int) -> FoldFolder:
    """Return where the fold's result for `epochs` epochs lies, or will."""
    folder = run.fold(trial, fold)
    kept = folder.kept(epochs)
    return kept if kept.result_file.exists() else folder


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
    if not whole or not is_of_length(result, epochs):
        return replace(blank, epochs=result.epochs)
    return replace(result, weights=folder.weights, predictions=predictions)


def is_of_length(result: FoldResult, epochs: int) -> bool:
    return result.epochs == epochs or (result.epochs < epochs and (result.stopped_early or epochs == ANY_EPOCHS))


def stored_results(run: RunFolder, trials: Sequence[int], only: FoldId | None = None) -> list[FoldResult]:
    """Return the results of the folds that have been started, at their `common_epochs`."""
    places = _places(run, trials, only)
    common = common_epochs(run, trials, only)
    epochs = {trial: common or run.config(trial).train.epochs for trial in trials}
    for place in places:
        refuse_foreign(run.fold(*place), run.record["experiment"])
    return [stored_result(run, trial, fold, epochs[trial]) for trial, fold in places]


def common_epochs(run: RunFolder, trials: Sequence[int], only: FoldId | None = None) -> int | None:
    """Return the length that most folds have finished, or the longest of those. None if the experiment fixes it."""
    if run.record["fixed_epochs"]:
        return None
    finished = _finished_by_epochs(run, _places(run, trials, only))
    return max(finished, key=lambda epochs: (len(finished[epochs]), epochs))


def mixed_lengths_note(run: RunFolder) -> str | None:
    common = common_epochs(run, run.trial_numbers)
    stored = (run.fold(*place).result() or {} for place in _places(run, run.trial_numbers))
    others = {r["epochs"] for r in stored if r.get("status") == "finished" and not r.get("stopped_early")} - {common}
    if common is None or not others:
        return None
    return (
        f"The folds have not all had equally many epochs. The run's summary and ranking are those of {common}, "
        f"until a sweep with train.epochs at {max(common, *others)} has trained the rest."
    )


def keep_shorter_result(folder: FoldFolder, epochs: int) -> None:
    """Copy a finished result aside, before the fold is trained on to `epochs`."""
    result = folder.result() or {}
    if result.get("status") != "finished" or result.get("stopped_early") or result["epochs"] >= epochs:
        return
    kept = folder.kept(result["epochs"])
    if not kept.result_file.exists():
        kept.write_history(itertools.takewhile(lambda line: line["epoch"] <= result["epochs"], folder.history()))
        for path in (*folder.result_parts, folder.result_file):
            with writing(kept.path / path.name) as copy, path.open("rb") as original:
                shutil.copyfileobj(original, copy)


def drop_replaced_results(run: RunFolder) -> None:
    """Delete the kept results of a length whose folds have all finished one greater length."""
    places = _places(run, run.trial_numbers)
    kept = [(place, epochs) for place in places for epochs in run.fold(*place).kept_epochs()]
    finished = _finished_by_epochs(run, places) if kept else {}
    for place, epochs in kept:
        longer = (finished[other] for other in finished if other > epochs)
        if any(finished[epochs] <= folds for folds in longer) and _has_passed(run.fold(*place), epochs):
            folder = run.fold(*place).kept(epochs)
            with storing(folder.path):
                folder.result_file.unlink(missing_ok=True)
                shutil.rmtree(folder.path)


def _has_passed(folder: FoldFolder, epochs: int) -> bool:
    result = folder.result() or {}
    return result.get("status") == "finished" and (result["epochs"] > epochs or result.get("stopped_early", False))


def _places(run: RunFolder, trials: Sequence[int], only: FoldId | None = None) -> list[Place]:
    return [(trial, fold) for trial in trials for fold in run.started_folds(trial) if only in (None, fold)]


def _finished_by_epochs(run: RunFolder, places: Sequence[Place]) -> dict[int, set[Place]]:
    """Fold `all` is in no mean, so it counts only where it is alone."""
    lengths = {run.config(1).train.epochs}
    for folder in itertools.starmap(run.fold, places):
        result = folder.result() or {}
        lengths.update(folder.kept_epochs())
        if result.get("status") == "finished" and (not result.get("stopped_early") or result["epochs"] > max(lengths)):
            lengths.add(result["epochs"])
    counted = [place for place in places if place[1] != ALL] or places
    return {
        epochs: {place for place in counted if stored_result(run, *place, epochs).status == "finished"}
        for epochs in lengths
    }


def up_to(history: Sequence[HistoryLine], rung: int) -> Sequence[HistoryLine] | None:
    """Return the lines until the rung was first reached, since a regime may repeat epochs; None if it has not been."""
    for count, line in enumerate(history, 1):
        if line["epoch"] >= rung and line["validation"] is not None:
            return history[:count]
    return None


def latest_score(lines: Sequence[HistoryLine], metric: str, *, of_best_epoch: bool) -> float | None:
    scored = [line["validation"] for line in lines if line["validation"] and (line["best"] or not of_best_epoch)]
    return scored[-1].get(metric) if scored else None


def logged_name(line: HistoryLine, metric: str) -> str | None:
    """Return the value in a line of a `fit` by which halving ranks it. One of validation rows goes first."""
    names = (f"{LOGGED}{prefix}{metric}" for prefix in ("val_", "valid_", ""))
    return next((name for name in names if name in (line["validation"] or {})), None)


def pruned_result(run: RunFolder, trial: int, fold: FoldId, rung: int, stored: FoldResult) -> FoldResult:
    """Return the result of a fold whose trial did not pass a rung; `stored` if it failed on the way there."""
    folder = run.fold(trial, fold)
    history = folder.history()
    lines = up_to(history, rung) or (history if stored.status == "finished" else None)
    if not lines:
        return stored
    return replace(
        blank_result(trial, fold),
        status="pruned",
        epochs=lines[-1]["epoch"],
        fingerprint=lines[-1]["fingerprint"],
        reused_from=folder.reused_from,
    )

"""`runs` lists run folders, and `clean` frees space in one. Neither runs a folder's code.

`runs` changes nothing. `clean` deletes only the checkpoints of folds that have ended.
"""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from parallel_trainer.config.keys import flatten
from parallel_trainer.data.folds import FoldId
from parallel_trainer.experiment.identity import CODE, OBJECT, ROWS, Identity
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.interface.housekeeping import Cleaning, ListedRun, RunList, State, format_bytes
from parallel_trainer.interface.results import RunResult
from parallel_trainer.storage.files.atomic import storing
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from parallel_trainer.storage.fold.folder import FoldFolder, damaged_files
from parallel_trainer.storage.results.decisions import read_decisions, searched_trials
from parallel_trainer.storage.results.search_score import with_search_score
from parallel_trainer.storage.results.summary import current_summary, is_in_use
from parallel_trainer.storage.run.folder import RunFolder, runs_in
from parallel_trainer.storage.run.record import DIGEST, latest_platform
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted

_DIGITS = 6  # of a digest
_RULES_OUT = (
    "That rules out going on from them: more epochs, or a pruned trial's later ones, will train from the start. So "
    "will repairing a damaged file, and warm_start.optimizer cannot use this run. Models, predictions, histories and "
    "snapshots stay."
)


def list_runs(folder: Path) -> RunList:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that holds the run folders, such as runs.")
    readable: list[tuple[RunFolder, ListedRun, dict[str, Any]]] = []
    unreadable = []
    for run in runs_in(folder):
        try:
            readable.append((run, _listed(run), _settings(run)))
        except (InputError, LookupError, TypeError, ValueError, OSError) as error:
            unreadable.append(ListedRun(run.path, "unreadable", _size(run.path), error=str(error)))
    readable.sort(key=lambda entry: (entry[0].record["created"], entry[0].record["number"]))
    keys = sorted({key for _, _, settings in readable for key in settings})
    each = [_with_defaults(run, settings, keys) for run, _, settings in readable]
    differing = [key for key in keys if len({json.dumps(settings.get(key)) for settings in each}) > 1]
    listed = [
        replace(entry, settings={key: settings[key] for key in differing if settings.get(key) is not None})
        for (_, entry, _), settings in zip(readable, each, strict=True)
    ]
    return RunList(folder, listed + unreadable)


def _listed(run: RunFolder) -> ListedRun:
    summary, metric = with_search_score(run, current_summary(run)), run.config(1).evaluation.rank_by or "loss"
    folds = (searched_trials(run) or len(run.trial_numbers)) * run.splits().count
    ended = sum(fold.status in ("finished", "pruned") and fold.fold != "all" for fold in summary.folds)
    scores = [(c.mean, c.trials[0]) for c in summary.ranking] or [(t.mean.get(metric), t.trial) for t in summary.trials]
    score, trial = scores[0] if scores and scores[0][0] is not None else (None, None)
    method = summary.score.method if summary.score else "cross-validation"
    score = summary.score.value if summary.score else score
    state = _state(run, summary, is_whole=ended >= folds)
    return ListedRun(
        run.path, state, _size(run.path), run.record["created"], ended, folds, metric, score, trial, method=method
    )


def _state(run: RunFolder, summary: RunResult, *, is_whole: bool) -> State:
    folds, decisions = summary.folds + summary.nested_folds, read_decisions(run)
    if is_in_use(run) or any(fold.activity == "running" for fold in folds):
        return "running"
    if not folds or any(fold.activity for fold in folds) or (decisions and not decisions.complete):
        return "stopped"
    return "failed" if not summary.ok else "finished" if is_whole else "partial"


def _settings(run: RunFolder) -> dict[str, Any]:
    """Return what makes a run's experiment, as its config would say it."""
    settings: dict[str, Any] = {f"platform.{key}": value for key, value in latest_platform(run.record).items()}
    description = Identity.of_folder(run).description
    if run.config(1).split.kind != "given":  # the split's settings say more
        del description[ROWS]
    for key, value in description.items():
        if key.startswith(DIGEST):
            name = key.removeprefix(CODE).removeprefix(OBJECT).removeprefix(f"{DIGEST}the ").removesuffix("'s values")
            settings[name] = value[:_DIGITS] if isinstance(value, str) else "several"
        elif not key.startswith(("trials", "metrics", "search.", "data.classes", "data.input_types")):
            settings[key] = value
    config = run.config(1)
    settings |= {"train.epochs": config.train.epochs, "metrics": [metric.title for metric in config.metrics or []]}
    search = run.record["sweep"].get("search") or {}
    for key in run.settings(1):
        settings = {name: value for name, value in settings.items() if not f"{name}.".startswith(f"{key}.")}
        tried = {json.dumps(trial["settings"][key]): trial["settings"][key] for trial in run.record["trials"]}
        settings[key] = search.get("space", {}).get(key) or list(tried.values())
    return settings | {f"search.{key}": value for key, value in search.items() if key != "space"}


def _with_defaults(run: RunFolder, settings: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    """A key leaves out the settings that are at their default."""
    resolved, varied = flatten(run.config(1).model_dump()), tuple(f"{key}." for key in run.settings(1))
    return {key: resolved.get(key) for key in keys if not key.startswith(varied)} | settings


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # a running fold's files come and go
            total += path.lstat().st_size if path.is_file() else 0
    return total


def clean_run(path: Path, dry_run: bool, emit: Emit) -> Cleaning:
    run = RunFolder.open(path)
    folders = {
        (t, fold): run.fold(t, fold) for t in run.trial_numbers for fold in run.started_folds(t, with_members=True)
    }
    if not dry_run and (is_in_use(run) or any(folder.is_held for folder in folders.values())):
        raise InputError(f"{path} is being trained. Clean it once that has ended.")
    pruned = _pruned(run)
    saved = {place: folder for place, folder in folders.items() if _spare_files(folder)}
    ended = [
        folder for place, folder in saved.items() if _has_ended(folder, is_pruned=(place[0], place[1].bag) in pruned)
    ]
    files = [file for folder in ended for file in _spare_files(folder)]
    size = sum(file.stat().st_size for file in files)
    if files:
        verb = "would delete" if dry_run else "deletes"
        emit(Notice(f"This {verb} the checkpoints of {counted(ended, 'fold')}, {format_bytes(size)}. {_RULES_OUT}"))
    if kept := len(saved) - len(ended):
        emit(Notice(f"Keeping the checkpoints of {counted(kept, 'fold')}: unfinished, or with a damaged file."))
    if not dry_run:
        for folder in ended:
            with folder.locked(), storing(folder.path):
                for file in _spare_files(folder):
                    file.unlink()
    return Cleaning(path, [str(file.relative_to(path)) for file in files], size, dry_run)


def _pruned(run: RunFolder) -> set[tuple[int, FoldId]]:
    decisions = read_decisions(run)
    results = [r for own in decisions.results(run) for r in own] if decisions and decisions.complete else []
    return {(result.trial, FoldId.parse(result.label)) for result in results if result.status == "pruned"}


def _has_ended(folder: FoldFolder, *, is_pruned: bool) -> bool:
    result = folder.result() or {}
    if result.get("status") != "finished":
        return is_pruned
    is_going_on = folder.kept(result["epochs"]).result_file.exists()
    return not is_going_on and not damaged_files(folder)


def _spare_files(folder: FoldFolder) -> list[Path]:
    """With what a killed process left half written."""
    return [*Checkpoints(folder.path).files(), *sorted(folder.path.glob(".*.partial"))]

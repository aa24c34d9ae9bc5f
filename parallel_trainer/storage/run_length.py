"""Results of several lengths in one folder, as when `train.epochs` is raised for some folds only.

A fold keeps its shorter result until the folds beside it have the longer one too, and whatever is summed up over
folds is of one length.
"""

import itertools
import shutil
from collections.abc import Sequence

from parallel_trainer.data.splitting.folds import ALL, FoldId
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.storage.atomic import storing, writing
from parallel_trainer.storage.fold_folder import FoldFolder
from parallel_trainer.storage.fold_integrity import refuse_foreign
from parallel_trainer.storage.fold_result import stored_result
from parallel_trainer.storage.folder import RunFolder

Place = tuple[int, FoldId]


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
    if "train.epochs" in run.record["identity"]:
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
    if not (kept := folder.kept(result["epochs"])).result_file.exists():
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
            with storing((folder := run.fold(*place).kept(epochs)).path):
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

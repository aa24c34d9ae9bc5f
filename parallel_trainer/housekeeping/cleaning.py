"""`clean`: deletes the checkpoints of folds that have ended. Results, models, histories and snapshots stay."""

from pathlib import Path

from parallel_trainer.data.folds import FoldId
from parallel_trainer.housekeeping.findings import Cleaning, format_bytes
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.storage.files.atomic import storing
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from parallel_trainer.storage.fold.folder import FoldFolder, damaged_files
from parallel_trainer.storage.results.decisions import read_decisions
from parallel_trainer.storage.results.summary import is_in_use
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted

_RULES_OUT = (
    "That rules out going on from them: more epochs, or a pruned trial's later ones, will train from the start. So "
    "will mending a damaged file, and warm_start.optimizer cannot use this run. Models, predictions, histories and "
    "snapshots stay."
)


def clean_run(path: Path, dry_run: bool, emit: Emit) -> Cleaning:
    run = RunFolder.open(path)
    folders = {(t, fold): run.fold(t, fold) for t in run.trial_numbers for fold in run.started_folds(t)}
    if not dry_run and (is_in_use(run) or any(folder.is_held for folder in folders.values())):
        raise InputError(f"{path} is being trained. Clean it once that has ended.")
    pruned = _pruned(run)
    saved = {place: folder for place, folder in folders.items() if _spare_files(folder)}
    ended = [folder for place, folder in saved.items() if _has_ended(folder, is_pruned=place in pruned)]
    files = [file for folder in ended for file in _spare_files(folder)]
    size = sum(file.stat().st_size for file in files)
    if files:
        verb = "would delete" if dry_run else "deletes"
        emit(Notice(f"This {verb} the checkpoints of {counted(ended, 'fold')}, {format_bytes(size)}. {_RULES_OUT}"))
    if kept := len(saved) - len(ended):
        emit(Notice(f"Keeping the checkpoints of {counted(kept, 'fold')}: unfinished, or with a damaged file to mend."))
    for folder in () if dry_run else ended:
        with folder.locked(), storing(folder.path):
            for file in _spare_files(folder):
                file.unlink()
    return Cleaning(path, [str(file.relative_to(path)) for file in files], size, dry_run)


def _pruned(run: RunFolder) -> set[tuple[int, FoldId]]:
    decisions = read_decisions(run)
    results = [r for own in decisions.results(run) for r in own] if decisions and decisions.complete else []
    return {(result.trial, FoldId.parse(result.label)) for result in results if result.status == "pruned"}


def _has_ended(folder: FoldFolder, *, is_pruned: bool) -> bool:
    if (result := folder.result() or {}).get("status") != "finished":
        return is_pruned
    is_going_on = folder.kept(result["epochs"]).result_file.exists()
    return not is_going_on and not damaged_files(folder)


def _spare_files(folder: FoldFolder) -> list[Path]:
    """With what a killed process left half written."""
    return [*Checkpoints(folder.path).files(), *sorted(folder.path.glob(".*.partial"))]

"""Finds or makes an experiment's run folder, and refuses one that the experiment cannot continue."""

import datetime
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from parallel_trainer.experiment.experiment import Experiment
from parallel_trainer.experiment.identity import experiment_hash, unhashed_identity
from parallel_trainer.experiment.matching import Identity, Matcher, late_files, note_as_imported
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.storage.files.arrays import write_splits
from parallel_trainer.storage.files.atomic import write_text
from parallel_trainer.storage.files.tensors import write_tensors
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from parallel_trainer.storage.fold.folder import FoldFolder, is_of
from parallel_trainer.storage.run import data_digests
from parallel_trainer.storage.run import folder as kept_warnings
from parallel_trainer.storage.run.code import copy_late_imports, copy_name, module_file, write_code
from parallel_trainer.storage.run.folder import FORMAT, RunFolder
from parallel_trainer.storage.run.placement import Placement
from parallel_trainer.storage.run.provenance import git_state, package_changes, surroundings
from parallel_trainer.storage.run.record import REVISION, Inputs, TrialRecord, differences, latest_platform
from parallel_trainer.support.errors import InputError
from parallel_trainer.version import VERSION


def open_run(experiment: Experiment, request: TrainRequest, platform: dict[str, str], emit: Emit) -> RunFolder:
    """Return the folder to train in. From here on, the user's files are copied into it as they are imported."""
    matcher, name = Matcher(experiment), experiment.checked.file.name
    placement, identity = Placement(request.out or _default_folder(name, matcher.identity)), matcher.identity
    with placement.locked():
        if request.out is None:
            placement, identity = _place_by_hash(matcher, name, request.fresh)
        folder = placement.fresh() if request.fresh else placement.current(matcher.holds)
        if folder.exists() and matcher.holds(folder):
            packages = package_changes(folder.record, experiment.loader.packages)
            for warning in filter(None, [*matcher.adopt(folder), packages]):
                emit(Notice(warning, warning=True))
        else:
            if folder.exists():
                _clear_if_untrained(folder, matcher.changes_since(folder, identity))
            _refuse_orphans(folder, experiment_hash(identity))
            earlier = placement.latest_named(name) if request.out is None and not placement.base.exists() else None
            if earlier and (changes := matcher.changes_since(earlier, identity)):
                emit(Notice(f"This is a new experiment. Since {earlier.path}: {'; '.join(changes)}."))
            with folder.locked():
                _create(folder, placement, experiment, identity, platform, fresh=request.fresh)
    copy_late_imports(folder)
    return folder


def find_run(experiment: Experiment, out: Path | None) -> RunFolder | None:
    """Return the folder that holds this experiment: `out`, or else the default one. It makes nothing."""
    matcher = Matcher(experiment)
    default = _place_by_hash(matcher, experiment.checked.file.name, fresh=False)[0]
    folders = (placement.current(matcher.holds) for placement in [*map(Placement, filter(None, [out])), default])
    return next((folder for folder in folders if folder.exists() and matcher.holds(folder)), None)


def _place_by_hash(matcher: Matcher, name: str, fresh: bool) -> tuple[Placement, Identity]:
    """What a run's hash leaves out, such as a file imported late, goes into the next run's once it has changed."""
    for released in [] if fresh else matcher.released_identities:
        placement = Placement(_default_folder(name, released))
        if (folder := placement.current(matcher.holds)).exists() and matcher.holds(folder):
            return placement, matcher.identity
    identity = matcher.identity
    while (folder := (placement := Placement(_default_folder(name, identity))).current(matcher.holds)).exists():
        if matcher.holds(folder) or (longer := matcher.completed(folder, identity)) == identity:
            break
        note_as_imported(late_files(folder, identity))
        identity = dict(sorted(longer.items()))
    return placement, identity


def _default_folder(name: str, identity: Identity) -> Path:
    return Path("runs", f"{name}-{experiment_hash(identity)[:8]}")


def continue_run(folder: RunFolder, experiment: Experiment, platform: dict[str, str], *, accept_platform: bool) -> None:
    """Bring the record up to date before more training: the platform, the epochs, and where things lie."""
    with folder.locked():
        record = folder.record
        if changes := differences(latest_platform(record), platform):
            if not accept_platform:
                raise InputError(
                    f"{folder.path} was trained on another platform ({'; '.join(changes)}), so its result could "
                    "not be repeated. Go back to that platform, start again with --fresh, or go on all the same "
                    "with --accept-platform."
                )
            record["platform_changes"].append({"accepted": _now(), "changes": changes, "platform": platform})
        outdated = [trial for number, trial in experiment.trials.items() if trial.config != folder.config(number)]
        is_news = record.get("sweep") != (sweep := experiment.checked.sweep.model_dump(exclude_unset=True))
        record["sweep"] = sweep
        for trial in outdated:
            folder.write_config(trial.number, trial.config)
        if (unhashed := unhashed_identity(experiment)) != record.get("unhashed", {}):  # to an older folder
            record["unhashed"], is_news = unhashed, True
        if changes or outdated or is_news or record["config_folder"] != str(experiment.checked.file.folder):
            folder.write_record({**record, **_copy_inputs(folder, experiment)})


def _create(
    folder: RunFolder,
    placement: Placement,
    experiment: Experiment,
    identity: dict[str, Any],
    platform: dict[str, str],
    *,
    fresh: bool,
) -> None:
    trials = [write_trial(folder, experiment, number) for number in experiment.trials]
    write_splits(folder.splits_file, experiment.splits)
    data_digests.write_data_digests(folder.path, experiment.trials)
    git, diff = git_state(experiment.checked.file.folder)
    if diff:
        write_text(folder.path / "git.diff", diff)
    folder.write_record(
        {
            "format": FORMAT,
            "version": VERSION,
            "number": placement.next_number(),
            "name": experiment.checked.file.name,
            "created": _now(),
            "experiment": experiment_hash(identity),
            "fresh_of": placement.base.name if folder.path != placement.base else None,
            "identity": identity,
            **_copy_inputs(folder, experiment),
            "trials": trials,
            "git": git,
            "platform": platform,
            "platform_changes": [],
            **surroundings(),
            "revision": REVISION,
            "unhashed": unhashed_identity(experiment),
            "sweep": experiment.checked.sweep.model_dump(exclude_unset=True),
            "fresh": fresh,
            "imports": sorted(experiment.loader.packages),
            "modules": {
                name: object_digest(value, weights=False)
                for name, value in experiment.loader.objects.items()
                if isinstance(value, nn.Module)
            },
        }
    )


def trial_record(experiment: Experiment, number: int) -> TrialRecord:
    data, warm = experiment.trials[number].source.description, experiment.warm_weights.get(number)
    settings = experiment.checked.points[number - 1]
    record: TrialRecord = {
        "trial": number,
        "settings": settings,
        "data": data.digest,
        "warm_start": warm.digest if warm else None,
    }
    if data.stored_digest:
        record["frames"] = data.stored_digest
    return record


def write_trial(folder: RunFolder, experiment: Experiment, number: int) -> TrialRecord:
    """Write a trial's own files, and return its entry in the record."""
    folder.write_config(number, experiment.trials[number].config)
    if (warm := experiment.warm_weights.get(number)) and not folder.warm_start_file(warm.digest).exists():
        write_tensors(folder.warm_start_file(warm.digest), warm.tensors)
    return trial_record(experiment, number)


def _copy_inputs(folder: RunFolder, experiment: Experiment) -> Inputs:
    """Copy the config and the user's code as they were given, and return the record's entries for them."""
    file, loader = experiment.checked.file, experiment.loader
    write_text(folder.path / "config.yaml", file.text)
    names = {path: module_file(path, module) for path, module in loader.user_modules.items()}
    names |= {path: copy_name(path, module) for path, module in loader.lazy_modules.items()}
    code = write_code(folder, names, loader.files)
    return {"config_folder": str(file.folder), "overrides": dict(experiment.checked.overrides), "code": code}


def _refuse_orphans(folder: RunFolder, experiment: str) -> None:
    """Folds whose run.json is gone are taken up again only by the experiment that they name."""
    for path in sorted(folder.path.glob("trial-*/fold-*")):
        fold = FoldFolder(path)
        if (fold.result_file.exists() or Checkpoints(path).exist()) and not is_of(fold, experiment):
            raise InputError(
                f"{folder.path} has lost its run.json, and {path} is not known to be of this experiment. "
                "Restore run.json, choose another --out, or add --fresh."
            )


def _clear_if_untrained(folder: RunFolder, changes: list[str]) -> None:
    """Let a corrected experiment take over a folder where every fold failed before it had anything to keep."""
    folds = [folder.fold(trial, fold) for trial in folder.trial_numbers for fold in folder.started_folds(trial)]
    if not folds or not all(
        (fold.result() or {}).get("status") == "failed" and not fold.history() and not Checkpoints(fold.path).exist()
        for fold in folds
    ):
        listed = "".join(f"  {change}\n" for change in changes)
        raise InputError(
            f"{folder.path} holds another experiment:\n{listed}Choose another --out, or add --fresh. With another "
            "--out, --reuse takes the folds that have not changed."
        )
    stale = [folder.code, folder.late_code, folder.path / "warm-start", *map(folder.trial_path, folder.trial_numbers)]
    ours = folder.record_file.name, folder.decisions_file.name, data_digests.FILE, kept_warnings.FILE
    for name in (*ours, "git.diff", "summary.json"):
        (folder.path / name).unlink(missing_ok=True)
    for path in stale:
        shutil.rmtree(path, ignore_errors=True)


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")

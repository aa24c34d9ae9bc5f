"""Finds or makes an experiment's run folder, and refuses one that the experiment cannot continue."""

import datetime
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from torch import nn

from parallel_trainer.config.keys import format_value
from parallel_trainer.config.trials import Points
from parallel_trainer.experiment.experiment import Experiment, Warn
from parallel_trainer.experiment.identity import INFERRED, Identity, key_hash, late_files
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.storage.files.arrays import write_splits
from parallel_trainer.storage.files.atomic import write_bytes, write_text
from parallel_trainer.storage.files.tensors import write_tensors
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from parallel_trainer.storage.fold.folder import FoldFolder, is_of
from parallel_trainer.storage.run import data_digests
from parallel_trainer.storage.run.code import copy_late_imports
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.placement import Placement
from parallel_trainer.storage.run.provenance import NUMERICS, changed_packages, git_state, surroundings
from parallel_trainer.storage.run.reads import changed_reads, record_late_reads, todays_reads, write_reads
from parallel_trainer.storage.run.record import FORMAT, Inputs, Platform, TrialRecord, differences, latest_platform
from parallel_trainer.support import user_code
from parallel_trainer.support.errors import InputError
from parallel_trainer.version import VERSION


class Matcher:
    """Tells whether a run folder holds an experiment."""

    def __init__(self, experiment: Experiment, identity: Identity | None = None) -> None:
        self.experiment, self.identity = experiment, identity or experiment.identity
        self.initial_weights = experiment.initial_weights()
        self._changes: dict[Path, list[str]] = {}

    def holds(self, folder: RunFolder) -> bool:
        return not self.changes_since(folder)

    def changes_since(self, folder: RunFolder) -> list[str]:
        if folder.path not in self._changes:
            ours = self.with_late_files(folder)
            is_same = ours is self.identity and folder.record["experiment"] == ours.hash  # without reading it all
            declared = {key for trial in self.experiment.trials.values() for key in trial.declared}
            ignored = INFERRED - declared if _is_of_earlier_release(folder) else ()
            changes = [] if is_same else ours.changes_since(Identity.of_folder(folder), ignored)
            self._changes[folder.path] = changes or self.changed_reads(folder)
        return self._changes[folder.path]

    def changed_reads(self, folder: RunFolder) -> list[str]:
        return changed_reads(folder, self.experiment.loader.folder, self.initial_weights)

    def with_late_files(self, folder: RunFolder) -> Identity:
        """Add today's content of the files that the folder's training imported, and preparing does not."""
        late = late_files(folder, self.identity.files)
        return self.identity.with_files({name: user_code.content(path) for name, path in late.items()})


def _is_of_earlier_release(folder: RunFolder) -> bool:
    return latest_platform(folder.record)["numerics"] != str(NUMERICS)


def open_run(experiment: Experiment, request: TrainRequest, platform: Platform, emit: Emit) -> RunFolder:
    """Return the folder to train in. From here on, the user's files are copied into it as they are imported."""
    matcher, name = Matcher(experiment), experiment.checked.file.name
    placement = Placement(request.out or _default_folder(name, matcher.identity.hash))
    with placement.locked():
        if request.out is None:
            placement, matcher = _place_by_hash(matcher, name)
        folder = placement.fresh() if request.fresh else placement.current(matcher.holds)
        if folder.exists() and matcher.holds(folder):
            folder.splits()  # so that a damaged file is named before training, and not after it
            _check_packages(folder, experiment, accept_platform=request.accept_platform)
        else:
            if folder.exists():
                _clear_if_untrained(folder, matcher.changes_since(folder))
            _refuse_orphans(folder, matcher.identity.hash)
            if request.out is None and not placement.base.exists():
                for text in _news(matcher, placement.runs_named(name), platform):
                    emit(Notice(text))
            with folder.locked():
                _create(folder, placement, matcher, platform, fresh=request.fresh)
    follow_late_files(folder, experiment)
    return folder


def follow_late_files(folder: RunFolder, experiment: Experiment) -> None:
    """From here on, record in the folder what the user's code imports or reads."""
    if experiment.trials[1].config.fit:  # which may change the working folder
        folder = RunFolder(folder.path.absolute())
    copy_late_imports(folder)
    record_late_reads(folder, experiment.loader.folder)


def _check_packages(folder: RunFolder, experiment: Experiment, *, accept_platform: bool) -> None:
    """The packages that the user's code imports are part of its platform."""
    changes = changed_packages(folder.record, experiment.loader.packages)
    if changes and not accept_platform:
        raise InputError(
            f"Packages that your code imports have changed since {folder.path} began ({'; '.join(changes)}), so its "
            "results may not be this code's. Install those versions, start again with --fresh, or go on all the same "
            "with --accept-platform."
        )
    if changes and folder.is_writable:
        with folder.locked():
            record = folder.record
            record["platform_changes"].append(
                {"accepted": _now(), "changes": changes, "platform": latest_platform(record)}
            )
            folder.write_record({**record, "packages": surroundings()["packages"]})


def find_run(experiment: Experiment, out: Path | None) -> RunFolder | None:
    """Return the folder that holds this experiment: `out`, or else the default one. It makes nothing."""
    matcher = Matcher(experiment)
    default = _place_by_hash(matcher, experiment.checked.file.name)[0]
    folders = (placement.current(matcher.holds) for placement in [*map(Placement, filter(None, [out])), default])
    return next((folder for folder in folders if folder.exists() and matcher.holds(folder)), None)


def continue_run(folder: RunFolder, experiment: Experiment, platform: Platform, *, accept_platform: bool) -> None:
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
            if settings := experiment.identity.inferred_otherwise(Identity.of_folder(folder)):
                options = " ".join(f"--set {key}={format_value(value)}" for key, value in settings.items())
                raise InputError(
                    f"An earlier release trained {folder.path} with other defaults, and one run must not mix the two. "
                    f"To go on as it began, add {options}. Or start again with --fresh."
                )
            record["platform_changes"].append({"accepted": _now(), "changes": changes, "platform": platform})
        sweep = experiment.checked.sweep.model_dump(exclude_unset=True)
        outdated = [trial for number, trial in experiment.trials.items() if trial.config != folder.config(number)]
        for trial in outdated:
            folder.write_config(trial.number, trial.config)
        has_moved = record["config_folder"] != str(experiment.checked.file.folder)
        copies = {folder.code / name: content for name, content in experiment.identity.files.items()}
        is_edited = any(not path.is_file() or path.read_bytes() != content for path, content in copies.items())
        trials: list[TrialRecord] = [
            {**entry, **experiment.trial_record(entry["trial"])} if entry["trial"] in experiment.trials else entry
            for entry in record["trials"]
        ]
        if changes or outdated or has_moved or is_edited or (sweep, trials) != (record["sweep"], record["trials"]):
            inputs = _copy_inputs(folder, experiment)
            inputs["code"] = record["code"] | inputs["code"]
            folder.write_record({**record, **inputs, "sweep": sweep, "trials": trials})


def extend_run(
    folder: RunFolder, experiment: Experiment, points: Points, numbers: Iterable[int], warn: Warn, after: str = ""
) -> Experiment:
    """Return the experiment with these trials too, and record any of `points` that the folder lacks.

    `after` is a digest of the scores that TPE proposed those from.
    """
    longer = experiment.with_trials(points, [*numbers, *range(len(folder.trial_numbers) + 1, len(points) + 1)], warn)
    if len(points) > len(folder.trial_numbers):
        with folder.locked():  # another command may have recorded them meanwhile
            added = [_write_trial(folder, longer, n) for n in range(len(folder.trial_numbers) + 1, len(points) + 1)]
            if after:
                added = [{**entry, "after": after} for entry in added]
            folder.write_record({**folder.record, "trials": folder.record["trials"] + added})
    for number in sorted(longer.trials.keys() - experiment.trials.keys()):
        recorded, ours = folder.record["trials"][number - 1], longer.trial_record(number)
        if changes := differences({key: recorded.get(key) for key in ours}, ours):
            raise InputError(
                f"Trial {number} is not the one that {folder.path} has recorded ({'; '.join(changes)}). "
                "Restore what it reads, or search again with --fresh."
            )
    return longer


def note_as_imported(files: Mapping[str, Path]) -> None:
    """Count files among the user's code, by their names in code/, though nothing has imported them yet."""
    for name, path in files.items():
        user_code.imported.setdefault(path, name.removesuffix(".py").removesuffix("/__init__").replace("/", "."))


def _default_folder(name: str, digest: str) -> Path:
    return Path("runs", f"{name}-{digest[:8]}")


def _place_by_hash(matcher: Matcher, name: str) -> tuple[Placement, Matcher]:
    """A file that is read, or first imported in training, is not in its run's hash. Changed, it is in the next's."""
    experiment, digest = matcher.experiment, matcher.identity.hash
    while True:
        placement = Placement(_default_folder(name, digest))
        folder = placement.current(matcher.holds)
        if not folder.exists() or matcher.holds(folder):
            return placement, matcher
        late = late_files(folder, matcher.identity.files)
        if late:
            note_as_imported(late)
            matcher = Matcher(experiment, matcher.with_late_files(folder))
            digest = matcher.identity.hash
        elif matcher.changed_reads(folder):
            digest = key_hash([digest, todays_reads(folder, experiment.loader.folder, matcher.initial_weights)])
        else:
            return placement, matcher


def _news(matcher: Matcher, earlier: Sequence[RunFolder], platform: Platform) -> Iterator[str]:
    """Say why the `earlier` runs of a config, the newest first, are not the one to go on with."""
    with suppress(InputError, OSError):  # they may be damaged, or be deleted this moment
        older = [run for run in earlier if run.record["platform"]["numerics"] != platform["numerics"]]
        if same := next(filter(matcher.holds, older), None):
            yield (
                f"{same.path} holds this experiment, but an earlier release trained it, with other numerics. This run "
                f"starts anew. To go on with that one instead, add --out {same.path} --accept-platform."
            )
        elif earlier and (changes := matcher.changes_since(earlier[0])):
            yield f"This is a new experiment. Since {earlier[0].path}: {'; '.join(changes)}."
            if older:
                yield f"An earlier release trained {older[0].path}, with other numerics, so its folds are not reused."


def _create(
    folder: RunFolder,
    placement: Placement,
    matcher: Matcher,
    platform: Platform,
    *,
    fresh: bool,
) -> None:
    experiment, identity = matcher.experiment, matcher.identity
    trials = [_write_trial(folder, experiment, number) for number in experiment.trials]
    write_splits(folder.splits_file, experiment.splits)
    write_reads(folder, experiment.loader.folder, matcher.initial_weights)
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
            "experiment": identity.hash,
            "fresh": fresh,
            "fresh_of": placement.base.name if folder.path != placement.base else None,
            **_copy_inputs(folder, experiment),
            "sweep": experiment.checked.sweep.model_dump(exclude_unset=True),
            "fixed_epochs": identity.fixed_epochs,
            "trials": trials,
            "git": git,
            "platform": platform,
            "platform_changes": [],
            **surroundings(),
            "origin": folder.origin,
            "imports": sorted(experiment.loader.packages),
            "modules": {
                name: object_digest(value, weights=False)
                for name, value in experiment.loader.objects.items()
                if isinstance(value, nn.Module)
            },
        }
    )


def _write_trial(folder: RunFolder, experiment: Experiment, number: int) -> TrialRecord:
    """Write a trial's own files, and return its entry in the record."""
    folder.write_config(number, experiment.trials[number].config)
    warm = experiment.warm_weights.get(number)
    if warm and not folder.warm_start_file(warm.digest).exists():
        write_tensors(folder.warm_start_file(warm.digest), warm.tensors)
    return experiment.trial_record(number)


def _copy_inputs(folder: RunFolder, experiment: Experiment) -> Inputs:
    """Copy the config and the user's code as they were given, and return the record's entries for them."""
    checked = experiment.checked
    write_text(folder.path / "config.yaml", checked.file.text)
    for name, content in experiment.identity.files.items():
        write_bytes(folder.code / name, content)
    return {"config_folder": str(checked.file.folder), "overrides": dict(checked.overrides), "code": experiment.code}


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
    folds = [
        folder.fold(trial, fold)
        for trial in folder.trial_numbers
        for fold in folder.started_folds(trial, with_members=True)
    ]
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
    ours = folder.record_file.name, folder.decisions_file.name, data_digests.FILE, folder.warnings_file.name
    for name in (*ours, "git.diff", "summary.json"):
        (folder.path / name).unlink(missing_ok=True)
    for path in stale:
        shutil.rmtree(path, ignore_errors=True)


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")

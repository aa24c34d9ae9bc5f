"""Finds the folds that other runs have trained already."""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from parallel_trainer.data.folds import FoldId
from parallel_trainer.experiment.code import code_digest
from parallel_trainer.experiment.experiment import Experiment
from parallel_trainer.experiment.identity import Identity, late_files
from parallel_trainer.experiment.opening import note_as_imported
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.storage.files.tensors import frozen_files
from parallel_trainer.storage.fold.checkpoint import Checkpoints, epoch_reached
from parallel_trainer.storage.fold.copies import FoldCopy, MetricChange
from parallel_trainer.storage.fold.folder import StepLog, damaged_files, is_of
from parallel_trainer.storage.results.folds import result_folder, stored_result
from parallel_trainer.storage.run.code import copy_late_imports
from parallel_trainer.storage.run.folder import RunFolder, runs_in
from parallel_trainer.storage.run.provenance import changed_packages
from parallel_trainer.storage.run.reads import changed_reads, note_as_read
from parallel_trainer.storage.run.record import differences
from parallel_trainer.support import user_code
from parallel_trainer.support.errors import InputError

# Another run's folder may be damaged, half deleted, or from a later version. It is then simply not used.
_UNUSABLE = (InputError, OSError, LookupError, TypeError, ValueError)


class _Match(NamedTuple):
    run: RunFolder
    identity: Identity
    trial: int


class Sources:
    """The runs that a command may take folds from."""

    def __init__(
        self, request: TrainRequest, experiment: Experiment, folder: RunFolder, platform: dict[str, str]
    ) -> None:
        self._experiment, self._folder, self._platform = experiment, folder, platform
        self._initial_weights = experiment.initial_weights()
        self._by_key: dict[str, list[_Match]] = {}
        self._our_keys: dict[int, str] = {}
        self._late: dict[Path, dict[str, Path]] = {}
        self._used: set[Path] = set()
        self._reasons: dict[Path, str] = {}
        self.rejected: set[str] = set()
        """Runs whose folds did not give their recorded results here."""
        is_check = request.out is not None or request.fresh or request.debug or folder.record["fresh"]
        places = request.reuse if is_check else [*request.reuse, folder.path.parent]
        runs = [run for place in places for run in runs_in(place)]
        others = {run.path.resolve(): run for run in reversed(runs) if run.path.resolve() != folder.path.resolve()}
        for run in sorted(others.values(), key=lambda run: run.path):
            try:
                self._reasons[run.path] = self._why_not(run) or self._add(run)
            except _UNUSABLE as error:
                self._reasons[run.path] = f"it cannot be read ({error})"

    @functools.cached_property
    def _ours(self) -> Identity:
        return Identity.of_folder(self._folder, late_code=False)

    def why_nothing_from(self, place: Path) -> str:
        reasons = [self._reasons[run.path] for run in runs_in(place) if run.path in self._reasons]
        return reasons[-1] if reasons else "it holds no other run"

    def copy_of(self, trial: int, fold: FoldId) -> FoldCopy | None:
        """Return the furthest that any run has taken this fold, without going past its epochs."""
        if not self._by_key:
            return None
        if trial not in self._our_keys:
            self._our_keys[trial] = json.dumps(self._ours.trial_key(trial), sort_keys=True)
        copies = self._copies(self._by_key.get(self._our_keys[trial], []), trial, fold)
        best = None
        for copy in copies:
            best = copy if best is None or _progress(copy) > _progress(best) else best
            if copy.result and copy.checkpoint:
                break
        if best is not None and best.run not in self._used:
            self._used.add(best.run)
            note_as_read(RunFolder(best.run), self._experiment.loader.folder)
            note_as_imported(self._late[best.run])
            copy_late_imports(self._folder)
        return best

    def _why_not(self, run: RunFolder) -> str | None:
        record = run.record
        if changes := differences(record["platform"], self._platform):
            return f"its platform is another ({'; '.join(changes)})"
        if record["platform_changes"]:
            return "its platform changed on the way"
        if changes := changed_packages(record, self._experiment.loader.packages):
            return f"packages have changed ({'; '.join(changes)})"
        if changes := changed_reads(run, self._experiment.loader.folder, self._initial_weights):
            return "; ".join(changes)
        late = late_files(run, record["code"])
        for name, path in late.items():
            if code_digest(user_code.content(path)) != code_digest((run.code / name).read_bytes()):
                return f"the code in {name} changed"
        self._late[run.path] = late
        return None

    def _add(self, run: RunFolder) -> str:
        """Note a run's trials by their keys. Returns the likeliest reason, should none of its folds be used."""
        data = {trial.source.description.digest for trial in self._experiment.trials.values()}
        if not self._experiment.checked.sweep.tpe and data.isdisjoint(t["data"] for t in run.record["trials"]):
            return "the data's values changed"
        theirs, ours = Identity.of_folder(run, late_code=False), self._ours.trial_key(1)
        keys = {number: theirs.trial_key(number) for number in run.trial_numbers}
        for number, key in keys.items():
            self._by_key.setdefault(json.dumps(key, sort_keys=True), []).append(_Match(run, theirs, number))
        nearest = min((differences(key, ours) for key in keys.values()), key=len)
        return "; ".join(nearest) or "its folds have other rows or more epochs, or are not trained"

    def _copies(self, matches: Sequence[_Match], trial: int, fold: FoldId) -> Iterator[FoldCopy]:
        for match in matches:
            if str(match.run.path) not in self.rejected and match.identity.rows(match.trial, fold) == self._ours.rows(
                trial, fold
            ):
                with suppress(*_UNUSABLE):
                    if copy := self._copy(match, trial, fold):
                        yield copy

    def _copy(self, match: _Match, trial: int, fold: FoldId) -> FoldCopy | None:
        run, config = match.run, self._ours.config(trial)
        folder, epochs, wanted = run.fold(match.trial, fold), config.train.epochs, config.checkpoint
        had = match.identity.config(match.trial).checkpoint
        if wanted.snapshot_every and (wanted.snapshot_every, wanted.keep_last) != (had.snapshot_every, had.keep_last):
            return None
        every_steps = config.logging.every_steps
        if every_steps not in (None, match.identity.config(match.trial).logging.every_steps):
            return None
        if not folder.path.exists() or is_of(folder, run.record["experiment"]) is False:
            return None
        old, new = match.identity.metric_keys(match.trial), self._ours.metric_keys(trial)
        change = MetricChange([t for t in new if new[t] != old.get(t)], [t for t in old if old[t] != new.get(t)])
        ended, saved = result_folder(run, match.trial, fold, epochs), Checkpoints(folder.path).peek()
        is_finished = stored_result(run, match.trial, fold, epochs).status == "finished" and not damaged_files(ended)
        if saved and (epoch_reached(saved[1]) > epochs or (saved[1]["scores"] and old != new)):
            saved = None
        history = ended.history() if is_finished else saved[1]["history"] if saved else None
        if history is None:
            return None
        if saved and len(saved[1]["history"]) != len(history):
            saved = None
        history = list(map(change.applied_to, history))
        ranking = config.metric_of(config.evaluation.rank_by or "loss")
        if self._experiment.checked.sweep.is_adaptive and any(ranking in line.get("absent", ()) for line in history):
            return None
        files = [(path, path.name) for path in (ended.weights, ended.best_weights) if is_finished and path.exists()]
        if config.fit and is_finished:  # there is no model to predict again with
            if _test_rows(match.identity, match.trial) != _test_rows(self._ours, trial):
                return None
            own = [ended.predictions, ended.test_predictions, ended.output_file, *sorted(ended.users_files.rglob("*"))]
            files += [(path, str(path.relative_to(ended.path))) for path in own if path.is_file()]
        snapshots = [folder.snapshot(e) for e in folder.snapshot_epochs() if wanted.snapshot_every and e <= epochs]
        files += [(path, str(path.relative_to(folder.path))) for path in snapshots]
        result = ended.result() if is_finished else None
        if result:
            result["metrics"] = change.unchanged(result["metrics"] or {})
        frozen = {own for path, _ in files if path == ended.weights or path in snapshots for own in frozen_files(path)}
        if files and (bool(frozen) > wanted.frozen_once or had.frozen_once < wanted.frozen_once):
            return None
        steps = [line for line in StepLog(folder.steps_file).lines() if every_steps and line["epoch"] <= epochs]
        return FoldCopy(run.path, files, history, result, saved, steps, frozen)


def _test_rows(identity: Identity, trial: int) -> tuple[str | None, bytes]:
    return identity.trial(trial)["test_data"], identity.splits.test.tobytes()


def _progress(copy: FoldCopy) -> tuple[bool, int, int]:
    return copy.result is not None, len(copy.history), copy.checkpoint[1]["batch"] if copy.checkpoint else -1

"""Tells whether a run folder holds this experiment, also if it imported code late or an earlier release began it."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from parallel_trainer.config.schema import Model
from parallel_trainer.experiment.corrections import corrections
from parallel_trainer.experiment.experiment import Experiment
from parallel_trainer.experiment.identity import identity_of, unhashed_identity
from parallel_trainer.storage.run.code import code_files, digest_entry, recorded_identity
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.record import differences
from parallel_trainer.support import user_code

Identity = dict[str, Any]

_FLIPPED = "let a oneDNN fault decide this model's memory format, and could corrupt its gradients"
_UNCOUNTED = "did not record the files that your code imports inside functions, so it cannot tell if they have changed"


def late_files(folder: RunFolder, identity: Identity) -> dict[str, Path]:
    """Return where the folder's code that `identity` does not cover lies now, by its name in code/."""
    found = {}
    for name, entry in code_files(folder).items():
        if identity.keys().isdisjoint(digest_entry(name, b"")):
            places = [*(Path(root or ".", name) for root in sys.path), Path(entry["from"]), folder.code / name]
            found[name] = next((path.resolve() for path in places if path.is_file()), folder.code / name)
    return found


def note_as_imported(files: dict[str, Path]) -> None:
    """Count files among the user's code, by their names in code/, though nothing has imported them yet."""
    for name, path in files.items():
        user_code.imported.setdefault(path, name.removesuffix(".py").removesuffix("/__init__").replace("/", "."))


def adopt_inferred(experiment: Experiment, folder: RunFolder, number: int) -> None:
    for key in Model.inferred:  # this time its rehearsal may have failed
        if getattr(experiment.trials[number].config.model, key) is None and (
            earlier := getattr(folder.config(number).model, key)
        ):
            experiment.update(number, "model", **{key: earlier})


class Matcher:
    def __init__(self, experiment: Experiment) -> None:
        self.identity = identity_of(experiment)
        self.unhashed = unhashed_identity(experiment)
        self._experiment = experiment
        self._as_released: list[tuple[Identity, Experiment, list[str]]] = []
        uncounted = [_UNCOUNTED] * bool(experiment.loader.lazy_modules)
        if uncounted:
            self._as_released.append((identity_of(experiment, lazy_imports=False), experiment, uncounted))
        if experiment.meets_onednn_fault:
            flipped = replace(experiment, trials=dict(experiment.trials))
            for number in experiment.meets_onednn_fault:
                flipped.update(number, "train", channels_last=not experiment.trials[number].config.train.channels_last)
            self._as_released.append((identity_of(flipped, lazy_imports=False), flipped, [_FLIPPED, *uncounted]))

    @property
    def released_identities(self) -> list[Identity]:
        """Those that an earlier release gave this experiment, where they are not today's."""
        return [identity for identity, _, _ in self._as_released]

    @property
    def release_was_right(self) -> bool:
        """Whether a folder without a revision has today's results for this experiment, and records all its code."""
        return not self._as_released and not corrections(self._experiment)

    def holds(self, folder: RunFolder) -> bool:
        return self._match(folder) is not None

    def changes_since(self, folder: RunFolder, identity: Identity) -> list[str]:
        return differences(recorded_identity(folder), self.completed(folder, identity))

    def completed(self, folder: RunFolder, identity: Identity) -> Identity:
        """Add today's value of all that the folder records outside its hash."""
        for name, path in late_files(folder, identity).items():
            identity = identity | (digest_entry(name, user_code.content(path)) if path.is_file() else {})
        return identity | {
            key: value for key, value in self.unhashed.items() if key in folder.record.get("unhashed", {})
        }

    def adopt(self, folder: RunFolder) -> list[str]:
        """Take on the splits and choices of a folder that `holds` the experiment. Returns any warning about it."""
        match = self._match(folder)
        assert match is not None
        self._experiment.trials.update(match[0].trials)
        self._experiment.splits = folder.splits()  # scikit-learn's splitters change between its releases
        for number in self._experiment.trials:
            adopt_inferred(self._experiment, folder, number)
        if "revision" in folder.record or not (faults := [*match[1], *corrections(self._experiment)]):
            return []
        return [
            f"This run was begun by an earlier release, which {'; and '.join(faults)}. What was trained then stays as "
            "it is. Train again with --fresh; docs/upgrading.md lists the corrections."
        ]

    def _match(self, folder: RunFolder) -> tuple[Experiment, list[str]] | None:
        ways = [(self.identity, self._experiment, []), *([] if "revision" in folder.record else self._as_released)]
        return next(
            ((found, faults) for identity, found, faults in ways if not self.changes_since(folder, identity)), None
        )

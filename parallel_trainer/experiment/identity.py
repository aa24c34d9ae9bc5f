"""What makes two commands the same experiment.

An identity is a flat mapping. Settings at their defaults are left out of it, so that a later version can add a
setting without changing the hash of the folders of this one.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from parallel_trainer.config.data import Data
from parallel_trainer.config.keys import flatten
from parallel_trainer.config.schema import Model
from parallel_trainer.config.sections import is_object
from parallel_trainer.config.sequences import Sequences
from parallel_trainer.data.source import values_digest
from parallel_trainer.experiment.experiment import Experiment
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.storage.run.code import copy_name, digest_entry
from parallel_trainer.storage.run.record import DIGEST, FRAMES, TEST_FRAMES
from parallel_trainer.support import user_code
from parallel_trainer.training.fold.resolving import default_arguments
from parallel_trainer.training.fold.trial import Trial

# Where things lie and what they are called, and settings that cannot move a bit.
LEFT_OUT: dict[str, Any] = {
    "data": Data.outside_the_experiment,
    "split": {"path", "column", "ordered"},  # these count by the folds that they give
    "warm_start": {"path", "trial"},
    "strategy": True,  # it counts by the settings that it stands for
    "sequences": Sequences.files,
    "checkpoint": True,
    "workers": True,
    "logging": True,
    "callbacks": True,
}


def identity_of(experiment: Experiment, *, lazy_imports: bool = True) -> dict[str, Any]:
    """A key on which the trials differ holds a list, with an entry for each."""
    trials, sweep = experiment.first_trials, experiment.checked.sweep
    with_epochs = sweep.is_adaptive or len({trial.config.train.epochs for trial in trials}) > 1
    digests: dict[str, str] = {}
    each = [_trial_identity(experiment, trial, with_epochs, digests) for trial in trials]
    identity: dict[str, Any] = {"trials": len(each)}
    if sweep.pruning:
        identity |= flatten(sweep.pruning.model_dump(), "pruning")
    if sweep.tpe:  # more trials only add waves
        identity |= flatten(sweep.tpe.model_dump(exclude={"trials"}, exclude_none=True), "search")
    for key in {key for trial in each for key in trial}:
        values = [trial.get(key) for trial in each]
        identity[key] = values[0] if all(value == values[0] for value in values) else {"by trial": values}
    for path, name in experiment.loader.user_modules.items():
        for key, digest in digest_entry(f"{name.replace('.', '/')}.py", user_code.content(path)).items():
            identity[key] = identity.get(key, "") + digest
    for path, name in experiment.loader.lazy_modules.items() if lazy_imports else ():
        identity = digest_entry(copy_name(path, name), user_code.content(path)) | identity
    if experiment.trials[1].config.split.kind == "given":
        sides = [side for rows in experiment.splits.folds.values() for side in (rows.train, rows.held_out)]
        identity[f"{DIGEST}the given folds"] = values_digest(*sides)
    return json.loads(json.dumps(identity, sort_keys=True))


def experiment_hash(identity: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def _trial_identity(experiment: Experiment, trial: Trial, with_epochs: bool, digests: dict[str, str]) -> dict[str, Any]:
    config, loader = trial.config, experiment.loader
    settings = config.model_dump(exclude=LEFT_OUT, exclude_defaults=True)
    settings["metrics"] = {str(index): metric for index, metric in enumerate(settings.get("metrics", []))}
    found = flatten(settings)
    # Parts go by their file's name, so those within lists get keys of their own.
    found |= flatten({f"phases.{at}": phase for at, phase in enumerate(found.pop("phases", []))})
    for at, rule in enumerate(found.get("layers", [])):
        found |= flatten({f"layers.{at}.optimizer": rule.pop("optimizer")} if "optimizer" in rule else {})
    found.pop("train.epochs", None)
    for key in Model.inferred:  # what was inferred follows from the code
        if getattr(experiment.checked.trials[trial.number - 1].model, key) is None:
            found.pop(f"model.{key}", None)
    if not config.train.channels_last:
        found.pop("train.channels_last", None)
    if with_epochs or config.depends_on_length:
        found["train.epochs"] = config.train.epochs
    for key, part in config.parts():
        found[f"{key}.name"] = PurePath(part.name).name
        for name, default in default_arguments(part, loader, key).items():
            if found.get(f"{key}.args.{name}", default) == default:
                found.pop(f"{key}.args.{name}", None)
        if is_object(part.name) and key not in ("data.dataset", "data.validation"):  # a Dataset goes by its items
            if part.name not in digests:
                digests[part.name] = object_digest(loader.objects[part.name])
            found[f"{DIGEST}the object given as {key}"] = digests[part.name]
    found["data.input_types"] = list(config.data.input_types.values())
    found[f"{DIGEST}the data's values"] = trial.source.description.digest
    if trial.test_source is not None:
        del found["split.test"]
        found[f"{DIGEST}the test data's values"] = trial.test_source.description.digest
    if trial.number in experiment.warm_weights:
        found[f"{DIGEST}the warm start's weights"] = experiment.warm_weights[trial.number].digest
    return found


def unhashed_identity(experiment: Experiment) -> dict[str, Any]:
    """Return the rest of an identity. A folder records it outside its hash, which the first release made without."""
    trials = experiment.first_trials
    found: dict[str, list[str | None]] = {
        FRAMES: [trial.source.description.stored_digest for trial in trials],
        TEST_FRAMES: [t.test_source.description.stored_digest if t.test_source else None for t in trials],
    }
    return {key: digests for key, digests in found.items() if any(digests)}

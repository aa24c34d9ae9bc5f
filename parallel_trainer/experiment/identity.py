"""What makes two folds the same fold, and two commands the same experiment.

A fold's key is all that can change its bits: the settings that declare so, its rows, and digests of its data and code.
A run's key is the keys of its folds with how they are scored and searched. Its hash names the run folder.

Keys are flat mappings, so that a difference can be named. They are derived, in the same way from an experiment and from
a run folder, and are never stored.
"""

import functools
import hashlib
import json
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parallel_trainer.config.effects import Effect, with_effect
from parallel_trainer.config.keys import flatten
from parallel_trainer.config.schema import Config
from parallel_trainer.config.trials import Sweep
from parallel_trainer.data.folds import FoldId, Splits
from parallel_trainer.data.source import values_digest
from parallel_trainer.experiment.code import Code
from parallel_trainer.storage.run.code import code_files, read_copy
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.record import DIGEST, TrialRecord, differences
from parallel_trainer.support.nested import leaves

Key = dict[str, Any]

CODE = f"{DIGEST}the code in "
OBJECT = f"{DIGEST}the object given as "
DATA = f"{DIGEST}the data's values"
ROWS = f"{DIGEST}the folds' rows"

_FRAMES = f"{DIGEST}the items or frames", f"{DIGEST}the test frames"
_HOW_ROWS_ARE_CUT = {"kind", "stratify", "gap", "ordered", "time", "group_duplicates"}
_WHEN_UNSET = {  # in a folder
    "model.returns": "logits",
    "model.class_axis": 1,
    "train.channels_last": False,
    "train.batch_norm": "shard",
}

INFERRED = frozenset(
    {"train.shard_size", "train.batch_norm", "train.channels_last", "evaluation.shard_size"}
    | {"loss.whole_batch", "loss.max_rows"}
)
"""The settings that each release chooses by its own rules, where a config leaves them open."""


@dataclass(frozen=True)
class Identity:
    config: Callable[[int], Config]  # of a trial, resolved
    trial: Callable[[int], TrialRecord]
    sweep: Sweep
    first_trials: range  # that the config alone decides. TPE proposes more
    splits: Splits
    files: Mapping[str, bytes]  # the user's code, by its names in code/
    named: Mapping[str, str]  # those names, for the paths in the config

    @classmethod
    def of_folder(cls, run: RunFolder, *, late_code: bool = True) -> "Identity":
        """`late_code` counts the files that were first imported during training."""
        code, sweep = code_files(run) if late_code else run.record["code"], Sweep.model_validate(run.record["sweep"])
        return cls(
            functools.cache(run.config),
            lambda number: run.record["trials"][number - 1],
            sweep,
            range(1, 1 + (sweep.grid_size if sweep.tpe else len(run.trial_numbers))),
            run.splits(),
            {name: read_copy(run, name) for name in code},
            {given: name for name, entry in code.items() for given in entry["named"]},
        )

    def with_files(self, files: Mapping[str, bytes]) -> "Identity":
        return replace(self, files={**self.files, **files}) if files else self

    def trial_key(self, number: int) -> Key:
        """Return what the folds of a trial have in common. With `rows`, it is a fold's key."""
        config = self.config(number)
        parts = [part.name for key, part in config.parts() if not key.startswith("metrics.")]
        key = self._bits(number) | self._code_key(parts)
        if title := config.metric_of(config.evaluation.monitor):
            key[f"{DIGEST}the metric that evaluation.monitor names"] = self.metric_keys(number)[title]
        return key

    def rows(self, number: int, fold: FoldId) -> str | None:
        if fold not in self.splits.folds or self.config(number).split.inner or not len(self.splits.folds[fold].inner):
            return self._rows.get(fold)
        own = self.splits.rows(fold, with_inner=False)
        return values_digest(own.train, own.held_out, own.inner)

    def metric_keys(self, number: int) -> dict[str, str]:
        """Return what decides each metric's values, by its title."""
        keys = {}
        for index, metric in enumerate(self.config(number).metrics or []):
            name = self.trial(number)["objects"].get(f"metrics.{index}") or self._code.name_of(metric.name)
            key = metric.model_dump() | {"name": name} | self._code_key([metric.name])
            keys[metric.title] = json.dumps(key, sort_keys=True)
        return keys

    @functools.cached_property
    def fixed_epochs(self) -> bool:
        """Whether other `train.epochs` make another experiment. Otherwise a run can simply be trained further."""
        configs = list(map(self.config, self.first_trials))
        is_varied = len({config.train.epochs for config in configs}) > 1
        return self.sweep.is_adaptive or is_varied or any(config.depends_on_length for config in configs)

    @functools.cached_property
    def run_key(self) -> Key:
        """A value on which the trials differ is a list, with an entry for each."""
        each = [self._bits(number) | self._scoring(number) for number in self.first_trials]
        key: Key = {"trials": len(each)}
        for name in {name for own in each for name in own}:
            values = [own.get(name) for own in each]
            key[name] = values[0] if all(value == values[0] for value in values) else {"by trial": values}
        if self.sweep.pruning:
            key |= flatten(self.sweep.pruning.model_dump(), "pruning")
        if self.sweep.tpe:  # more trials only add waves
            key |= flatten(self.sweep.tpe.model_dump(exclude={"trials"}, exclude_none=True), "search")
        key |= {CODE + name: digest for name, digest in self._code.digests.items()}
        key[ROWS] = key_hash(
            {str(fold): rows for fold, rows in self._rows.items()} | {"": values_digest(self.splits.test)}
        )
        return json.loads(json.dumps(key, sort_keys=True))

    @functools.cached_property
    def hash(self) -> str:
        return key_hash(self.run_key)

    @property
    def description(self) -> Key:
        """The run's key, with the settings that gave its rows, which say more to a reader than their digest."""
        split = self.config(1).split
        paths = {"path", "column", "test"} if isinstance(split.test, str) else {"path", "column"}
        return self.run_key | flatten(split.model_dump(exclude=paths, exclude_defaults=True), "split")

    def changes_since(self, old: "Identity", ignored: Collection[str] = ()) -> list[str]:
        """Return nothing if both are the same experiment."""
        unknown = {key: self.run_key[key] for key in _FRAMES if key in self.run_key}  # to older folders
        blank = dict.fromkeys(ignored)
        if not differences(unknown | old.run_key | blank, self.run_key | blank):
            return []
        return differences(unknown | old.description | blank, self.description | blank)

    def inferred_otherwise(self, old: "Identity") -> Key:
        """Return the old values of the `INFERRED` settings that differ, where a config can state them."""
        values = _WHEN_UNSET | flatten(old.config(1).model_dump(exclude_none=True))
        keys = sorted(INFERRED & values.keys())
        return {key: values[key] for key in keys if old.run_key.get(key) != self.run_key.get(key)}

    def _bits(self, number: int) -> Key:
        config, trial = self.config(number), self.trial(number)
        key = self._settings(number, Effect.BITS)
        key = {name: value for name, value in key.items() if (name, value) not in _WHEN_UNSET.items()}
        key["data.input_types"] = list(config.data.input_types.values())  # without the names of the arrays
        key.pop("train.epochs", None)
        if config.train.portable and not config.fit:
            key.pop("train.math_threads", None)
        if config.depends_on_length:
            key["train.epochs"] = config.train.epochs
        if config.fit:  # which may cut its training rows again
            key |= flatten(config.split.model_dump(include=_HOW_ROWS_ARE_CUT, exclude_defaults=True), "split")
        digests = {"the data's values": trial["data"], "the items or frames": trial["frames"]}
        return key | _digests(digests | {"the warm start's weights": trial["warm_start"]})

    def _scoring(self, number: int) -> Key:
        key, trial = self._settings(number, Effect.SCORING), self.trial(number)
        if self.fixed_epochs:
            key["train.epochs"] = self.config(number).train.epochs
        return key | _digests({"the test data's values": trial["test_data"], "the test frames": trial["test_frames"]})

    def _settings(self, number: int, effect: Effect) -> Key:
        """A part goes by its file's name in code/, and a Python object by its digest."""
        config, objects = self.config(number), self.trial(number)["objects"]
        key = with_effect(config, effect)
        for name, part in config.parts():
            if f"{name}.name" in key:
                key[f"{name}.name"] = self._code.name_of(part.name)
                if name in objects:
                    key[OBJECT + name] = objects[name]
                for argument, value in part.args.items():
                    if part.is_built_in and isinstance(value, float) and value.is_integer():  # 0.0 is 0 to them
                        key[f"{name}.args.{argument}"] = int(value)
        return key

    def _code_key(self, parts: list[str]) -> Key:
        return {CODE + name: digest for name, digest in self._code.digests_for(parts, self._all_parts).items()}

    @functools.cached_property
    def _code(self) -> Code:
        return Code(self.files, self.named)

    @functools.cached_property
    def _all_parts(self) -> set[str]:
        """The names of the parts that any trial has, or that TPE may choose."""
        names = {part.name for number in self.first_trials for _, part in self.config(number).parts()}
        return names | {value for _, value in leaves(self.sweep.extreme_points()) if isinstance(value, str)}

    @functools.cached_property
    def _rows(self) -> dict[FoldId, str]:
        return {fold: values_digest(rows.train, rows.held_out, rows.inner) for fold, rows in self.splits.folds.items()}


def late_files(run: RunFolder, known: Collection[str]) -> dict[str, Path]:
    """Return where a run's code that is not among the `known` names lies now, or else its copy."""
    found = {}
    for name, entry in code_files(run).items():
        if name not in known:
            places = [*(Path(root or ".", name) for root in sys.path), Path(entry["from"])]
            found[name] = next((path.resolve() for path in places if path.is_file()), run.code / name)
    return found


def _digests(named: Mapping[str, str | None]) -> Key:
    return {DIGEST + name: digest for name, digest in named.items() if digest}


def key_hash(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()

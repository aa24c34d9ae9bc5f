"""run.json: what a run records of its experiment and its surroundings, and how two such records differ."""

import json
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from parallel_trainer.config.keys import format_value

FORMAT = 2

DIGEST = "digest of "
"""Begins the names, in a key, of the values that are hashes."""


Platform = dict[str, str]


class TrialRecord(TypedDict):
    """A trial's settings from `grid` and `search`, and a digest of each thing that its config only names."""

    trial: int
    settings: dict[str, Any]
    data: str
    frames: str | None  # of sequences or a Dataset, whose `data` covers only a sample of them
    test_data: str | None
    test_frames: str | None
    warm_start: str | None  # also the name of its file in warm-start/
    objects: dict[str, str]  # that were given to the Python API, by their config key
    after: NotRequired[str]  # the scores that TPE proposed it from


CodeFile = TypedDict("CodeFile", {"from": str, "named": list[str]})
"""A file of code/: the path that it came from, and the names that the config gives it."""


class PlatformChange(TypedDict):
    accepted: str  # when
    changes: list[str]
    platform: Platform


class GitState(TypedDict):
    commit: str
    status: str


class Inputs(TypedDict):
    """Where the config and the code lie, which may change from one command to the next."""

    config_folder: str
    overrides: dict[str, Any]
    code: dict[str, CodeFile]  # by its name in code/


class Surroundings(TypedDict):
    """What is worth knowing later, but does not have to match for a resume."""

    python: str
    system: str
    packages: dict[str, str]


class RunRecord(Inputs, Surroundings):
    format: int
    version: str
    number: int
    name: str
    created: str
    experiment: str  # the hash of its key when the folder was made
    fresh: bool  # --fresh made it, so it takes no folds from the folders beside it
    fresh_of: str | None  # the folder beside which --fresh made this one
    sweep: dict[str, Any]  # the config's `grid`, `search` and `pruning`
    fixed_epochs: bool  # whether other `train.epochs` would be another experiment
    trials: list[TrialRecord]
    git: GitState | None
    platform: Platform  # that the run began on
    platform_changes: list[PlatformChange]
    origin: NotRequired[list[int] | None]  # by which the folder that was trained is told from any copy of it
    imports: list[str]  # the top-level names that the user's code imports
    modules: dict[str, str]  # for each `nn.Module` given to the API, a digest that leaves its weights out


def latest_platform(record: RunRecord) -> Platform:
    return record["platform_changes"][-1]["platform"] if record["platform_changes"] else record["platform"]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each key whose value differs."""

    def value(mapping: Mapping[str, Any], key: str) -> str:
        return format_value(mapping[key])[:80] if key in mapping else "the default"

    return [
        f"{key.removeprefix(DIGEST)} changed"
        if key.startswith(DIGEST)
        else f"{key}: {value(old, key)} → {value(new, key)}"
        for key in sorted({*old, *new})
        if json.dumps(old.get(key)) != json.dumps(new.get(key))
    ]

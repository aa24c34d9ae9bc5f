"""run.json: what a run records of its experiment and its surroundings, and how two such records differ."""

import json
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from parallel_trainer.config.keys import format_value

DIGEST = "digest of "
"""Begins the keys of an identity whose values are hashes."""

REVISION = 1
"""Rises with each release that corrects a result. A folder with none is from before the first."""

FRAMES, TEST_FRAMES = f"{DIGEST}the frames", f"{DIGEST}the test frames"

Platform = dict[str, str]


class TrialRecord(TypedDict):
    trial: int
    settings: dict[str, Any]  # from `grid` and `search`
    data: str  # a digest of its values
    warm_start: str | None  # the name of its file in warm-start/
    frames: NotRequired[str | None]  # a digest of all frames
    after: NotRequired[str]  # a digest of the scores that TPE proposed it from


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
    experiment: str  # the hash of `identity`
    fresh_of: str | None  # the folder beside which --fresh made this one
    identity: dict[str, Any]
    trials: list[TrialRecord]
    git: GitState | None
    platform: Platform  # that the run began on
    platform_changes: list[PlatformChange]
    revision: NotRequired[int]  # see REVISION
    unhashed: NotRequired[dict[str, Any]]  # more of the identity, which the hash leaves out
    imports: NotRequired[list[str]]  # the top-level names that the user's code imports
    sweep: NotRequired[dict[str, Any]]  # the config's `grid`, `search` and `pruning`
    fresh: NotRequired[bool]  # --fresh made it, so it takes no folds from the folders beside it
    modules: NotRequired[dict[str, str]]  # for each `nn.Module` given to the API, a digest that leaves its weights out


def latest_platform(record: RunRecord) -> Platform:
    return record["platform_changes"][-1]["platform"] if record["platform_changes"] else record["platform"]


def frames_digest(record: RunRecord, trial: int) -> str | None:
    listed = record.get("unhashed", {}).get(FRAMES, [])
    return listed[trial - 1] if trial <= len(listed) else record["trials"][trial - 1].get("frames")


def object_digest_of(record: RunRecord, trial: int, key: str) -> str | None:
    """Return the digest of the Python object that a trial was given as a part."""
    digest = record["identity"].get(f"{DIGEST}the object given as {key}")
    # Only a grid varies objects, and each of TPE's draws goes through the grid in the same order.
    return digest["by trial"][(trial - 1) % len(digest["by trial"])] if isinstance(digest, dict) else digest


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

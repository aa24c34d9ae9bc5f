"""Brings what an older run folder holds up to today's format, in memory. Nothing else in storage knows of older ones.

Each function takes a file's content as it was read, and fills in what the release that wrote it left out.
"""

from collections.abc import Mapping
from typing import Any

Content = Mapping[str, Any]


def preprocessing(content: Content) -> dict[str, Any]:
    """preprocessing.json, from before targets were scaled and a table's conventions were kept."""
    return {"target_scaling": None, "table": {}, **content}


def progress(content: Content) -> dict[str, Any]:
    """A checkpoint's plain data, from before a batch had phases, and with one entry under its earlier name."""
    return {"phase": 0} | {name.replace("batch_figures", "batch_values"): value for name, value in content.items()}


def result_files(content: Content) -> dict[str, str | None]:
    """Return the checksums of the files that a finished fold's result.json speaks for; None where it noted none."""
    if "files" in content:
        return dict(content["files"])
    names = ["weights.safetensors", "preprocessing.json"]
    if content.get("metrics") is not None:
        names.append("predictions.h5")
    if content.get("test_metrics") is not None:
        names.append("test-predictions.h5")
    return dict.fromkeys(names)


def record(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json in today's format. The file changes only if the run is trained further."""
    return _record_from_format_1(content) if content["format"] == 1 else content


def _record_from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held the digests in an `identity` of all trials, and the numerics revision beside the platform."""
    new = {"fresh": False, "fresh_of": None, "sweep": {}, "imports": [], "modules": {}, **old, "format": 2}
    identity, unhashed = new.pop("identity"), new.pop("unhashed", {})
    numerics = {"numerics": str(new.pop("revision", 0))}

    def of_trial(value: Any, index: int) -> Any:
        """Only a grid varies these, and each of TPE's draws goes through the grid in the same order."""
        each = value["by trial"] if isinstance(value, dict) else value if isinstance(value, list) else [value]
        return each[index % len(each)]

    given_as = "digest of the object given as "
    objects = {key.removeprefix(given_as): value for key, value in identity.items() if key.startswith(given_as)}
    new["trials"] = [
        {
            "frames": of_trial(unhashed.get("digest of the frames"), index),
            "test_data": of_trial(identity.get("digest of the test data's values"), index),
            "test_frames": of_trial(unhashed.get("digest of the test frames"), index),
            "objects": {key: digest for key, value in objects.items() if (digest := of_trial(value, index))},
            **trial,
        }
        for index, trial in enumerate(old["trials"])
    ]
    new["fixed_epochs"] = "train.epochs" in identity
    new["platform"] = old["platform"] | numerics
    new["platform_changes"] = [own | {"platform": own["platform"] | numerics} for own in old["platform_changes"]]
    return new

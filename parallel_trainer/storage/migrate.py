"""Reads what earlier releases wrote as if this one had."""

from typing import Any


def migrated_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json in today's format. The file changes only if the run is trained further."""
    return _record_from_format_1(record) if record["format"] == 1 else record


def _record_from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held the digests in an `identity` of all trials, and the numerics revision beside the platform."""
    record = {"fresh": False, "sweep": {}, "imports": [], "modules": {}, **old, "format": 2}
    identity, unhashed = record.pop("identity"), record.pop("unhashed", {})
    numerics = {"numerics": str(record.pop("revision", 0))}

    def of_trial(value: Any, index: int) -> Any:
        """Only a grid varies these, and each of TPE's draws goes through the grid in the same order."""
        each = value["by trial"] if isinstance(value, dict) else value if isinstance(value, list) else [value]
        return each[index % len(each)]

    given_as = "digest of the object given as "
    objects = {key.removeprefix(given_as): value for key, value in identity.items() if key.startswith(given_as)}
    record["trials"] = [
        {
            "frames": of_trial(unhashed.get("digest of the frames"), index),
            "test_data": of_trial(identity.get("digest of the test data's values"), index),
            "test_frames": of_trial(unhashed.get("digest of the test frames"), index),
            "objects": {key: digest for key, value in objects.items() if (digest := of_trial(value, index))},
            **trial,
        }
        for index, trial in enumerate(old["trials"])
    ]
    record["fixed_epochs"] = "train.epochs" in identity
    record["platform"] = old["platform"] | numerics
    record["platform_changes"] = [own | {"platform": own["platform"] | numerics} for own in old["platform_changes"]]
    return record

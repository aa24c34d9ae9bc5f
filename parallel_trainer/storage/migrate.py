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
    """A checkpoint's plain data, from before a batch had phases."""
    return {"phase": 0, **content}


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

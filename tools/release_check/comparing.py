"""What counts as the same: all that the release gave is still given, with the same value. Today may add to it."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from parallel_trainer.support.nested import map_leaves
from tests.support.lab import read_h5

# Fields that must still be there, but hold times, places or prose.
_ANY_VALUE = {"seconds", "created", "version", "git", "packages", "config_folder", "from"}
_ANY_VALUE |= {"warnings", "notes", "remarks", "cautions", "load.py", "log.txt", "report.html", "git.diff"}


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key not in new:
                yield f"{path}/{key} is gone"
            elif key == "seconds" and isinstance(old[key], dict):
                yield from differences(dict.fromkeys(old[key]), dict.fromkeys(new[key]), f"{path}/{key}")
            elif key not in _ANY_VALUE:
                yield from differences(old[key], new[key], f"{path}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif json.dumps(old) != json.dumps(new):
        yield f"{path}: {json.dumps(old)[:80]} → {json.dumps(new)[:80]}"


def contents(path: Path) -> Any:
    """Return what a file or a folder holds as plain data, with a hash for each array."""
    if path.is_dir():
        # How many checkpoints were written depends on the time that training took.
        kept = (child for child in path.iterdir() if not child.name.startswith((".", "checkpoint-previous", "__")))
        return {child.name: contents(child) for child in kept}
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_bytes().splitlines()))
    if path.suffix in (".safetensors", ".h5"):
        return map_leaves(_hashed, read_h5(path) if path.suffix == ".h5" else load_file(path))
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _hashed(value: Any) -> str:
    array = np.asarray(value)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return f"{array.dtype} {array.shape} {hashlib.sha256(content).hexdigest()[:16]}"

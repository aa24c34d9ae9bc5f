"""Where the records of two trainings of a fold part."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from parallel_trainer.config.keys import flatten
from parallel_trainer.storage.fold.folder import FoldFolder


def parting(a: FoldFolder, b: FoldFolder, *, to_the_end: bool) -> tuple[int, list[str]] | None:
    """Return the first epoch that differs, 0 for the initial weights, and the entries that differ there.

    With `to_the_end`, an epoch that only one of them has counts as a difference.
    """
    initial = [(folder.result() or {}).get("initial_fingerprint") for folder in (a, b)]
    if all(initial) and initial[0] != initial[1]:
        return 0, ["initial_fingerprint"]
    histories = a.history(), b.history()
    for ours, theirs in itertools.zip_longest(*histories) if to_the_end else zip(*histories, strict=False):
        if ours is None or theirs is None:
            return (ours or theirs)["epoch"], ["the whole line"]
        if keys := differing_keys(ours, theirs):
            return ours["epoch"], keys
    return None


def differing_keys(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """Times and origins never count, nor absent metrics, nor an entry that only a later version writes."""
    keys = (a.keys() & b.keys() | {"fingerprint"}) - {"seconds", "reused_from", "absent"}
    ours, theirs = (flatten({key: side.get(key) for key in keys}) for side in (a, b))
    titles = [*a.get("absent", ()), *b.get("absent", ())]
    absent = tuple(f"{group}.{title}/" for group in ("train", "validation") for title in titles)
    return [
        key
        for key in sorted(ours | theirs)
        if json.dumps(ours.get(key)) != json.dumps(theirs.get(key)) and not f"{key}/".startswith(absent)
    ]

"""Nested settings addressed by dotted keys, as `--set`, `grid` and comparisons use them."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import leaves


def with_settings(document: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `document` with each dotted key set to its value."""
    result = copy.deepcopy(dict(document))
    for key, value in settings.items():
        *parents, last = _steps(key)
        place: Any = result
        for step in parents:
            slot = _slot(place, step, key)
            child = place[slot] if isinstance(place, list) else place.get(slot)
            if child is None:
                place[slot] = {}
            elif isinstance(child, str):
                place[slot] = {"name": child}
            place = place[slot]
        place[_slot(place, last, key)] = copy.deepcopy(value)
    return result


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Return nested mappings as one mapping of dotted keys."""
    if not isinstance(value, Mapping) or (prefix and not value):
        return {prefix: value}
    flat: dict[str, Any] = {}
    for key, item in value.items():
        flat |= flatten(item, f"{prefix}.{key}" if prefix else str(key))
    return flat


def are_related(key: str, other: str) -> bool:
    """Whether they are the same, or one holds the other."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def format_value(value: Any) -> str:
    """Write a value as it would be typed in a config."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def format_settings(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def _steps(key: str) -> list[str]:
    # The keys of these two mappings are themselves dotted.
    for prefix in ("grid.", "search.space."):
        if key.startswith(prefix):
            return [*prefix.split(".")[:-1], key.removeprefix(prefix)]
    return key.split(".")


def _slot(place: Any, step: str, key: str) -> Any:
    if isinstance(place, dict) and step:
        return step
    if isinstance(place, list) and step.isdecimal() and int(step) < len(place):
        return int(step)
    raise InputError(f'{key} cannot be set: there is no "{step}" in {format_value(place)[:60]}. Check the key.', key)


def interpolation_warnings(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each key whose value holds `${…}`, as Hydra's and a shell's do, with a sentence about it."""
    for path, value in leaves(settings):
        if isinstance(value, str) and (found := re.search(r"\$\{[^}]*\}", value)):
            key = path[1:].replace("/", ".")
            yield (
                key,
                f"{key} holds {found[0]}, which is taken as text: nothing is substituted. Write the value itself.",
            )

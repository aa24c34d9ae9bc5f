"""Turns pydantic's findings into sentences that name the key, the cause and the cure."""

import typing
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from parallel_trainer.config.keys import format_value
from parallel_trainer.config.schema import Config
from parallel_trainer.config.trials import Sweep
from parallel_trainer.support.text import suggest

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list, such as [a, b]",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "too_short": "a list or mapping of at least {min_length}",
    "too_long": "a list of at most {max_length}",
}
_TOP_LEVEL = Config.model_fields | Sweep.model_fields


def explain(error: ValidationError) -> Iterator[tuple[str, str]]:
    """Yield (dotted key, message) for each mistake."""
    by_key: dict[str, list[ErrorDetails]] = {}
    for details in error.errors():
        # Pydantic ends the path with each member of a union that it tried.
        steps = [str(step) for step in details["loc"]]
        if details["type"] != "extra_forbidden":
            steps = [s for s in steps if "[" not in s and not s.startswith("constrained-")]
            steps = [s for s in steps if s not in ("str", "int", "float", "bool")]
        by_key.setdefault(".".join(steps), []).append(details)
    for key, findings in by_key.items():
        yield key, _sentence(key, findings)


def section_in(annotation: Any) -> type[BaseModel] | None:
    """Return the section that a field's type holds, looking inside lists, mappings and unions."""
    if typing.get_origin(annotation) is None and isinstance(annotation, type):
        return annotation if issubclass(annotation, BaseModel) else None
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def _sentence(key: str, findings: list[ErrorDetails]) -> str:
    first = findings[0]
    if first["type"] == "extra_forbidden":
        return _unknown_key(key, first["loc"])
    if first["type"] == "missing":
        return f"{key} is missing. Add it."
    if first["type"] == "value_error":
        return f"{key}: {first['ctx']['error']}" if key else str(first["ctx"]["error"])
    expected = dict.fromkeys(
        _EXPECTED[finding["type"]].format(**finding.get("ctx", {}))
        if finding["type"] in _EXPECTED
        else finding["msg"].removeprefix("Input should be ")
        for finding in findings
    )
    value = first["input"]
    found = "empty" if value is None else f'"{value[:60]}"' if isinstance(value, str) else format_value(value)[:60]
    return f"{key} is {found}, but must be {' or '.join(expected)}."


def _unknown_key(key: str, path: Sequence[str | int]) -> str:
    fields = _TOP_LEVEL
    for step in path[:-1]:
        if step in fields and (section := section_in(fields[str(step)].annotation)):
            fields = section.model_fields
    word = str(path[-1])
    sections = {name: section_in(field.annotation) for name, field in _TOP_LEVEL.items()}
    homes = [f"{name}.{word}" for name, section in sections.items() if section and word in section.model_fields]
    advice = suggest(word, fields)
    if "args" in fields and not advice.startswith("Did"):
        advice = f"Arguments go under {key.removesuffix(word)}args."
    elif homes:
        advice = f"Did you mean {' or '.join(homes)}?"
    return f"{key} is not a setting. {advice}"

"""A config is read and checked here, all its mistakes at once, and is trusted afterwards.

Each message names the file and line, the key, the cause and the fix.
"""

import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from parallel_trainer.config import yaml_text
from parallel_trainer.config.keys import (
    are_related,
    format_settings,
    format_value,
    interpolation_warnings,
    with_settings,
)
from parallel_trainer.config.schema import Config
from parallel_trainer.config.trials import Sweep
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import suggest

BUILT_IN_CONFIG = Path(__file__).with_name("digits.yaml")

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


@dataclass(frozen=True)
class ConfigFile:
    """A config as it was given: not yet checked."""

    name: str
    folder: Path  # relative paths start here
    text: str
    document: Mapping[str, Any]
    source: str = "config"
    lines: Mapping[str, int] = field(default_factory=dict)
    mistakes: Iterable[tuple[int, str]] = ()


@dataclass(frozen=True)
class CheckedConfig:
    """A config with its overrides applied and its trials expanded."""

    file: ConfigFile
    overrides: Mapping[str, Any]
    sweep: Sweep
    points: list[dict[str, Any]]
    trials: list[Config]

    def with_points(self, points: list[dict[str, Any]]) -> "CheckedConfig":
        """Return the config with these trials, of which its own are the first."""
        added = points[len(self.points) :]
        return replace(self, points=self.points + added, trials=self.trials + [self.config_of(p) for p in added])

    def config_of(self, point: Mapping[str, Any]) -> Config:
        document = with_settings(self.file.document, self.overrides)
        shared = {key: value for key, value in document.items() if key not in Sweep.model_fields}
        try:
            return Config.model_validate(with_settings(shared, point))
        except ValidationError as error:
            causes = " ".join(message for _, message in explain(error))
            raise InputError(
                f"The search proposed {format_settings(point)}, but {causes}\nNarrow search.space so that all its "
                "values go together.",
                "search.space",
            ) from None

    def located(self, error: InputError) -> InputError:
        """Return the error with the place of the key that it blames in front."""
        if error.key is None:
            return error
        return InputError(f"{_origin(self.file, self.overrides, error.key)[1]}: {error}")


def read_config(path: Path | None) -> ConfigFile:
    """Read a YAML file, or the built-in experiment if `path` is None."""
    source = "the built-in config" if path is None else str(path)
    folder = Path.cwd() if path is None else path.absolute().parent
    path = path or BUILT_IN_CONFIG
    text = yaml_text.read_text(path)
    parsed = yaml_text.parse(text, source)
    if not isinstance(parsed.value, dict):
        raise InputError(f"{source} holds no settings. A config is YAML with at least `data:` and `model:`.")
    return ConfigFile(path.stem, folder, text, parsed.value, source, parsed.lines, parsed.mistakes)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse the `KEY=VALUE` words of `--set`."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f'--set {assignment}: expected KEY=VALUE, as in "--set train.epochs=5".')
        parsed = yaml_text.parse(text.strip(), f"--set {key}")
        if parsed.mistakes:
            raise InputError(f"--set {key}: {parsed.mistakes[0][1]}")
        overrides[key.strip()] = parsed.value
    return overrides


def check_config(file: ConfigFile, overrides: Mapping[str, Any]) -> CheckedConfig:
    """Check every trial of a config, and raise one `InputError` that lists all that is wrong."""
    mistakes = dict.fromkeys((line, f"{file.source}:{line}: {message}") for line, message in file.mistakes)

    def add(key: str, message: str) -> None:
        line, place = _origin(file, overrides, key)
        mistakes[line, f"{place}: {message}"] = None

    def note(error: ValidationError, point: Iterable[str] = ()) -> None:
        for key, message in explain(error):
            for varied in point:
                if are_related(key, varied):
                    key = f"grid.{varied}" if varied in sweep.grid else f"search.space.{varied}"
            add(key, message)

    document = with_settings(file.document, overrides)
    varying = {key: document.pop(key) for key in Sweep.model_fields if key in document}
    sweep = Sweep()
    try:
        sweep = Sweep.model_validate({key: value for key, value in varying.items() if value is not None})
    except ValidationError as error:
        note(error)
    for key in overrides:
        if key in sweep.grid or (sweep.search and key in sweep.search.space):
            message = f"the sweep varies {key}, so this has no effect. Set grid.{key} to a list, or use --trial."
            mistakes[0, f"--set {key}: {message}"] = None
    points, trials = sweep.points(), []
    for point in [*sweep.random_points(), *sweep.extreme_points()]:  # TPE's own are not known yet, so these stand in
        try:
            trials.append(Config.model_validate(with_settings(document, point)))
        except ValidationError as error:
            note(error, point)
    if sweep.pruning and trials and not mistakes:
        epochs = max(trial.train.epochs for trial in trials)
        if not sweep.pruning.rungs(epochs, trials[0].evaluation.every):
            message = f"pruning has no rung before the last epoch, {epochs}. Lower min_epochs or evaluation.every."
            add("pruning.min_epochs", message)
    if mistakes:
        for key, message in interpolation_warnings({**document, **varying}):
            add(key, message)
        raise InputError("\n".join(message for _, message in sorted(mistakes)))
    return CheckedConfig(file, overrides, sweep, points, trials[: len(points)])


def _origin(file: ConfigFile, overrides: Mapping[str, Any], key: str) -> tuple[int, str]:
    """Return the line (0 if none) and the name of the place where a key, or its nearest parent, was set."""
    for overridden in overrides:
        if are_related(key, overridden):
            return 0, f"--set {overridden}"
    while key and key not in file.lines:
        key = key.rpartition(".")[0]
    return (file.lines[key], f"{file.source}:{file.lines[key]}") if key else (0, file.source)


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

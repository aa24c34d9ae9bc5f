"""A config is read and checked here, all its mistakes at once, and is trusted afterwards."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from parallel_trainer.config import yaml_text
from parallel_trainer.config.error_messages import explain
from parallel_trainer.config.keys import are_related, format_settings, interpolation_warnings, with_settings
from parallel_trainer.config.schema import Config
from parallel_trainer.config.trials import Sweep
from parallel_trainer.support.errors import InputError

BUILT_IN_CONFIG = Path(__file__).with_name("digits.yaml")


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

    def note(error: ValidationError, point: Iterable[str] = ()) -> None:
        for key, message in explain(error):
            for varied in point:
                if are_related(key, varied):
                    key = f"grid.{varied}" if varied in sweep.grid else f"search.space.{varied}"
            line, place = _origin(file, overrides, key)
            mistakes[line, f"{place}: {message}"] = None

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
            line, place = _origin(file, overrides, "pruning.min_epochs")
            message = f"pruning has no rung before the last epoch, {epochs}. Lower min_epochs or evaluation.every."
            mistakes[line, f"{place}: {message}"] = None
    if mistakes:
        for key, message in interpolation_warnings({**document, **varying}):
            line, place = _origin(file, overrides, key)
            mistakes[line, f"{place}: {message}"] = None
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

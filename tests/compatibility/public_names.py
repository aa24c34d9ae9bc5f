"""The names that a user's program may rely on, each with what else about it must not change.

A name is a path of words, as in "python train fold" or "command sweep --folds". This module imports nothing from the
tests, so that an earlier release can run it.
"""

import dataclasses
import inspect
import pkgutil
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import parallel_trainer
from parallel_trainer.commands import program
from parallel_trainer.config.built_in import OPTIMIZERS
from parallel_trainer.config.optimization import SCHEDULES
from parallel_trainer.config.schema import Config
from parallel_trainer.config.trials import Sweep

Names = Iterator[tuple[str, str]]

_PACKAGE = Path(parallel_trainer.__file__).parent
_CHANGELOG = _PACKAGE.with_name("CHANGELOG.md")


def public_names() -> dict[str, str]:
    """Return all names but the fields of `--json`, which only a command's answer shows."""
    return dict([*_python(), *_commands(), *_config(), *_environment()])


def json_fields(path: str, value: Any) -> Names:
    """The keys under `settings` are the user's own."""
    if isinstance(value, list):
        for item in value:
            yield from json_fields(path, item)
    elif isinstance(value, dict) and not path.endswith(" settings"):
        for key, item in value.items():
            yield f"{path} {key}", ""
            yield from json_fields(f"{path} {key}", item)


def unannounced(released: Mapping[str, str], today: Mapping[str, str], changelog: str | None = None) -> list[str]:
    """Return the released names that have gone or changed, unless the changelog has them as code."""
    if changelog is None:
        changelog = _CHANGELOG.read_text() if _CHANGELOG.exists() else ""
    code = " ".join(re.findall(r"`+([^`]+)`+", changelog))
    gone = tuple(f"{name} " for name in released if name not in today)
    found = []
    for name, detail in released.items():
        word, went_with_its_parent = name.split()[-1], name.startswith(gone)
        is_announced = re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", code)
        if today.get(name) != detail and not went_with_its_parent and not is_announced:
            found.append(f"{name}: {detail} → {today[name]}" if name in today else f"{name} is gone")
    return found


def _python() -> Names:
    for name in parallel_trainer.__all__:
        value, path = getattr(parallel_trainer, name), f"python {name}"
        if inspect.isclass(value):
            yield from _class(path, value)
        elif callable(value):
            yield from _function(path, value)
        else:
            yield path, ""


def _function(path: str, function: Any) -> Names:
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name != "self"]
    yield path, f"needs {[p.name for p in named if p.default is p.empty]}"
    for position, parameter in enumerate(named, 1):
        place = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else f"argument {position}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{path} {parameter.name}", place + default
    for parameter in parameters:
        if parameter.kind == parameter.VAR_KEYWORD:
            for options in typing.get_args(parameter.annotation):
                yield from ((f"{path} {option}", "keyword") for option in options.__annotations__)


def _class(path: str, kind: type) -> Names:
    """The classes of a result's fields have no public name, so their members go by the field's."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("parallel_trainer")]
    if dataclasses.is_dataclass(kind):
        yield path, ""
        for field in dataclasses.fields(kind):
            yield f"{path} {field.name}", ""
            for inner in filter(dataclasses.is_dataclass, _within(field.type)):
                if inner.__name__ not in parallel_trainer.__all__:
                    yield from _class(f"{path} {field.name}", inner)
    else:
        yield from _function(path, kind.__init__)
        for base in kind.__mro__[1:]:
            if not base.__name__.startswith("_"):
                yield f"{path} {base.__name__}", "base class"
    for base in reversed(own):
        for name, member in vars(base).items():
            if name.startswith("_"):
                continue
            if inspect.isfunction(member):
                yield from _function(f"{path} {name}", member)
            else:
                yield f"{path} {name}", ""


def _commands() -> Names:
    for name, command in program.commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        needed = [parameter.opts[0] for parameter in command.params if parameter.required]
        yield f"command {name}", f"needs {needed}, takes {[argument.nargs for argument in arguments]}"
        for option in command.params:
            if option not in arguments:
                default = option.default if isinstance(option.default, int | str) else None
                detail = f"flag={option.is_flag} multiple={option.multiple} default={default or None}"
                yield from ((f"command {name} {flag}", detail) for flag in option.opts)


def _config() -> Names:
    yield from _section("config", Config)
    yield from _section("config", Sweep)
    for name, defaults in OPTIMIZERS.items():
        yield f"optimizer {name}", ""
        yield from ((f"optimizer {name} {key}", repr(value)) for key, value in defaults.items())
    for name, (needed, _) in SCHEDULES.items():
        yield f"schedule {name}", f"needs {sorted(needed)}"


def _section(path: str, section: type[BaseModel]) -> Names:
    for name, location in getattr(section, "built_in", {}).items():
        yield f"{path} name {name}", ""
        for parameter in inspect.signature(pkgutil.resolve_name(location)).parameters.values():
            if parameter.default is not parameter.empty:
                yield f"{path} name {name} {parameter.name}", repr(parameter.default)
    for name, field in section.model_fields.items():
        yield f"{path} {name}", "" if "(" in repr(field.default) else repr(field.default)
        for kind in _within(field.annotation):
            if isinstance(kind, str):
                yield f"{path} {name} {kind}", ""
            elif type(kind) is type(BaseModel):
                yield from _section(f"{path} {name}", kind)


def _environment() -> Names:
    for file in sorted(_PACKAGE.rglob("*.py")):
        for name in re.findall(r'"((?:PARALLEL_TRAINER|XDG)_\w+)"', file.read_text()):
            yield f"environment {name}", ""


def _within(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _within(argument)

"""Prints one version's public names, arguments, commands, flags and config keys, as JSON.

It is run as a script, with that version's folder as its argument. The fields of `--json` are compared where they
are printed.
"""

import importlib
import inspect
import json
import pkgutil
import sys
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel


def signature(function: Any) -> dict[str, Any]:
    """A parameter keeps its kind, its default and, unless it is a keyword alone, its position."""
    found: dict[str, Any] = {}
    parameters = inspect.signature(function).parameters.values()
    for position, parameter in enumerate(parameters):
        found[parameter.name] = [parameter.kind.name, parameter.kind != parameter.KEYWORD_ONLY and position]
        found[parameter.name].append(repr(parameter.default))
        for options in typing.get_args(parameter.annotation) if parameter.kind == parameter.VAR_KEYWORD else ():
            found |= dict.fromkeys(options.__annotations__, "option")
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return {"parameters": found, "required": required}


def python_name(value: Any) -> Any:
    if not inspect.isclass(value):
        return signature(value) if callable(value) else type(value).__name__
    own = [base for base in value.__mro__ if base.__module__.startswith("parallel_trainer")]
    members = {name: member for base in own for name, member in vars(base).items() if not name.startswith("_")}
    return {
        "bases": {base.__name__: True for base in value.__mro__ if not base.__name__.startswith("_")},
        "constructor": signature(value.__init__),
        "members": {name: signature(item) if inspect.isfunction(item) else True for name, item in members.items()},
    }


def flags(command: Any) -> dict[str, Any]:
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    options = [parameter for parameter in command.params if parameter not in arguments]
    return {
        "required": [parameter.opts[0] for parameter in command.params if parameter.required],
        "arguments": {position: argument.nargs for position, argument in enumerate(arguments)},
        "options": {flag: [o.is_flag, o.multiple, repr(o.default)] for o in options for flag in o.opts},
    }


def within(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from within(argument)


def part_arguments(path: str) -> dict[str, str]:
    """Return the `args` of a built-in part, with their defaults."""
    parameters = inspect.signature(pkgutil.resolve_name(path)).parameters.values()
    return {p.name: repr(p.default) for p in parameters if p.default is not p.empty}


def config_keys(section: type[BaseModel]) -> dict[str, Any]:
    found: dict[str, Any] = {
        "built in": {name: part_arguments(path) for name, path in getattr(section, "built_in", {}).items()}
    }
    for name, field in section.model_fields.items():
        inner = [kind for kind in within(field.annotation) if type(kind) is type(BaseModel)]
        found[name] = {
            "default": None if isinstance(field.default, BaseModel) else repr(field.default),
            "words": {word: True for word in within(field.annotation) if isinstance(word, str)},
            "keys": config_keys(inner[0]) if inner else {},
        }
    return found


if __name__ == "__main__":
    sys.path[0] = sys.argv[1]
    package = importlib.import_module("parallel_trainer")

    from parallel_trainer.commands import program
    from parallel_trainer.config.built_in import OPTIMIZERS
    from parallel_trainer.config.schedule import SCHEDULES
    from parallel_trainer.config.schema import Config
    from parallel_trainer.config.trials import Sweep

    names = {
        "python": {name: python_name(getattr(package, name)) for name in package.__all__},
        "commands": {name: flags(command) for name, command in program.commands.items()},
        "config": config_keys(Config) | config_keys(Sweep),
        "optimizers": OPTIMIZERS,
        "schedules": {name: needed for name, (needed, _) in SCHEDULES.items()},
    }
    print(json.dumps(names))

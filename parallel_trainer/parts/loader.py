"""Finds the callables that a config names, and keeps track of the user's files that they come from."""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from parallel_trainer.config.schema import Metric
from parallel_trainer.config.sections import Part, is_object
from parallel_trainer.parts.object_digest import packages_of
from parallel_trainer.runtime.calls import bound
from parallel_trainer.support import user_code
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.support.text import suggest
from parallel_trainer.support.user_code import user_file

BASELINES = "--baselines"
"""The key of a part that the command names, and not a config."""

_IMPORT = re.compile(r"^\s*(?:from|import) +(\w+)", re.MULTILINE)
_WEIGHTS, _NUMBERS = ("weight", "pos_weight"), (list, int, float)
_SCIKIT_LEARNS_METRIC = re.compile(r"sklearn\.metrics(\._\w+)?:\w+_(score|loss|error|corrcoef|deviance)")


class PartLoader:
    """Loads parts by name.

    `folder` is where relative file names start. `objects` holds what was handed to the Python API.
    `copies` redirects the files named in the config to their copies in a run folder. Unless it `tracks`, the process's
    imports are left as they are. `only` names the parts that may be loaded beside a library's, if not all may.
    """

    def __init__(
        self,
        folder: Path,
        objects: Mapping[str, Any] | None = None,
        copies: Mapping[str, Path] | None = None,
        *,
        tracks: bool = True,
        only: Collection[str] | None = None,
    ) -> None:
        self.folder = folder
        self.objects = objects or {}
        self.files: dict[str, Path] = {}  # each file named so far, by the name that the config gives it
        self.user_modules: dict[Path, str] = {}  # these and the user's files that they import, with import names
        self.lazy_modules: dict[Path, str] = {}  # the user's files that are imported only when those are called
        self.packages: set[str] = set()  # the top-level names of all that they import
        self._copies, self._only = copies or {}, only
        self._imported_before = set(user_code.imported)
        if tracks:
            user_code.track()
        self._modules: dict[str, ModuleType] = {}

    def object(self, name: str, key: str) -> Any:
        """Return what was handed to the Python API under a name such as `<model>`."""
        if name not in self.objects:
            argument = "data" if key in ("data.path", "data.dataset", "data.validation") else key
            raise InputError(
                f"{key} was a Python object, which a run folder does not store. "
                f'Pass it again, from Python, with set={{"{argument}": ...}}.'
            )
        return self.objects[name]

    def find(self, part: Part, key: str) -> Any:
        """Return what the part's name refers to."""
        if is_object(part.name):
            return self.object(part.name, key)
        if self._only is not None and not is_of_a_library(part) and part.name not in self._only and key != BASELINES:
            raise InputError(
                f"{part.name} is not run, since this folder was copied or its code is gone. If you trust the folder, "
                "add --run-code."
            )
        location, _, attribute = part.built_in.get(part.name, part.name).rpartition(":")
        if location not in self._modules:
            self._modules[location] = self._import(location, key)
        found: Any = self._modules[location]
        for name in attribute.split("."):
            if not hasattr(found, name):
                offered = [n for n, value in vars(found).items() if callable(value) and n[0] != "_"]
                raise InputError(f'{location} has no "{name}". {suggest(name, offered)}', key)
            found = getattr(found, name)
        return found

    def find_for_saved(self, part: Part, key: str) -> Any:
        """As `find`, for a part that is saved with its fold. One that was an object need not be given again."""
        if is_object(part.name) and part.name not in self.objects and self._only is None:
            _add_to_path(self.folder)  # for the modules of its classes
            return None
        return self.find(part, key)

    def function(self, part: Part, key: str) -> Callable[..., Any]:
        """Return a part that is called with data, with its `args`."""
        found = self.find(part, key)
        check_arguments(found, part, key, complete=inspect.isclass(found))
        args = dict(part.args)
        if inspect.isclass(found) and found.__module__.startswith("torch.nn."):  # YAML cannot spell a tensor
            args |= {name: torch.tensor(args[name]).float() for name in _WEIGHTS if type(args.get(name)) in _NUMBERS}
        return bound(found, args)

    def note_lazy_imports(self) -> None:
        """Count the files that have been imported since this loader was made, and the packages that all name."""
        known = self._imported_before | self.user_modules.keys()
        self.lazy_modules = {path: name for path, name in user_code.imported.items() if path not in known}
        for path in {*self.user_modules, *user_code.imported}:
            self.packages.update(_IMPORT.findall(user_code.content(path).decode(errors="replace")))
        self.packages.update(location.partition(".")[0] for location in self._modules if location not in self.files)
        self.packages.update(package for value in self.objects.values() for package in packages_of(value))

    def _import(self, location: str, key: str) -> ModuleType:
        before = set(sys.modules)
        seed_globals(0, Purpose.IMPORT)
        try:
            if location.endswith(".py"):
                module = self._import_file(self._copies.get(location, self.folder / Path(location).expanduser()), key)
                self.files[location] = Path(str(module.__file__))
            else:
                _add_to_path(self.folder)
                module = importlib.import_module(location)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(_import_failure(location, error), key) from None
        torch.set_num_threads(1)  # the module may have asked for more
        for loaded in [module, *(sys.modules[name] for name in sorted(set(sys.modules) - before))]:
            if path := user_file(loaded):
                name = path.stem if loaded is module and location.endswith(".py") else loaded.__name__
                self.user_modules.setdefault(path, name)
        return module

    @staticmethod
    def _import_file(path: Path, key: str) -> ModuleType:
        path = path.resolve()
        if not path.is_file():
            raise InputError(f"{path} does not exist. Paths are relative to the config's folder.", key)
        _add_to_path(path.parent)
        name = path.stem
        # Under its own name the file is shared with siblings that import it, but it must not replace another.
        while name in sys.modules and user_file(sys.modules[name]) != path:
            name += "_"
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            assert spec.loader is not None
            spec.loader.exec_module(module)
        return sys.modules[name]


def is_of_a_library(part: Part) -> bool:
    """Tell a part that is safe to run whoever wrote the config: a built-in one, or a metric of scikit-learn's."""
    return part.is_built_in or (isinstance(part, Metric) and bool(_SCIKIT_LEARNS_METRIC.fullmatch(part.name)))


def check_arguments(function: Any, part: Part, key: str, *, complete: bool, supplied: str = "") -> None:
    """Refuse `args` that the callable cannot take and, if they must be `complete`, those that it lacks."""
    if not callable(function):
        raise InputError(f"{part.name} is a {type(function).__name__}, not a function or class.", key)
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return
    named = {
        name: parameter
        for name, parameter in parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and name != supplied
    }
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in part.args:
            if name not in named:
                advice = suggest(name, named) if named else "It takes none."
                raise InputError(f'{part.name} has no argument "{name}". {advice}', f"{key}.args.{name}")
    for name, parameter in named.items():
        if complete and parameter.default is parameter.empty and name not in part.args:
            raise InputError(f'{part.name} needs the argument "{name}". Set {key}.args.{name}.', key)


def _add_to_path(folder: Path) -> None:
    # Last, so that a user's `random.py` cannot shadow a library that is imported later.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_failure(location: str, error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
    fix = "Install what is missing, or correct the name." if isinstance(error, ImportError) else "Fix it there."
    return f"Importing {location} failed{place} with {type(error).__name__}: {error}. {fix}"

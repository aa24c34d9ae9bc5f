"""The code that a part can run, by digests that leave out comments, docstrings and layout.

A file counts for a part unless it certainly cannot matter: only other parts import it, and importing it does nothing
but define names.
"""

import ast
import functools
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

import xxhash

from parallel_trainer.config.sections import is_object

_IMPORTS_BY_VALUE = re.compile(rb"importlib|__import__|runpy|\bexec\(|sys\.modules")
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef, ast.Pass)


@dataclass(frozen=True)
class _File:
    digest: str
    imports: set[str] | None  # every name in its import statements; None if it may import anything
    has_effects: bool
    calls_on_import: bool = False  # which may change another of the user's files, if it imports one


def code_digest(content: bytes) -> str:
    return _read(content).digest


class Code:
    """The user's files, by their names in a run's code/. `named` gives those names for the paths in a config."""

    def __init__(self, contents: Mapping[str, bytes], named: Mapping[str, str]) -> None:
        self._files = {name: _read(content) for name, content in contents.items()}
        self._named = named
        self.digests = {name: file.digest for name, file in sorted(self._files.items())}

    def name_of(self, part_name: str) -> str:
        """Return a part's name, with its file's name in code/ in place of its path."""
        location, _, attribute = part_name.rpartition(":")
        return f"{self._named[location]}:{attribute}" if location in self._named else part_name

    def digests_for(self, parts: Iterable[str], all_parts: Iterable[str]) -> dict[str, str]:
        """Return the files that count for any of the `parts`, given the names of all that the run has."""
        parts = list(parts)
        if any(map(is_object, parts)):
            return self.digests
        of_parts = self._imported_by({*self._named.values(), *self._roots(all_parts)})
        always = {
            name
            for name, file in self._files.items()
            if name not in of_parts
            or file.has_effects
            or (file.calls_on_import and self._imported_by({name}) != {name})
        }
        return {name: self.digests[name] for name in sorted(self._imported_by(always | self._roots(parts)))}

    def _roots(self, parts: Iterable[str]) -> set[str]:
        roots: set[str] = set()
        for location in {name.rpartition(":")[0] for name in parts}:
            roots |= {self._named[location]} if location in self._named else self._modules(location.split("."))
        return roots

    def _imported_by(self, roots: set[str]) -> set[str]:
        found, pending = set(roots), list(roots)
        while pending:
            imports = self._files[pending.pop()].imports
            if imports is None:
                return set(self._files)
            more = self._modules(imports) - found
            pending += more
            found |= more
        return found

    def _modules(self, names: Iterable[str]) -> set[str]:
        """Return the files that may be modules of these names. A copy whose name was taken ends in underscores."""
        wanted = {name.rstrip("_") for name in names}
        stems = {name: PurePosixPath(name.removesuffix("/__init__.py")).stem for name in self._files}
        return {name for name, stem in stems.items() if stem.rstrip("_") in wanted}


@functools.lru_cache(maxsize=1024)
def _read(content: bytes) -> _File:
    try:
        with warnings.catch_warnings(action="ignore"):  # they were given when it was imported
            tree = ast.parse(content)
    except SyntaxError:  # it is for another version of Python
        return _File(xxhash.xxh3_128_hexdigest(content), None, True)
    imports: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED) and b"__doc__" not in content and ast.get_docstring(node) is not None:
            del node.body[0]
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            imports.update(word for name in dotted for word in name.split("."))
    digest = xxhash.xxh3_128_hexdigest(ast.unparse(tree).encode())
    has_effects = not all(map(_defines, tree.body))
    return _File(digest, None if _IMPORTS_BY_VALUE.search(content) else imports, has_effects, _calls(tree))


def _calls(node: ast.AST) -> bool:
    """Tell whether running a module calls anything: a decorator, and the making of a subclass, count."""
    if isinstance(node, ast.Call | ast.ClassDef) or getattr(node, "decorator_list", None):
        return True
    return any(
        map(_calls, [node.args] if isinstance(node, ast.FunctionDef | ast.Lambda) else ast.iter_child_nodes(node))
    )


def _defines(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return all(isinstance(target, ast.Name) for target in statement.targets)
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test) == "__name__ == '__main__'" and not statement.orelse
    return isinstance(statement, _DEFINITIONS) or (
        isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)
    )

"""Keeps track of the user's source files: which are imported, and the very bytes that run.

A file is read once. Those bytes are compiled, hashed and copied, here and in every process that is forked from here,
whatever happens to the file afterwards. The hook is on Python's source loader, so it sees `import` statements
wherever they stand, `importlib.import_module` and `spec_from_file_location` alike.
"""

import inspect
import sys
import sysconfig
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path
from types import CodeType
from typing import Any

_PACKAGE = Path(__file__).resolve().parents[1]
_NOT_THE_USERS = (_PACKAGE, Path(sysconfig.get_path("stdlib")).resolve())
_INSTALLED = ("site-packages", "dist-packages")
_GENERATED = ("torchinductor_", ".triton", "_remote_module")  # folders and files that torch writes as it runs
_BYTECODE_MARGIN_SECONDS = 2  # cached bytecode misses an edit of equal length made within the same second

_plain_get_code = SourceFileLoader.get_code

imported: dict[Path, str] = {}
"""The user's files that have been imported since `track`, each with the name that it was imported by."""

contents: dict[Path, bytes] = {}

on_import: Callable[[Path], None] | None = None
"""Told of each file before it is compiled. It may put other bytes into `contents`."""

_is_paused = False
_tracked_since = 0.0
_generated: set[Path] = set()


def track() -> None:
    global _tracked_since
    _tracked_since = time.time()
    SourceFileLoader.get_code = _get_code  # type: ignore[method-assign, assignment]


@contextmanager
def tracking() -> Iterator[None]:
    """Track in the caller's own process, and then forget: its next call must read the files again."""
    global on_import
    track()
    try:
        yield
    finally:
        del SourceFileLoader.get_code
        for name, module in list(sys.modules.items()):
            if user_file(module) in imported:
                del sys.modules[name]
        imported.clear()
        contents.clear()
        on_import = None


@contextmanager
def paused() -> Iterator[None]:
    """For code that is outside the experiment, as callbacks are."""
    global _is_paused
    was_paused, _is_paused = _is_paused, True
    try:
        yield
    finally:
        _is_paused = was_paused


def content(path: Path) -> bytes:
    if path not in contents:
        contents[path] = path.read_bytes()
    return contents[path]


def user_file(module: object) -> Path | None:
    """Return a module's source file, unless it belongs to Python, to this package or to an installed one."""
    return _user_path(getattr(module, "__dict__", {}).get("__file__"))


def _user_path(name: Any) -> Path | None:
    if not isinstance(name, str) or not name.endswith(".py") or _is_installed(name):
        return None
    path = Path(name).resolve()
    if any(map(path.is_relative_to, _NOT_THE_USERS)) or any(part.startswith(_GENERATED) for part in path.parts):
        return None
    return path if path.is_file() and path not in _generated else None


def _is_installed(file: str) -> bool:
    return any(f"/{word}/" in file for word in _INSTALLED)


def _is_generated(path: Path) -> bool:
    """Tell whether the file that is being loaded is a temporary one, which an installed package has just written.

    torch_geometric makes such a module for each class of layer, under another name in every process.
    """
    if not path.is_relative_to(Path(tempfile.gettempdir()).resolve()) or path.stat().st_mtime < _tracked_since:
        return False
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next(file for file in files if file != __file__ and not file.startswith("<frozen "))
    return _is_installed(caller) and not Path(caller).resolve().is_relative_to(_PACKAGE)


def _get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
    if (path := _user_path(self.path)) is None:
        return _plain_get_code(self, fullname)
    if _is_generated(path):
        _generated.add(path)
        return _plain_get_code(self, fullname)
    if not _is_paused:
        imported.setdefault(path, fullname)
        if on_import is not None:
            on_import(path)
    if content(path) == path.read_bytes() and _has_current_bytecode(path):  # a large editable package compiles slowly
        return _plain_get_code(self, fullname)
    return self.source_to_code(content(path), self.path)


def _has_current_bytecode(path: Path) -> bool:
    with suppress(OSError):
        return Path(cache_from_source(path)).stat().st_mtime > path.stat().st_mtime + _BYTECODE_MARGIN_SECONDS
    return False

"""Keeps track of the user's source files: which are imported, the very bytes that run, and the files that they open.

A file is read once. Those bytes are compiled, hashed and copied, here and in every process that is forked from here,
whatever happens to the file afterwards. The hook is on Python's source loader, so it sees `import` statements
wherever they stand, `importlib.import_module` and `spec_from_file_location` alike.

No file's time is ever read. A temporary module counts as an installed package's if that package was seen to write it
and to load it, and cached bytecode is used if it holds the hash of the source.
"""

import functools
import inspect
import itertools
import marshal
import os
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, cache_from_source, source_hash
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from parallel_trainer.support import opened_files

_PACKAGE = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_OUR_SOURCE, _PYTHONS_SOURCE = f"{Path(__file__).parents[1]}/", f"{Path(traceback.__file__).parent}/"  # as frames say
_INSTALLED = ("site-packages", "dist-packages")
_TORCH_CACHES = ("torchinductor_", ".triton", "_remote_module")  # which an earlier process may have written
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/")
_SHOW_SOURCE = ("/linecache.py", "/tokenize.py")
_WRITES = os.O_WRONLY | os.O_RDWR
_CHECKED_BY_HASH = (0b11).to_bytes(4, "little")  # the flags of a .pyc file, from PEP 552

# Functions that open a file in C, where Python's audit hook does not see it, and the name of their path.
_OPEN_IN_C = {"h5py": ("File.__init__", "name"), "pyarrow.parquet": ("read_table", "source")}

_plain_get_code = SourceFileLoader.get_code

imported: dict[Path, str] = {}
"""The user's files that have been imported since `track`, each with the name that it was imported by."""

contents: dict[Path, bytes] = {}

on_import: Callable[[Path], None] | None = None
"""Told of each file before it is compiled. It may put other bytes into `contents`."""

_is_paused = False
_is_reading_data = False
_written_by_packages: set[Path] = set()
_generated: set[Path] = set()


def track() -> None:
    _watch_files()
    SourceFileLoader.get_code = _get_code  # type: ignore[method-assign, assignment]


@contextmanager
def tracking() -> Iterator[None]:
    """Track in the caller's own process, and then forget: its next call must read the files again."""
    track()
    try:
        yield
    finally:
        del SourceFileLoader.get_code
        for name, module in list(sys.modules.items()):
            if user_file(module) in imported:
                del sys.modules[name]
        forget()


def forget() -> None:
    global on_import
    imported.clear()
    contents.clear()
    opened_files.known.clear()
    on_import = opened_files.on_open = None


@contextmanager
def paused() -> Iterator[None]:
    """For code that is outside the experiment, as callbacks are."""
    global _is_paused
    was_paused, _is_paused = _is_paused, True
    try:
        yield
    finally:
        _is_paused = was_paused


@contextmanager
def reading_data() -> Iterator[None]:
    """For a Dataset, which counts by its items and not by the files that they come from."""
    global _is_reading_data
    was_reading, _is_reading_data = _is_reading_data, True
    try:
        yield
    finally:
        _is_reading_data = was_reading


def content(path: Path) -> bytes:
    if path not in contents:
        contents[path] = path.read_bytes()
    return contents[path]


def user_file(module: object) -> Path | None:
    """Return a module's source file, unless it belongs to Python, to this package or to an installed one."""
    return _user_path(getattr(module, "__dict__", {}).get("__file__"))


def users_frames() -> list[FrameType]:
    """Return the running functions of the user's that have led here, the innermost first."""
    frames = itertools.dropwhile(_is_ours, (frame for frame, _ in traceback.walk_stack(inspect.currentframe())))
    return [frame for frame in itertools.takewhile(lambda own: not _is_ours(own), frames) if _is_the_users(frame)]


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OUR_SOURCE)


def _is_the_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not (_is_installed(file) or file.startswith((_PYTHONS_SOURCE, "<frozen ")))


def _user_path(name: object) -> Path | None:
    if not isinstance(name, str) or not name.endswith(".py") or _is_installed(name):
        return None
    path = Path(name).resolve()
    if path.is_relative_to(_PACKAGE) or path.is_relative_to(_STANDARD_LIBRARY):
        return None
    is_generated = path in _generated or any(part.startswith(_TORCH_CACHES) for part in path.parts)
    return path if path.is_file() and not is_generated else None


def _is_installed(file: str) -> bool:
    return any(f"/{word}/" in file for word in _INSTALLED)


def _get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
    path = _user_path(self.path)
    if path is None:
        return _plain_get_code(self, fullname)
    if _is_being_generated(path):
        _generated.add(path)
        return _plain_get_code(self, fullname)
    if not _is_paused:
        imported.setdefault(path, fullname)
        if on_import is not None:
            on_import(path)
    return _compiled(self, content(path))


def _compiled(loader: SourceFileLoader, source: bytes) -> CodeType:
    """Compile exactly these bytes.

    A large editable package compiles slowly. So where Python has cached a file's bytecode by its time, that cache is
    replaced with one that goes by its hash, which Python reads too.
    """
    cache, header = Path(cache_from_source(loader.path)), MAGIC_NUMBER + _CHECKED_BY_HASH + source_hash(source)
    cached = b""
    with suppress(OSError, EOFError, ValueError):
        cached = cache.read_bytes()
        if cached.startswith(header):
            code: CodeType = marshal.loads(cached[len(header) :])
            if code.co_filename == loader.path:  # the folder may have moved
                return code
    code = loader.source_to_code(source, loader.path)
    if cached and not sys.dont_write_bytecode:
        loader.set_data(str(cache), header + marshal.dumps(code))
    return code


def _is_being_generated(path: Path) -> bool:
    """Tell whether an installed package is loading a temporary file that it wrote.

    torch_geometric makes such a module for each class of layer, under another name in every process.
    """
    if path not in _written_by_packages or not path.is_relative_to(Path(tempfile.gettempdir()).resolve()):
        return False
    return _caller_is_a_package()


@functools.cache
def _watch_files() -> None:
    """Once, since an audit hook cannot be removed."""
    sys.addaudithook(_audit)
    plain = SourceFileLoader.exec_module

    def exec_module(self: SourceFileLoader, module: ModuleType) -> None:
        plain(self, module)
        if module.__name__ in _OPEN_IN_C:
            _report_opens(module)

    SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]
    for name in _OPEN_IN_C.keys() & sys.modules.keys():
        _report_opens(sys.modules[name])


def _report_opens(module: ModuleType) -> None:
    place, parameter = _OPEN_IN_C[module.__name__]
    *owners, name = place.split(".")
    owner = functools.reduce(getattr, owners, module)
    function = getattr(owner, name)
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        if isinstance(path := given.get(parameter), str | os.PathLike) and _is_watched() and _caller_is_the_user():
            _note_opened(Path(path).absolute(), is_written=given.get("mode", "r") != "r")
        return function(*args, **kwargs)

    setattr(owner, name, reporting)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename", "os.listdir", "os.scandir"):
        return
    file = arguments[1] if event == "os.rename" else arguments[0]
    if file is None or isinstance(file, int):
        return
    name, is_written = os.fsdecode(file), event == "os.rename" or (event == "open" and bool(arguments[2] & _WRITES))
    if not is_written:
        opened_files.list_read(name)
    elif name.endswith(".py") and _caller_is_a_package():
        _written_by_packages.add(Path(name).resolve())
    if event in ("open", "os.rename") and _is_watched() and _caller_is_the_user():
        _note_opened(Path(name).absolute(), is_written=is_written)


def _is_watched() -> bool:
    return SourceFileLoader.get_code is _get_code and not (_is_paused or _is_reading_data)


def _note_opened(path: Path, *, is_written: bool) -> None:
    real = path.resolve()
    is_ours = real in contents or real.is_relative_to(_PACKAGE) or real.is_relative_to(_STANDARD_LIBRARY)
    is_foreign = _is_installed(str(real)) or str(real).startswith(_OF_THE_SYSTEM)
    if not (is_ours or is_foreign or any(part.startswith(_TORCH_CACHES) for part in real.parts)):
        opened_files.note(path.parent.resolve() / path.name, is_written=is_written)  # a link may be pointed elsewhere


def _caller_is_the_user() -> bool:
    """Tell whether code of the user's that we called has asked for this: itself, or through a library that it calls."""
    is_the_users = False
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if file == __file__ and frame.f_code.co_name in ("_audit", "reporting", "exec_module", "_caller_is_the_user"):
            continue
        if file.startswith(_OUR_SOURCE):
            return is_the_users
        if not is_the_users and (file.startswith("<frozen importlib") or file.endswith(_SHOW_SOURCE)):
            return False
        is_the_users |= _is_the_users(frame)
    return False


def _caller_is_a_package() -> bool:
    """Tell whether the nearest caller outside this module and Python's own library is another installed package."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if file == __file__ or file.startswith("<frozen "):
            continue
        if _is_installed(file):
            return not Path(file).resolve().is_relative_to(_PACKAGE)
        if not Path(file).resolve().is_relative_to(_STANDARD_LIBRARY):
            break
    return False


def is_installed(item: type | FunctionType) -> bool:
    """Tell whether a class or function belongs to Python, to this package or to an installed one."""
    module = sys.modules.get(item.__module__)
    return item.__module__ != "__main__" and module is not None and user_file(module) is None


def names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that code names, with those of the functions inside it."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)

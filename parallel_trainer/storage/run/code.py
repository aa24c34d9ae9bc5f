"""code/: copies of the user's files, as they ran.

run.json lists those that were known when the folder was made. A file that is first imported while a fold trains is
copied by whichever process imports it, and is listed in late-code/. Every later process runs that copy.
"""

import functools
import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from parallel_trainer.storage.files.atomic import read_json, storing, unreadable, write_bytes
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.record import CodeFile
from parallel_trainer.support import user_code


def module_file(path: Path, module: str) -> str:
    """Return where an import of `module` looks for its file."""
    return module.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")


def copy_name(path: Path, module: str) -> str:
    """Return where a file that is imported lazily goes in code/, so that the same import finds it there."""
    name = module_file(path, module)
    if path.as_posix().endswith(f"/{name}"):
        return name
    # It was loaded by its path, most likely from beside another of the user's files.
    roots = [root for entry in sys.path if entry and path.is_relative_to(root := Path(entry).resolve())]
    return path.relative_to(max(roots, key=lambda root: len(root.parts))).as_posix() if roots else path.name


def code_files(run: RunFolder) -> dict[str, CodeFile]:
    """Return every file of code/ by its name there."""
    late = dict(read_json(path) for path in sorted(run.late_code.glob("*.json")))
    return {name: entry for name, entry in late.items() if (run.code / name).is_file()} | run.record["code"]


def read_copy(run: RunFolder, name: str) -> bytes:
    try:
        return (run.code / name).read_bytes()
    except OSError as error:
        raise unreadable(run.code / name, error) from None


def code_entries(names: Mapping[Path, str], named: Mapping[str, Path]) -> dict[str, CodeFile]:
    """Return the record's entries for files that go by these `names`. `named` has the config's names for some."""
    code: dict[str, CodeFile] = {}
    for path, name in names.items():
        while name in code:
            name = name.removesuffix(".py") + "_.py"
        code[name] = {"from": str(path), "named": [given for given, at in named.items() if at == path]}
    return code


def copy_late_imports(run: RunFolder) -> None:
    """Copy the user's files that the record lacks: now, and as this process or its children import them."""
    user_code.on_import = functools.partial(_copy_late, run)
    for path in list(user_code.imported):
        _copy_late(run, path)


def _copy_late(run: RunFolder, path: Path) -> None:
    name, recorded = copy_name(path, user_code.imported[path]), run.record["code"]
    if name in recorded or any(entry["from"] == str(path) for entry in recorded.values()):
        return
    if not (copy := run.code / name).exists():
        entry = json.dumps([name, {"from": str(path), "named": []}]).encode()
        _create(run.late_code / f"{xxhash.xxh3_64_hexdigest(name.encode())}.json", entry)
        _create(copy, user_code.content(path))
    user_code.contents[path] = copy.read_bytes()


def _create(path: Path, content: bytes) -> None:
    """Of several processes that make one file at once, the first wins."""
    own = path.with_name(f".{path.name}.{os.uname().nodename}.{os.getpid()}")
    write_bytes(own, content)
    with storing(path):
        with suppress(FileExistsError):
            path.hardlink_to(own)
        own.unlink()

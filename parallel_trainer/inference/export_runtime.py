"""Copies load.py into an export, with the modules of this package that it imports."""

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path

from parallel_trainer.storage.files.atomic import write_text

PACKAGE = __name__.partition(".")[0]

_ROOT = Path(__file__).parents[1]
_LOAD = Path("inference/exported/load.py")


def write_runtime(output: Path) -> None:
    """The copy is named after its content, so it clashes with neither an installed trainer nor another export."""
    sources: dict[Path, str] = {}
    pending = [_LOAD]
    while pending:
        if (path := pending.pop()) not in sources:
            sources[path] = (_ROOT / path).read_text(encoding="utf-8")
            pending += _imported_by(sources[path])
    name = f"{PACKAGE}_{hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:8]}"
    for folder in {folder for path in sources for folder in path.parents}:
        write_text(output / "runtime" / name / folder / "__init__.py", "")
    for path, text in sources.items():
        place = output / "load.py" if path == _LOAD else output / "runtime" / name / path
        write_text(place, text.replace(f"from {PACKAGE}", f"from {name}"))


def _imported_by(source: str) -> Iterator[Path]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (names := (node.module or "").split("."))[0] == PACKAGE:
            modules = [names[1:], *([*names[1:], alias.name] for alias in node.names)]
            yield from (path for parts in modules if (_ROOT / (path := Path("/".join(parts) + ".py"))).is_file())

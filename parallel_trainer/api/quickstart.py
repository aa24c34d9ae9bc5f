"""`inspect` and `init`, as functions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from parallel_trainer import operations
from parallel_trainer.api.objects import PathLike
from parallel_trainer.interface.results import RunResult
from parallel_trainer.processes.fresh_interpreter import call_in_subprocess
from parallel_trainer.quickstart.inspect import Inspection, inspect_path
from parallel_trainer.terminal.progress import Display


def inspect(path: PathLike | RunResult, *, set: Mapping[str, Any] | None = None) -> Inspection:
    """Describe a data file, a folder of images or a run. `set` takes keys such as `data.table.name`."""
    return inspect_path(path.run if isinstance(path, RunResult) else Path(path), set or {})


def init(
    data: PathLike,
    *,
    target: str | int | Sequence[str | int] = (),
    output: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
) -> Path:
    """Write a working config for the data, and return its path. Without `target`, a guess is made and printed."""
    targets = [str(name) for name in ([target] if isinstance(target, str | int) else target)]
    arguments = Path(data), targets, Path(output) if output else None, dict(set or {})
    return call_in_subprocess(operations.init, arguments, Display())

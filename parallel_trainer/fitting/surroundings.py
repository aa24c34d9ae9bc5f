"""What a fit finds around it, so that its result follows from its fold alone: seeds, threads, and files of its own."""

import functools
import importlib
import inspect
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from parallel_trainer.support import opened_files, user_code
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.user_code import names_in

_LOGS = {".csv", ".tsv", ".log", ".txt", ".yaml", ".lock"}  # which loggers read back


def seed_all(seed: int) -> None:
    """As a script's own `seed_everything` does, so that a plain loop can repeat a fold."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` spends milliseconds on devices that are absent
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def preload(function: Any) -> None:
    """Import once what would take each fold's process a second: for its first optimizer, and for a split."""
    importlib.import_module("torch._dynamo")
    if not inspect.isfunction(function) or "split" in names_in(function.__code__):
        importlib.import_module("sklearn.model_selection")


@contextmanager
def own_surroundings(folder: Path, temporary: Path, threads: int) -> Iterator[None]:
    """`folder` is emptied."""
    begun = time.time_ns() - 20_000_000  # files' times come from a clock that lags
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, folder)
        stack.enter_context(chdir(Path.cwd()))
        stack.callback(torch.set_num_threads, 1)
        torch.set_num_threads(threads)
        stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        tempfile.tempdir = str(temporary)
        stack.callback(setattr, opened_files, "is_exempt", None)
        opened_files.is_exempt = functools.partial(_is_own_file, folder.resolve(), temporary.resolve(), begun)
        stack.callback(setattr, SourceFileLoader, "exec_module", plain := SourceFileLoader.exec_module)
        SourceFileLoader.exec_module = _keeping_generators(plain)  # type: ignore[method-assign]
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _keeping_generators(plain: Callable[..., None]) -> Any:
    """Some libraries draw numbers as they load. Whether one is loaded already must not matter."""

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        plain(loader, module)
        if user_code.user_file(module) is None:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])

    return exec_module


def _is_own_file(folder: Path, temporary: Path, begun: int, path: Path, is_written: bool) -> bool:
    """Refuses to read what was written meanwhile elsewhere, as "best.pt" is by every fold that runs beside this one."""
    if path.is_relative_to(folder) or path.is_relative_to(temporary):
        return True
    if is_written or not path.is_file() or opened_files.version_of(path).changed < begun:
        return False
    if path.suffix in _LOGS or any("cache" in part.lower() for part in path.parts):
        return False
    raise InputError(
        f"fit reads {path}, which was written while it ran, and other folds may write it too. Keep such files in "
        f'fold.dir, as in fold.dir / "{path.name}".',
        "fit",
    )

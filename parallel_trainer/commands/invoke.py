"""Starts a command's work once its input is checked. Only here may torch and NumPy begin to load."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from parallel_trainer.support.environment import PORTABLE, is_portable

Result = TypeVar("Result")


def enter_portable_mode() -> bool:
    """Put this process in portable mode. False if it is too late for that."""
    if not {"numpy", "torch"} & sys.modules.keys():
        os.environ.update(PORTABLE)
    return is_portable()


def call(operation: Callable[[], Callable[..., Result]], *arguments: Any, portable: bool = False) -> Result:
    """Run one of `operations`, and show its progress."""
    in_this_process = not portable or enter_portable_mode()

    from parallel_trainer.processes.fresh_interpreter import call_in_subprocess, load
    from parallel_trainer.terminal.progress import Display

    with Display() as display:
        if in_this_process:
            return load(operation)(*arguments, display)
        return call_in_subprocess(operation, arguments, display, portable=True)

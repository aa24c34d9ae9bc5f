"""Starts a command's work once its input is checked. Only here may torch and NumPy begin to load."""

import os
import sys
from typing import Any

from parallel_trainer.environment import PORTABLE, is_portable


def enter_portable_mode() -> bool:
    """Put this process in portable mode. False if it is too late for that."""
    if not {"numpy", "torch"} & sys.modules.keys():
        os.environ.update(PORTABLE)
    return is_portable()


def call(function: str, *arguments: Any, portable: bool = False) -> Any:
    """Return `function(*arguments, emit)`, and show its progress. `function` is `module:name` within this package."""
    here = not portable or enter_portable_mode()

    from parallel_trainer.experiment.bridge import call_elsewhere, find_at_start
    from parallel_trainer.terminal.progress import Display

    with Display() as display:
        return (
            find_at_start(function)(*arguments, display)
            if here
            else call_elsewhere(function, arguments, display, portable=True)
        )

"""A debugger needs the terminal, which only the process that the user started has."""

import os
import sys
import traceback
from typing import Any

from parallel_trainer.errors import NO_DEBUGGER, TrainingError


def refuse_breakpoints() -> None:
    """Call it in a process without a terminal. A debugger that PYTHONBREAKPOINT names may need none."""
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _refuse


def _refuse(*args: Any, **kwargs: Any) -> None:
    place = traceback.extract_stack(limit=2)[0]
    raise TrainingError(f"breakpoint() was called at {place.filename}:{place.lineno}. {NO_DEBUGGER}")

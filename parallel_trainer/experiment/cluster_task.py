"""What runs inside a Dask worker. It loads no torch: a worker has threads, and its own environment."""

import pickle
import signal
import time
from typing import Any

from parallel_trainer.errors import Stopped, TrainerError
from parallel_trainer.experiment.bridge import call_elsewhere
from parallel_trainer.experiment.events import Advance, Message

_ADVANCE_SECONDS = 1.0  # every message passes through the scheduler


def call(topic: str, portable: bool, function: str, *arguments: Any) -> Any:
    """Call a function in a fresh interpreter, and publish its messages under `topic`. Our errors are returned."""
    from distributed import get_worker

    worker, advanced_at = get_worker(), 0.0
    task = worker.state.tasks[worker.get_current_task()]

    def emit(message: Message) -> None:
        nonlocal advanced_at
        if task.state == "cancelled":  # the client has stopped or gone, and Dask cannot interrupt a thread
            raise Stopped(signal.SIGTERM)
        if isinstance(message, Advance):
            if time.monotonic() - advanced_at < _ADVANCE_SECONDS:
                return
            advanced_at = time.monotonic()
        worker.log_event(topic, pickle.dumps(message))

    try:
        return call_elsewhere(function, arguments, emit, portable=portable)
    except TrainerError as error:
        return error

"""What runs inside a Dask worker. It loads no torch: a worker has threads, and its own environment."""

import pickle
import signal
import time
from collections.abc import Callable
from typing import Any

from parallel_trainer.interface.events import Advance, Message
from parallel_trainer.processes.fresh_interpreter import Operation, call_in_subprocess
from parallel_trainer.support import private_api
from parallel_trainer.support.errors import Stopped, TrainerError

_ADVANCE_SECONDS = 1.0  # every message passes through the scheduler


def call(topic: str, operation: Operation[Any], *arguments: Any) -> Any:
    """Call an operation in a fresh interpreter, and publish its messages under `topic`. Our errors are returned."""
    from distributed import get_worker

    worker, advanced_at = get_worker(), 0.0
    is_cancelled = private_api.dask_cancellation(worker)

    def emit(message: Message) -> None:
        nonlocal advanced_at
        if is_cancelled():  # the client has stopped or gone, and Dask cannot interrupt a thread
            raise Stopped(signal.SIGTERM)
        if isinstance(message, Advance):
            if time.monotonic() - advanced_at < _ADVANCE_SECONDS:
                return
            advanced_at = time.monotonic()
        worker.log_event(topic, pickle.dumps(message))

    try:
        return call_in_subprocess(operation, arguments, emit)
    except TrainerError as error:
        return error


def worker_platform() -> Callable[..., Any]:
    from parallel_trainer.execution import dask_fold

    return dask_fold.worker_platform


def train_fold() -> Callable[..., Any]:
    from parallel_trainer.execution import dask_fold

    return dask_fold.train_fold

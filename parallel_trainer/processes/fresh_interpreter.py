"""Runs a coordinator in a fresh interpreter, and brings back its messages and its result.

The caller's process may have used threads, CUDA or another hash seed, and has generators of its own. A fresh
interpreter sees none of that, changes none of it, and never imports the caller's `__main__`.
"""

import gc
import importlib
import io
import pickle
import random
import signal
import socket
import subprocess
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np

from parallel_trainer.interface.events import Emit
from parallel_trainer.processes.channel import Channel
from parallel_trainer.processes.signals import STOP_SIGNALS, exit_immediately, refuse_breakpoints
from parallel_trainer.support import errors, user_code
from parallel_trainer.support.environment import coordinator_environment, die_with_parent
from parallel_trainer.support.errors import InputError, Stopped, TrainerError, TrainingError

Result = TypeVar("Result")

Operation = Callable[[], Callable[..., Result]]
"""Imports a function and returns it, as those of `operations` do."""

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


class _Returned(NamedTuple):
    value: Any


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A function that names torch.backends.cudnn drags that module along, and its class is not one that is known.
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            return importlib.import_module, (value.__name__,)
        # CUDA must not start in a process that forks, so what lies on a GPU arrives on the CPU.
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor and value.is_cuda:
            return value.detach().cpu().requires_grad_(value.requires_grad).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def pickled(arguments: tuple[Any, ...]) -> bytes:
    try:
        _Pickler(content := io.BytesIO()).dump(arguments)
        return content.getvalue()
    except Exception as error:
        raise InputError(
            f"An object in the config cannot be sent to the workers: {error}. "
            "Open files, locks and the like must be made inside the function that uses them."
        ) from None


def call_in_subprocess(operation: Operation[Result], arguments: tuple[Any, ...], emit: Emit) -> Result:
    """Return `operation()(*arguments, emit)`.

    If `emit` raises `Stopped`, the function is told to stop, as by Ctrl-C.
    """
    payload = pickled(arguments)
    ours, theirs = socket.socketpair()
    with theirs:
        # In a session of its own, so that a Ctrl-C reaches it once, from here.
        process = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
            env=coordinator_environment(),
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    channel = Channel(ours)
    try:
        channel.send((operation, payload))
        while not isinstance(message := channel.receive(), _Returned | TrainerError):
            emit(message)
        process.wait()
    except ConnectionError:
        raise TrainingError(f"The coordinator ended with status {process.wait()}. Call again to continue.") from None
    except (KeyboardInterrupt, Stopped):
        process.send_signal(signal.SIGINT)
        while ours.recv(2**16):  # until it has saved and gone
            pass
        raise
    finally:
        ours.close()
        process.kill()
        process.wait()
    if isinstance(message, TrainerError):
        raise message
    return message.value


def call_in_process(operation: Operation[Result], arguments: tuple[Any, ...], emit: Emit) -> Result:
    """As `call_in_subprocess`, but in this process, where a debugger can follow."""
    with callers_state_kept(), user_code.tracking():
        return operation()(*arguments, emit)


def serve() -> None:
    die_with_parent()
    refuse_breakpoints()
    for number in STOP_SIGNALS:
        signal.signal(number, exit_immediately)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    with suppress(ConnectionError):
        operation, payload = channel.receive()
        try:
            function = load(operation)
            user_code.track()  # unpickling imports the modules of the user's classes
            reply: _Returned | TrainerError = _Returned(function(*pickle.loads(payload), channel.send))
        except Exception as error:
            reply = errors.picklable_error(error)
        channel.send(reply)
        if isinstance(reply, Stopped):
            sys.exit(reply.exit_status)


def load(operation: Operation[Result]) -> Callable[..., Result]:
    """Import an operation, in a process of our own."""
    gc.disable()  # imports make no garbage, and the collector would search their objects again and again
    try:
        return operation()
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def callers_state_kept() -> Iterator[None]:
    import torch

    from parallel_trainer import exact

    threads, dtype, path = torch.get_num_threads(), torch.get_default_dtype(), list(sys.path)
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    of_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # which addresses seed too
    torch.set_default_dtype(torch.float32)
    try:
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(torch.autograd.is_multithreading_enabled()):
            yield
    finally:
        exact.switch(False)
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)
        sys.path[:] = path
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
        torch.cuda.set_rng_state_all(of_gpus)

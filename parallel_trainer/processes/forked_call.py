"""Calls a function in a silent copy of this process, so that neither a crash nor a side effect reaches the run."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from parallel_trainer.processes.channel import Channel
from parallel_trainer.processes.supervision import SHARD_TRIES
from parallel_trainer.support.environment import die_with_parent

Result = TypeVar("Result")


def call_in_fork(function: Callable[[], Result], timeout_seconds: float) -> Result | None:
    """Return None if the function raises or hangs, or if its process is lost in every try."""
    for _ in range(SHARD_TRIES):
        ours, theirs = socket.socketpair()
        if (pid := os.fork()) == 0:
            _answer(function, theirs)
        theirs.close()
        ours.settimeout(timeout_seconds)
        try:
            with suppress(ConnectionError):
                return Channel(ours).receive()
        except TimeoutError:
            return None
        finally:
            ours.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return None


def _answer(function: Callable[[], object], connection: socket.socket) -> NoReturn:
    result = None
    try:
        die_with_parent()
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        sys.breakpointhook = lambda *args, **kwargs: None
        result = function()
    finally:
        with suppress(Exception):
            Channel(connection).send(result)
        os._exit(0)

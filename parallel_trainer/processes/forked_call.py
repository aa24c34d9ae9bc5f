"""Calls a function in a silent copy of this process, so that neither a crash nor a side effect reaches the run.

A call gives the function's result or an error. A lost or slow process is never an answer. This module loads no torch.
"""

import functools
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

from parallel_trainer.processes.channel import Channel
from parallel_trainer.processes.signals import STOP_SIGNALS
from parallel_trainer.processes.supervision import SHARD_TRIES, describe_exit
from parallel_trainer.support.environment import die_with_parent
from parallel_trainer.support.errors import MachineError, TrainerError, picklable_error

Result = TypeVar("Result")


class ProcessLost(MachineError):
    """A forked call crashed in every try, or took too long."""


class Fork:
    """A copy of this process that runs `target` with its end of `channel`, and dies with this one."""

    def __init__(self, target: Callable[[Channel], None]) -> None:
        ours, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            ours.close()
            _run(target, Channel(theirs))
        theirs.close()
        self.channel = Channel(ours)

    def end(self) -> str:
        """Kill the process if it still runs, wait until it is gone, and say how it ended."""
        self.channel.socket.close()
        os.kill(self.pid, signal.SIGKILL)
        return describe_exit(os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]))


def call_in_fork(function: Callable[[], Result], task: str, timeout_seconds: float | None = None) -> Result:
    """Return what `function` returns, or raise what it raises. `task` completes "The process that …"."""
    for _ in range(SHARD_TRIES):
        fork = Fork(functools.partial(_answer, function))
        fork.channel.socket.settimeout(timeout_seconds)
        try:
            answer: Result | TrainerError = fork.channel.receive()
        except TimeoutError:
            raise ProcessLost(
                f"The process that {task} took longer than {timeout_seconds:g} s. If it is just slow, raise "
                "workers.timeout_seconds; otherwise run with --debug to see where it hangs."
            ) from None
        except ConnectionError:
            continue
        finally:
            ending = fork.end()
        if isinstance(answer, TrainerError):
            raise answer
        return answer
    raise ProcessLost(
        f"The process that {task} was lost {SHARD_TRIES} times. The last {ending}. "
        "Run with --debug to do its work in one process."
    )


def _answer(function: Callable[[], object], channel: Channel) -> None:
    try:
        channel.send(function())
    except Exception as error:
        channel.send(picklable_error(error))


def _run(target: Callable[[Channel], None], channel: Channel) -> NoReturn:
    try:
        die_with_parent()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        sys.breakpointhook = lambda *args, **kwargs: None
        target(channel)
    finally:
        os._exit(1)

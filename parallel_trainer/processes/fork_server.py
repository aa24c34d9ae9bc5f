"""Starts and ends processes, by forking an idle server that holds torch, the data and the user's code.

    owner ──fork──▶  server  ──fork──▶ child
      │                ▲                 ▲
      ├──── status ────┘                 │     status: the child's pid, and later its exit code
      └──── channel ─────────────────────┘

The server is forked before any training, so children never inherit threads or half-done work, and they share
the data with it. Any child may ask for children too. Ownership is by socket: when the status socket of a child
closes, for whatever reason, the server kills that child; when the owner goes, it kills them all.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from parallel_trainer.processes.channel import Channel
from parallel_trainer.processes.signals import refuse_breakpoints
from parallel_trainer.processes.supervision import describe_exit
from parallel_trainer.support.environment import die_with_parent
from parallel_trainer.support.errors import TrainingError

_FORK = multiprocessing.get_context("fork")
_NUMBER = struct.Struct("q")
_MOST_REOPENINGS = 5
_TIMEOUT_SECONDS = 60  # with the server itself

Target = Callable[[Channel, "ForkServer"], None]


class Child:
    """The owner's handle on a process."""

    def __init__(self, channel: socket.socket, status: socket.socket) -> None:
        self.channel = Channel(channel)
        self.status = status  # readable once the process has ended
        status.settimeout(_TIMEOUT_SECONDS)
        self.pid = self._read_number()

    def end(self) -> str:
        """Kill the process if it still runs, wait until it is gone, and say how it ended."""
        with self.status, self.channel.socket:
            try:
                self.status.shutdown(socket.SHUT_WR)
                code = self._read_number()
            except OSError:
                return "was lost"
        return describe_exit(code)

    def _read_number(self) -> int:
        if len(data := self.status.recv(_NUMBER.size)) < _NUMBER.size:
            raise ConnectionResetError
        return _NUMBER.unpack(data)[0]


class ForkServer:
    """Children find `context` as it was when the server was made."""

    def __init__(self, context: Any) -> None:
        self.context = context
        self._owner = os.getpid()
        self._open()

    def start(self, target: Target) -> Child:
        """Run `target(channel, server)` in a new process."""
        try:
            for _ in range(_MOST_REOPENINGS if os.getpid() == self._owner else 1):
                with suppress(OSError):
                    return self._request(target)
                if os.getpid() == self._owner:  # the server itself may have been killed, and so may the next
                    self.close()
                    self._open()
            return self._request(target)
        except OSError as error:
            raise TrainingError(
                f"Cannot start a worker: {error.strerror or 'fork failed'}. "
                "Lower --threads, or raise the limits on processes and open files that `ulimit -a` shows."
            ) from None

    def close(self) -> None:
        self._owner_socket.close()
        self._requests.close()
        self._process.join(5)
        self._process.kill()
        self._process.join()

    def _request(self, target: Target) -> Child:
        (channel, their_channel), (status, their_status) = socket.socketpair(), socket.socketpair()
        with their_channel, their_status:
            socket.send_fds(self._requests, [pickle.dumps(target)], [their_channel.fileno(), their_status.fileno()])
        return Child(channel, status)

    def _open(self) -> None:
        # Datagrams arrive whole, so any number of processes can share this socket without a lock.
        self._requests, inbox = socket.socketpair(type=socket.SOCK_DGRAM)
        self._owner_socket, owner_socket = socket.socketpair()
        gc.freeze()  # or the collector would touch, and so copy, every page of objects in every child
        self._process = _FORK.Process(target=self._serve, args=(inbox, owner_socket), name="server")
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            with inbox, owner_socket:
                self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _serve(self, inbox: socket.socket, owner_socket: socket.socket) -> None:
        # Ctrl-C and a cluster's SIGTERM reach every process. Only the owner acts on them, by saving first.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
        die_with_parent()
        self._owner_socket.close()
        children: dict[socket.socket, BaseProcess] = {}
        while True:
            ready = wait([owner_socket, inbox, *children, *(child.sentinel for child in children.values())])
            for status, child in list(children.items()):
                if owner_socket in ready or status in ready or child.sentinel in ready:
                    _reap(children.pop(status), status)
            if owner_socket in ready:
                return
            if inbox in ready:
                message, descriptors, _, _ = socket.recv_fds(inbox, 4096, 2)
                channel, status = (socket.socket(fileno=descriptor) for descriptor in descriptors)
                inherited = [inbox, owner_socket, status, *children]
                child = _FORK.Process(target=self._run, args=(pickle.loads(message), channel, inherited))
                with channel:
                    child.start()
                children[status] = child
                with suppress(OSError):
                    status.send(_NUMBER.pack(child.pid))

    def _run(self, target: Target, channel: socket.socket, inherited: list[socket.socket]) -> None:
        die_with_parent()
        refuse_breakpoints()
        for other in inherited:
            other.close()
        with suppress(ConnectionError):  # the owner has gone
            target(Channel(channel), self)


def _reap(child: BaseProcess, status: socket.socket) -> None:
    child.kill()
    child.join()
    with status, suppress(OSError):
        status.send(_NUMBER.pack(child.exitcode))
    child.close()

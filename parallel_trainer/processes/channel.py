"""Messages between two processes. Each pair has its own socket, so one death leaves no lock or queue stuck."""

import os
import pickle
import select
import socket
import time
from collections.abc import Sequence
from typing import Any

_HEADER_BYTES = 8


class Channel:
    """Raises OSError, of one kind or another, when the other end is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, message: Any) -> None:
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(len(payload).to_bytes(_HEADER_BYTES, "little") + payload)

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(_HEADER_BYTES), "little")))

    def send_descriptors(self, descriptors: Sequence[int]) -> None:
        socket.send_fds(self.socket, [b"."], descriptors)

    def receive_descriptors(self, count: int) -> list[int]:
        descriptors = socket.recv_fds(self.socket, 1, count)[1]
        if len(descriptors) < count:
            raise ConnectionResetError
        return descriptors

    def ready(self) -> bool:
        return bool(self._poller.poll(0))

    def spin(self, seconds: float) -> None:
        """Wait for a message without sleeping, for a short while: waking a sleeping core is slow."""
        deadline = time.perf_counter() + seconds
        while not self._poller.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()

    def _read(self, size: int) -> bytes | bytearray:
        first = self.socket.recv(size)
        if len(first) == size:
            return first
        data = bytearray(first)
        while len(data) < size:
            if not (more := self.socket.recv(min(size - len(data), 2**20))):
                raise ConnectionResetError
            data += more
        return data

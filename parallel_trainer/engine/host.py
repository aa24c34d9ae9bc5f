"""What an engine needs from the process that runs it."""

from collections.abc import Sequence
from typing import Protocol

from parallel_trainer.interface.events import Emit, Message, Notice
from parallel_trainer.processes.signals import StopRequest


class Host(Protocol):
    workers: int
    """How many workers the fold may use now. It can grow while the fold runs."""

    gpus: Sequence[str]
    """The device of each of those workers, or nothing on the CPU. The first is the coordinator's too."""

    is_supervised: bool
    """Whether another process takes the fold up if this one dies. Then this one may compute shards beside workers."""

    def check(self) -> None:
        """Called often, between shards and while waiting. Raises `Stopped` to abandon the round."""

    def emit(self, message: Message) -> None: ...

    def warn(self, message: str) -> None:
        """Warn of something that leaves the result as it is, such as a lost worker."""


class LocalHost:
    """Hosts a fold in the process that the user started."""

    is_supervised = False

    def __init__(self, workers: int, stop: StopRequest, emit: Emit, gpus: Sequence[str] = ()) -> None:
        self.workers = workers
        self.gpus = gpus
        self.stop = stop
        self._emit = emit

    def check(self) -> None:
        self.stop.check()

    def emit(self, message: Message) -> None:
        self._emit(message)

    def warn(self, message: str) -> None:
        self._emit(Notice(message, warning=True, passing=True))

"""What an engine needs from whoever runs it."""

from collections.abc import Sequence
from typing import Protocol


class Host(Protocol):
    workers: int
    """How many workers the fold may use now. It can grow while the fold runs."""

    gpus: Sequence[str]
    """The device of each of those workers, or nothing on the CPU. The first is the coordinator's too."""

    def check(self) -> None:
        """Called often, between shards and while waiting. Raises `Stopped` to abandon the round."""

    def warn(self, message: str) -> None: ...

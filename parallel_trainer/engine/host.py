"""What an engine needs from whoever runs it."""

from typing import Protocol


class Host(Protocol):
    workers: int
    """How many workers the fold may use now. It can grow while the fold runs."""

    def check(self) -> None:
        """Called often, between shards and while waiting. Raises `Stopped` to abandon the round."""

    def warn(self, message: str) -> None: ...

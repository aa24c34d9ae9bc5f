"""When a loss may read a tensor's value: not on a GPU, where that waits, and not while a shard is recorded."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from parallel_trainer.support import private_api

_recording = False


@contextmanager
def recording() -> Iterator[None]:
    global _recording
    _recording = True
    try:
        yield
    finally:
        _recording = False


def can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and not _recording


def require_in_replays(condition: Tensor) -> None:
    """Have each replay check that all of `condition` holds. A shard in which it does not is computed eagerly."""
    private_api.assert_true(condition.all())

"""When a loss may read a tensor's value: not on a GPU, where that waits, and not while a shard is traced."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from parallel_trainer.support import private_api

_tracing = False


@contextmanager
def tracing() -> Iterator[None]:
    global _tracing
    _tracing = True
    try:
        yield
    finally:
        _tracing = False


def is_tracing() -> bool:
    return _tracing


def can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and not _tracing


def require_in_traces(condition: Tensor) -> None:
    """Have the trace check that all of `condition` holds. A shard in which it does not is computed eagerly."""
    private_api.assert_true(condition.all())

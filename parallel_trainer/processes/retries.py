"""When work whose process was lost is tried again: for workers, for a pool's runners and for Dask's tasks."""

from collections import Counter
from collections.abc import Hashable

SHARD_TRIES = 3
"""A shard is short, so one that loses this many workers in a row is itself the cause."""

FOLD_TRIES = 10
"""A try at a fold may cover hours, and goes on from the checkpoint that the last one left."""


class Retries:
    def __init__(self, tries: int) -> None:
        self._tries = tries
        self._losses: Counter[Hashable] = Counter()

    def should_retry(self, work: Hashable) -> bool:
        """Count a lost try, and tell whether another is left."""
        self._losses[work] += 1
        return self._losses[work] < self._tries

    def losses(self, work: Hashable) -> int:
        return self._losses[work]

    def reset(self) -> None:
        self._losses.clear()

    @property
    def exhausted(self) -> str:
        return f"It was the last of {self._tries} tries."

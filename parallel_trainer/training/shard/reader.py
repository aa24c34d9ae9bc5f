"""Reads a shard's rows. For a slow source, a thread fetches the coming shards while this one is computed."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from parallel_trainer.data.reseeding import Reseeder
from parallel_trainer.data.user_batches import as_pair
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.protocol import Shard, Subset
from parallel_trainer.training.shard import hooks
from parallel_trainer.training.shard.device_feed import Feeder

_MOST_AHEAD = 64  # shards


class Reader:
    def __init__(self, fold: Fold, device: torch.device) -> None:
        self._feeder = None if device == torch.device("cpu") else Feeder(fold, device)
        self._trial = fold.trial
        self._dtype = fold.trial.dtype
        self._scalings = fold.scalings
        self._reseeder = Reseeder(fold.trial.transform)
        self._thread = ThreadPoolExecutor(1, "prefetch") if fold.trial.source.slow else None
        self._ahead: dict[bytes, Future[Any]] = {}

    def expect(self, shards: Iterable[Shard]) -> None:
        """Begin to fetch training shards that will be read soon, in this order, and forget any others."""
        if self._thread is None:
            return
        earlier, self._ahead = self._ahead, {}
        for shard, _ in zip(shards, range(_MOST_AHEAD), strict=False):
            key = shard.rows.tobytes()
            self._ahead[key] = earlier.get(key) or self._thread.submit(self._trial.source.fetch, shard.rows, True, 0)

    def read(self, shard: Shard, seed: int) -> tuple[Any, Any]:
        """Return `(inputs, target)` on the device. All that may draw random numbers runs on the caller's thread."""
        _shown(shard, "rows", shard.rows)
        if self._feeder is None:
            pair = self._read(shard, seed)
        elif self._feeder.holds_rows and self._trial.source_of(shard.subset) is self._trial.source:
            pair = self._feeder.gather(shard.rows)
        else:
            pair = self._feeder.upload(self._read(shard, seed))
        return _shown(shard, "data", pair)

    def _read(self, shard: Shard, seed: int) -> tuple[Any, Any]:
        trial, training = self._trial, shard.subset == Subset.TRAINING
        source = trial.source_of(shard.subset)
        ahead = self._ahead.pop(shard.rows.tobytes(), None) if self._ahead and training else None
        fetched = ahead.result() if ahead else source.fetch(shard.rows, training, seed)
        _shown(shard, "data.dataset", fetched)
        pair = _shown(shard, "data.collate", source.assemble(fetched, self._scalings, self._dtype))
        if not training or trial.transform is None:
            return pair
        self._reseeder.reseed(seed ^ 0x9E3779B9)  # not the dataset's seed, or both would draw alike
        return _shown(shard, "data.transform", as_pair(trial.transform(*pair), self._dtype, "data.transform"))

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(cancel_futures=True)


def _shown(shard: Shard, key: str, value: Any) -> Any:
    if hooks.active is not None:
        hooks.active.data(shard, key, value)
    return value

"""Reads a shard's rows onto its device, with the same values by every route.

For a slow source, a thread fetches the coming shards while this one is computed. A GPU gets its tensors from rows that
live there, or through pinned memory.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.runtime.batches import as_pair
from parallel_trainer.runtime.reseeding import Reseeder
from parallel_trainer.support.nested import map_leaves
from parallel_trainer.support.transfers import upload
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.types import hooks
from parallel_trainer.training.types.shards import Shard, Subset

RESIDENT_BYTES = 2**29
"""Inputs up to this size live on the device, once for each worker."""

_MOST_AHEAD = 64  # shards
_BLOCK_ROWS = 4096
_OVERLAP_BYTES = 2**20  # a smaller copy takes less time than a change of streams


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


class Feeder:
    """Gets tensors to a GPU."""

    def __init__(self, fold: Fold, device: torch.device) -> None:
        self._fold = fold
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._resident: Any = None
        source, data = fold.trial.source, fold.config.data
        values = source.description.rows * sum(map(math.prod, source.description.input_shapes))
        # The user's own functions expect CPU tensors, and may depend on which rows share a shard.
        plain = type(source) is ArraySource and not source.slow and data.collate is None and data.transform is None
        self.holds_rows = plain and values * fold.trial.dtype.itemsize <= RESIDENT_BYTES

    def gather(self, rows: np.ndarray) -> Any:
        """Return `(inputs, target)` from the rows on the device."""
        if self._resident is None:
            self._resident = self._load()
        index = upload(torch.tensor(rows), self._device)
        return map_leaves(lambda tensor: tensor.index_select(0, index), self._resident)

    def upload(self, value: Any) -> Any:
        return _map_tensors(self._send, value)

    def _send(self, tensor: Tensor) -> Tensor:
        if (
            self._stream is None
            or tensor.device.type != "cpu"
            or tensor.layout != torch.strided
            or tensor.nbytes < _OVERLAP_BYTES
        ):
            return upload(tensor, self._device)
        # On a stream of its own, the copy runs while the last shard's kernels still do.
        computing = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            arrived = upload(tensor.contiguous(), self._device)
        computing.wait_stream(self._stream)
        arrived.record_stream(computing)
        return arrived

    def _load(self) -> Any:
        trial, source = self._fold.trial, self._fold.trial.source
        rows = np.arange(source.description.rows)
        blocks = [
            source.assemble(source.fetch(rows[start : start + _BLOCK_ROWS], False, 0), self._fold.scalings, trial.dtype)
            for start in range(0, len(rows), _BLOCK_ROWS)
        ]
        return _map_tensors(lambda *pieces: torch.cat(pieces).to(self._device), *blocks)


def _map_tensors(function: Callable[..., Tensor], value: Any, *others: Any) -> Any:
    """As `map_leaves`, for a `function` that puts tensors on the device."""

    def moves_itself(item: Any) -> bool:  # as a packed sequence or a batch of graphs does
        return not isinstance(item, Mapping) and callable(getattr(item, "to", None))

    def move(item: Any, *partners: Any) -> Any:
        if isinstance(item, Tensor):
            return function(item, *partners)
        return item.to(function(torch.zeros(1)).device) if moves_itself(item) else item

    return map_leaves(move, value, *others, is_leaf=moves_itself)

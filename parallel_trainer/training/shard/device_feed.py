"""Gets a shard's tensors to a GPU: from rows that live there, or through pinned memory."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.nested import map_leaves
from parallel_trainer.training.fold import Fold
from parallel_trainer.transfers import upload

RESIDENT_BYTES = 2**29
"""Inputs up to this size live on the device, once for each worker."""

_BLOCK_ROWS = 4096
_OVERLAP_BYTES = 2**20  # a smaller copy takes less time than a change of streams


class Feeder:
    """Gives the same values by either way."""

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

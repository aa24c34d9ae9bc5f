"""Gets a shard's tensors to a GPU: from rows that live there, or through pinned memory."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.training.fold import Fold

RESIDENT_BYTES = 2**29
"""Inputs up to this size live on the device, once for each worker."""

_BLOCK_ROWS = 4096


class Feeder:
    """Gives the same values by either way."""

    def __init__(self, fold: Fold, device: torch.device) -> None:
        self._fold = fold
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._resident: Any = None
        source, data = fold.trial.source, fold.config.data
        values = source.description.rows * sum(map(math.prod, source.description.input_shapes))
        # The user's own functions expect CPU tensors, and may give other values for other company.
        plain = type(source) is ArraySource and not source.slow and data.collate is None and data.transform is None
        self.holds_rows = plain and values * fold.trial.dtype.itemsize <= RESIDENT_BYTES

    def gather(self, rows: np.ndarray) -> Any:
        """Return `(inputs, target)` from the rows on the device."""
        if self._resident is None:
            self._resident = self._load()
        index = self.upload(torch.tensor(rows))
        return map_tensors(lambda tensor: tensor.index_select(0, index), self._resident)

    def upload(self, value: Any) -> Any:
        return map_tensors(self._send, value)

    def _send(self, tensor: Tensor) -> Tensor:
        if self._stream is None or tensor.device.type != "cpu" or tensor.layout != torch.strided:
            return tensor.to(self._device)
        # On a stream of its own, the copy runs while the last shard's kernels still do.
        computing = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            arrived = tensor.contiguous().pin_memory().to(self._device, non_blocking=True)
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
        return map_tensors(lambda *pieces: torch.cat(pieces).to(self._device), *blocks)


def map_tensors(function: Callable[..., Tensor], value: Any, *others: Any) -> Any:
    """Apply `function` to each tensor within `value`, with its partners in `others`, which have the same form."""
    if isinstance(value, Tensor):
        return function(value, *others)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item, *(other[key] for other in others)) for key, item in value.items()}
    if callable(getattr(value, "to", None)):  # a packed sequence or a batch of graphs knows how to move itself
        return value.to(function(torch.zeros(1)).device)
    if isinstance(value, tuple | list):
        items = [map_tensors(function, *partners) for partners in zip(value, *others, strict=True)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value

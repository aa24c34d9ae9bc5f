"""BatchNorm under sharding: a layer normalises over its shard, and its running statistics follow the batch."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.support import private_api
from parallel_trainer.support.transfers import download
from parallel_trainer.training.types.reduction import Moments


class LayerCall(NamedTuple):
    """What one call of one layer saw of one shard: `Moments`, before they are read."""

    layer: int
    call: int
    values_per_channel: int
    moments: Tensor  # of shape (2, channels)


class BatchNorms:
    """Makes a model's BatchNorm layers report their shard's moments, in place of updating their buffers."""

    def __init__(self, model: nn.Module) -> None:
        kind = private_api.batch_norm_class()
        self.layers: list[Any] = [
            layer for layer in model.modules() if isinstance(layer, kind) and layer.running_mean is not None
        ]
        self._seen: list[LayerCall] = []
        self._calls: dict[int, int] = {}
        for number, layer in enumerate(self.layers):
            layer.forward = self._reporting(number, layer)

    def take_calls(self) -> list[LayerCall]:
        """Return what the layers saw since the last time."""
        seen, self._seen, self._calls = self._seen, [], {}
        return seen

    def advance(self, moments: Iterable[Moments], published: Callable[[nn.Module, str], np.ndarray]) -> None:
        """Advance the running statistics by one batch, given its shards' moments in shard order.

        For a stack, each array has a row for each member, and the moments hold the members' channels in turn.
        """
        calls: dict[tuple[int, int], list[Moments]] = {}
        for entry in moments:
            calls.setdefault((entry.layer, entry.call), []).append(entry)
        for (number, _), entries in sorted(calls.items()):
            layer = self.layers[number]
            mean, variance = published(layer, "running_mean"), published(layer, "running_var")
            batches = published(layer, "num_batches_tracked")
            batches += 1
            momentum = 1 / batches[..., None] if layer.momentum is None else layer.momentum
            batch_mean, batch_variance = _pooled(entries, mean.dtype)
            mean += momentum * (batch_mean.reshape(mean.shape) - mean)
            variance += momentum * (batch_variance.reshape(mean.shape) - variance)

    def _reporting(self, number: int, layer: Any) -> Callable[..., Any]:
        forward, buffers = layer.forward, private_api.own_buffers(layer)
        assert layer.running_mean is not None
        like, channels = layer.running_mean, layer.running_mean.numel()

        def reporting(inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not (layer.training and layer.track_running_stats):
                return forward(inputs, *args, **kwargs)
            # With a momentum of 1, the kernel leaves the moments that it computed anyway in the scratch buffers.
            own, momentum = dict(buffers), layer.momentum
            scratch = like.new_zeros(2, channels)
            buffers["running_mean"], buffers["running_var"] = scratch.unbind()
            buffers["num_batches_tracked"] = None
            layer.momentum = 1.0  # a plain assignment, which torch.compile follows
            try:
                outputs = forward(inputs, *args, **kwargs)
            finally:
                buffers.update(own)
                layer.momentum = momentum
            call = self._calls[number] = self._calls.get(number, 0) + 1
            count = inputs.numel() // channels
            if count:
                self._seen.append(LayerCall(number, call, count, scratch))
            return outputs

        return reporting


def captured(calls: list[LayerCall]) -> Callable[[], list[Moments]]:
    """Return a function that gives the calls' moments, once the device has caught up."""
    if not calls:
        return list
    joined = download(torch.cat([call.moments for call in calls], dim=1))
    stops = list(itertools.accumulate(call.moments.shape[1] for call in calls))

    def read() -> list[Moments]:
        values, edges = joined.numpy(), itertools.pairwise([0, *stops])
        return [Moments(*call[:3], values[:, a:b].tobytes()) for call, (a, b) in zip(calls, edges, strict=True)]

    return read


def _pooled(entries: list[Moments], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and unbiased variance of all the shards' values together."""
    joined = np.frombuffer(b"".join(entry.mean_and_variance for entry in entries), dtype)
    means, variances = joined.astype(np.float64).reshape(len(entries), 2, -1).swapaxes(0, 1)
    if len(entries) == 1:
        return means[0], variances[0]
    counts = np.array([[entry.values_per_channel] for entry in entries], dtype=np.float64)
    total = counts.sum()
    mean = (counts * means).sum(axis=0) / total
    return mean, ((counts - 1) * variances + counts * np.square(means - mean)).sum(axis=0) / (total - 1)

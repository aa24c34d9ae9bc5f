"""Takes over a model's BatchNorm layers, so that their statistics are the batch's however that is cut.

A layer leaves its buffers alone, and `advance` moves them by the batch's moments. In a shard that can exchange values
with the others, it normalises by those moments too.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from parallel_trainer.support import private_api
from parallel_trainer.support.transfers import download
from parallel_trainer.training.model.joined_batch_norm import normalise, pooled
from parallel_trainer.training.types.exchange import Call, Exchange
from parallel_trainer.training.types.reduction import Moments


class LayerCall(NamedTuple):
    """What one call of one layer saw of one shard: `Moments`, before they are read."""

    layer: int
    call: int
    values_per_channel: int
    moments: Tensor  # of shape (2, channels)


@dataclass
class ShardNorms:
    """What the layers know of the shard that is being computed."""

    exchange: Exchange | None = None
    anchors: list[Tensor] = field(default_factory=list)  # of the calls that were normalised over the batch
    seen: list[LayerCall] = field(default_factory=list)  # by the others
    calls: dict[int, int] = field(default_factory=dict)


def batch_norm_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, private_api.batch_norm_class())}


def normed_biases(model: nn.Module, parameters: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Pair the bias of the layer that was made before each BatchNorm with that BatchNorm's weight, by their numbers."""
    numbers = {id(parameter): at for at, parameter in enumerate(parameters)}
    layers = [layer for layer in model.modules() if not any(layer.children())]
    pairs = [
        (numbers.get(id(getattr(before, "bias", None))), numbers.get(id(norm.weight)))
        for before, norm in itertools.pairwise(layers)
        if isinstance(norm, private_api.batch_norm_class())
    ]
    return [(bias, scale) for bias, scale in pairs if bias is not None and scale is not None]


class BatchNorms:
    def __init__(self, model: nn.Module) -> None:
        named = batch_norm_layers(model)
        self.names, self.layers = list(named), list[Any](named.values())
        self.shard = ShardNorms()
        for number, layer in enumerate(self.layers):
            if isinstance(layer, nn.SyncBatchNorm):
                layer.__class__ = _unsynchronised(cast(type, type(layer)))
            layer.forward = self._taking_over(number, layer)

    def take_calls(self) -> list[LayerCall]:
        """Return what the layers saw since the last time."""
        seen, self.shard = self.shard.seen, ShardNorms()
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
            if not (entries := [entry for entry in entries if entry.values_per_channel]):  # no row came its way
                continue
            momentum = 1 / batches[..., None] if layer.momentum is None else layer.momentum
            batch_mean, batch_variance = _pooled(entries, mean.dtype)
            mean += momentum * (batch_mean.reshape(mean.shape) - mean)
            variance += momentum * (batch_variance.reshape(mean.shape) - variance)

    def _taking_over(self, number: int, layer: Any) -> Callable[..., Any]:
        forward, buffers = layer.forward, private_api.own_buffers(layer)
        like = layer.running_mean

        def taken_over(inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
            if self.shard.exchange is not None and (layer.training or like is None):
                return _outside_the_compiler(self._over_the_batch)(number, forward, inputs, *args, **kwargs)
            if like is None or not (layer.training and layer.track_running_stats):
                return forward(inputs, *args, **kwargs)
            # With a momentum of 1, the kernel leaves the moments that it computed anyway in the scratch buffers.
            own, momentum = dict(buffers), layer.momentum
            scratch = like.new_zeros(2, like.numel())
            buffers["running_mean"], buffers["running_var"] = scratch.unbind()
            buffers["num_batches_tracked"] = None
            layer.momentum = 1.0  # a plain assignment, which torch.compile follows
            try:
                return forward(inputs, *args, **kwargs)
            finally:  # also when a checkpoint ends its second forward pass here, which it does by an exception
                buffers.update(own)
                layer.momentum = momentum
                call = self.shard.calls[number] = self.shard.calls.get(number, 0) + 1
                self.shard.seen.append(LayerCall(number, call, inputs.numel() // like.numel(), scratch))

        return taken_over

    def _over_the_batch(self, number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the layer's own `forward`, which may be a subclass's, with another `batch_norm`."""
        shard, buffers = self.shard, private_api.own_buffers(self.layers[number])
        own = dict(buffers)

        def batch_norm(inputs: Tensor, running_mean: Any, running_var: Any, **options: Any) -> Tensor:
            buffers.update(own)  # before other shards have their turn
            if not options["training"] or not (running_mean is None or running_mean is own["running_mean"]):
                return functional.batch_norm(inputs, running_mean, running_var, **options)
            assert shard.exchange is not None
            call = Call(number, is_tracked=running_mean is not None)
            outputs, anchor = normalise(
                shard.exchange, call, inputs, options["weight"], options["bias"], options["eps"]
            )
            if anchor.requires_grad:
                shard.anchors.append(anchor)
            return outputs

        buffers["num_batches_tracked"] = None
        try:
            with _Replacing(batch_norm):
                return forward(*args, **kwargs)
        finally:
            buffers.update(own)


class _Replacing(TorchFunctionMode):
    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        self._batch_norm = batch_norm

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (self._batch_norm if function is functional.batch_norm else function)(*args, **kwargs or {})


def _outside_the_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled graph cannot wait for other shards. Asking for that in any case would import the compiler."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


class _Unsynchronised(nn.SyncBatchNorm):
    """Under torchrun, SyncBatchNorm would start collectives of its own."""

    forward = private_api.batch_norm_class().forward


@functools.cache
def _unsynchronised(kind: type) -> type:
    bases = (_Unsynchronised,) if kind is nn.SyncBatchNorm else (kind, _Unsynchronised)
    return type(kind.__name__, bases, {"__module__": kind.__module__})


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
    moments = joined.astype(np.float64).reshape(len(entries), 2, -1)
    if len(entries) == 1:
        return moments[0, 0], moments[0, 1]
    counts = [entry.values_per_channel for entry in entries]
    moments[:, 1] *= 1 - 1 / np.array(counts)[:, None]
    mean, variance = pooled(counts, moments)
    return mean, variance * (sum(counts) / (sum(counts) - 1))

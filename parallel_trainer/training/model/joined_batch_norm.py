"""BatchNorm over a batch whose shards are computed apart: a shard's side, and the sums over the shards.

    forward    each shard hands in its channels' means and variances, and is normalised by the batch's
    backward   each hands in Σg and Σg·x̂, and its gradient is  weight / std · (g − mean(g) − x̂ · mean(g·x̂))

The shards' parts are added in float64, in shard order. Their last two axes are the pair and the channel, and a stack
has its members before those.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.training.types.exchange import Call, Exchange, Request


def normalise(
    exchange: Exchange, call: Call, inputs: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the outputs, and an anchor: a backward pass from that takes part in this call's exchange."""
    if inputs.dtype in (torch.bfloat16, torch.float16):  # which torch's own kernels widen too
        outputs, anchor = normalise(exchange, call, inputs.float(), weight, bias, eps)
        return outputs.to(inputs.dtype), anchor
    found: tuple[Tensor, Tensor] = _Normalise.apply(inputs, weight, bias, eps, exchange, call)
    return found


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, exchange: Exchange, call: Call
    ) -> tuple[Tensor, Tensor]:
        count = x.numel() // x.shape[1]
        own = torch.stack(torch.batch_norm_update_stats(x, None, None, 0.0)) if count else x.new_zeros(2, x.shape[1])
        (moments,) = exchange(Request("moments", call, count, [own]))
        context.save_for_backward(x, weight, moments)
        context.settings = eps, exchange, call, count
        context.set_materialize_grads(False)
        return _scaled(x, weight, bias, moments, eps), x.new_zeros(())

    @staticmethod
    def backward(context: Any, g: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, weight, moments), (eps, exchange, call, count) = context.saved_tensors, context.settings
        g = torch.zeros_like(x) if g is None else g
        if torch.is_grad_enabled():  # as under a gradient penalty
            gradients = _differentiable_gradients(g, x, weight, eps, exchange, call)
        else:
            mean, variance = moments.unbind()
            scale = variance.add(eps).rsqrt_()
            sums = _sums(g, x, mean, scale, eps) if count else x.new_zeros(2, x.shape[1]).unbind()
            gradients = None, *sums
            if context.needs_input_grad[0]:
                (negated_means,) = exchange(Request("gradient sums", call, count, [torch.stack(sums)]))
                scale = scale if weight is None else scale * weight
                slope, offset = negated_means.mul(scale).unbind()
                correction = _scaled(x, slope, offset, moments, eps)
                gradients = correction.addcmul_(g, _by_channel(scale, x)), *sums
        needed = context.needs_input_grad
        return *(own if needed[at] else None for at, own in enumerate(gradients)), None, None, None


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None, moments: Tensor, eps: float) -> Tensor:
    if not x.numel():
        return x.clone()
    return torch.native_batch_norm(x, weight, bias, moments[0], moments[1], False, 0.0, eps)[0]


def _sums(g: Tensor, x: Tensor, mean: Tensor, scale: Tensor, eps: float) -> tuple[Tensor, ...]:
    """Return Σg·x̂ and Σg, which are the shard's gradients of the weight and of the bias."""
    backward = torch.ops.aten.native_batch_norm_backward.default
    sums: tuple[Tensor, ...] = backward(g, x, scale, None, None, mean, scale, True, eps, [False, True, True])[1:]
    return sums


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


def _differentiable_gradients(
    g: Tensor, x: Tensor, weight: Tensor | None, eps: float, exchange: Exchange, call: Call
) -> tuple[Tensor | None, ...]:
    """The same gradients, from operators that have gradients themselves."""
    axes = [0, *range(2, x.ndim)]
    count = _Sum.apply(x.new_full((1,), x.numel() // x.shape[1]), exchange, call)

    def mean(values: Tensor) -> Tensor:
        return _by_channel(_Sum.apply(values.sum(axes), exchange, call) / count, x)

    centred = x - mean(x)
    scale = (mean(centred.square()) + eps).rsqrt()
    normed = centred * scale
    scale = scale if weight is None else scale * _by_channel(weight, x)
    return scale * (g - mean(g) - normed * mean(g * normed)), (g * normed).sum(axes), g.sum(axes)


class _Sum(torch.autograd.Function):
    """The sum over the batch's shards, whose gradient is such a sum too."""

    @staticmethod
    def forward(context: Any, own: Tensor, exchange: Exchange, call: Call) -> Tensor:
        context.settings = exchange, call
        total: Tensor = exchange(Request("sum", call, None, [own.detach()]))[0].clone()
        return total

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        return _Sum.apply(g, *context.settings), None, None


def pooled(counts: Sequence[int], moments: np.ndarray) -> np.ndarray:
    """Return the mean and the biased variance of all the shards' values, from each shard's own."""
    shares = np.array(counts, np.float64).reshape(-1, *[1] * (moments.ndim - 1)) / max(1, sum(counts))
    moments = moments.astype(np.float64)
    mean = total(shares * moments[..., :1, :])
    variance = total(shares * (moments[..., 1:, :] + np.square(moments[..., :1, :] - mean)))
    return np.concatenate([mean, variance], axis=-2)


def total(parts: np.ndarray) -> np.ndarray:
    """Add along the first axis, one after another. The order of `sum` would follow the array's shape."""
    summed: np.ndarray = np.add.accumulate(parts, dtype=np.float64)[-1]
    return summed

"""Average pooling and interpolation. Along one axis after another, each result is a weighted sum of a few inputs.

A gradient is the same with inputs and results exchanged.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.exact.rules import rule
from parallel_trainer.exact.sums import total

_CUBIC = -0.75  # as in torch


class _Links(NamedTuple):
    """For each result, a row of inputs and their weights. A weight of 0 is no link."""

    inputs: np.ndarray
    weights: np.ndarray


Axis = tuple[Callable[..., _Links], int, int, tuple[Any, ...]]
"""What gives an axis's links, from its number of inputs, of results, and these settings."""


@functools.lru_cache(256)
def _taps(axis: Axis, backward: bool) -> tuple[Tensor, Tensor]:
    """Return the places to read and their weights, as (taps, places to write). A gap reads one past the last place."""
    find, before, after, settings = axis
    links = find(before, after, *settings)
    written, tap = np.nonzero(links.weights)
    read, weights = links.inputs[written, tap], links.weights[written, tap]
    if backward:
        order = np.argsort(read, kind="stable")
        written, read, weights, before, after = read[order], written[order], weights[order], after, before
    tap = np.arange(len(written)) - np.searchsorted(written, written)
    places, factors = np.full((tap.max() + 1, after), before), np.zeros((tap.max() + 1, after))
    places[tap, written], factors[tap, written] = read, weights
    return torch.tensor(places), torch.tensor(factors)


def _resampled(x: Tensor, axes: Sequence[Axis], *, backward: bool = False) -> Tensor:
    for at, axis in enumerate(axes, x.ndim - len(axes)):
        places, factors = _taps(axis, backward)
        padded = torch.cat([x, torch.zeros_like(x.narrow(at, 0, 1))], at)
        read = padded.index_select(at, places.ravel()).unflatten(at, places.shape)
        x = total(read.mul_(factors.to(x.dtype).view(*places.shape, *[1] * (x.ndim - at - 1))), at)
    return x


def _means(starts: np.ndarray, stops: np.ndarray, divisors: np.ndarray | int) -> _Links:
    inputs = starts[:, None] + np.arange((stops - starts).max())
    return _Links(inputs, (inputs < stops[:, None]) / np.reshape(divisors, (-1, 1)))


def _windows(before: int, after: int, size: int, step: int, padding: int, counts: str) -> _Links:
    starts = np.arange(after) * step - padding
    padded = np.minimum(starts + size, before + padding) - starts
    starts, stops = starts.clip(min=0), (starts + size).clip(max=before)
    return _means(starts, stops, {"padding": padded, "inputs": stops - starts, "nothing": 1}[counts])


def _adaptive_windows(before: int, after: int) -> _Links:
    starts, stops = np.arange(after) * before // after, -(-np.arange(1, after + 1) * before // after)
    return _means(starts, stops, stops - starts)


def _nearest(before: int, after: int, scale: float | None, *, offset: float) -> _Links:
    """Torch finds the input in float32. Where the size stays or doubles, its plain "nearest" ignores the scale."""
    scale = None if after in (before, 2 * before) and not offset else scale
    step = np.float32(1 / scale) if scale else np.float32(before) / np.float32(after)
    inputs = ((np.arange(after, dtype=np.float32) + np.float32(offset)) * step).astype(np.int64)
    return _Links(inputs.clip(max=before - 1)[:, None], np.ones((after, 1)))


def _positions(before: int, after: int, aligns_corners: bool, scale: float | None) -> np.ndarray:
    if aligns_corners:
        return np.arange(after) * (before - 1) / max(1, after - 1)
    return (np.arange(after) + 0.5) * (1 / scale if scale else before / after) - 0.5


def _linear(before: int, after: int, *settings: Any) -> _Links:
    at = (np.arange(after) if before == after else _positions(before, after, *settings)).clip(0, before - 1)[:, None]
    inputs = np.floor(at).astype(np.int64) + np.arange(2)
    return _Links(inputs, 1.0 - abs(at - inputs))


def _cubic(before: int, after: int, *settings: Any) -> _Links:
    at = _positions(before, after, *settings)[:, None]
    inputs = np.floor(at).astype(np.int64) + np.arange(-1, 3)
    gap = abs(at - inputs)
    near, far = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1, _CUBIC * (((gap - 5) * gap + 8) * gap - 4)
    return _Links(inputs.clip(0, before - 1), np.where(gap <= 1, near, far))


def _pooled(
    count: int,
    gradient: Tensor | None,
    x: Tensor,
    size: Sequence[int],
    step: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    rounds_up: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    counts = "nothing" if divisor else "padding" if counts_padding else "inputs"
    each = ([*own] * (count // len(own)) for own in (size, step or size, padding))
    axes: list[Axis] = []
    for before, width, stride, pad in zip(x.shape[-count:], *each, strict=True):
        after = (math.ceil if rounds_up else math.floor)((before + 2 * pad - width) / stride) + 1
        if after < 1:
            raise RuntimeError(f"A window of {width} does not fit into an axis of {before}.")
        axes.append((_windows, before, after - ((after - 1) * stride >= before + pad), (width, stride, pad, counts)))
    return _resampled(x if gradient is None else gradient, axes, backward=gradient is not None).div_(divisor or 1)


def _adaptive_axes(before: Sequence[int], after: Sequence[int]) -> list[Axis]:
    return [(_adaptive_windows, *sizes, ()) for sizes in zip(before[-len(after) :], after, strict=True)]


def _register_pooling(count: int) -> None:
    rule(f"avg_pool{count}d")(functools.partial(_pooled, count, None))
    rule(f"avg_pool{count}d_backward")(functools.partial(_pooled, count))
    rule(f"_adaptive_avg_pool{count}d")(lambda x, size: _resampled(x, _adaptive_axes(x.shape, size)))
    rule(f"_adaptive_avg_pool{count}d_backward")(
        lambda gradient, x: _resampled(gradient, _adaptive_axes(x.shape, gradient.shape[-count:]), backward=True)
    )


def _register_interpolation(name: str, find: Callable[..., _Links], shared: int) -> None:
    """The first `shared` settings are of all axes. A scale for each may follow."""

    def axes(before: Sequence[int], after: Sequence[int], settings: Sequence[Any]) -> list[Axis]:
        scales = [*settings[shared:], *[None] * len(after)]
        return [(find, a, b, (*settings[:shared], own)) for a, b, own in zip(before[2:], after, scales, strict=False)]

    rule(name)(lambda x, size, *settings: _resampled(x, axes(x.shape, size, settings)))
    rule(f"{name}_backward")(
        lambda gradient, size, shape, *settings: _resampled(gradient, axes(shape, size, settings), backward=True)
    )


_register_pooling(2)
_register_pooling(3)
_register_interpolation("upsample_bicubic2d", _cubic, 1)
for _count, _prefix in enumerate(("", "bi", "tri"), 1):
    _register_interpolation(f"upsample_{_prefix}linear{_count}d", _linear, 1)
    _register_interpolation(f"upsample_nearest{_count}d", functools.partial(_nearest, offset=0), 0)
    _register_interpolation(f"_upsample_nearest_exact{_count}d", functools.partial(_nearest, offset=0.5), 0)

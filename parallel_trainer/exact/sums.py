"""Sums along axes, added pairwise in one order, and the reductions that consist of them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.exact.functions import exp, log, log1p, power, sqrt
from parallel_trainer.exact.rules import NoExactForm, array, as_floats, rule

Axes = Sequence[int] | int | None

_SHORT = 64  # a last axis up to this length is moved first, since a loop's start would cost more than its work


def _axes(x: Tensor, axes: Axes) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    return sorted(axis % x.ndim for axis in listed) if x.ndim else []


def count(x: Tensor, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in _axes(x, axes))


def _folded(values: np.ndarray, axis: int, combine: np.ufunc) -> np.ndarray:
    """Combine the second half with the first, and any odd one with the very first, until one is left."""
    length = values.shape[axis]
    if length < 2:
        return combine.reduce(values, axis, keepdims=True)
    is_short = length <= _SHORT and values.strides[axis] == values.itemsize
    rest, out = values.swapaxes(0, axis), None
    if is_short:
        rest = out = rest.copy()
    while length > 1:
        half = length // 2
        out = combine(rest[:half], rest[half : 2 * half], out=None if out is None else out[:half])
        if length % 2:
            combine(out[:1], rest[-1:], out=out[:1])
        rest, length = out, half
    return rest.swapaxes(0, axis)


def _reduced(x: Tensor, axes: Axes, keepdim: bool, combine: np.ufunc) -> Tensor:
    """Neighbouring axes count as one, so a reshape changes no bit."""
    chosen = _axes(x, axes)
    shape: list[int] = []
    merged = []
    for axis, size in enumerate(x.shape):
        if axis in chosen and axis - 1 in chosen:
            shape[-1] *= size
        else:
            merged += [len(shape)] * (axis in chosen)
            shape.append(size)
    values = array(x).reshape(shape)
    with np.errstate(all="ignore"):
        for axis in merged:
            values = _folded(values, axis, combine)
    left = [1 if axis in chosen else size for axis, size in enumerate(x.shape) if keepdim or axis not in chosen]
    result = torch.empty(left, dtype=x.dtype)
    array(result)[...] = values.reshape(left)
    return result


@rule("sum")
def total(x: Tensor, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduced(x.to(dtype) if dtype else x, axes, keepdim, np.add)


@rule("prod")
def _prod(x: Tensor, axis: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduced(x.to(dtype) if dtype else x, axis, keepdim, np.multiply)


@rule("mean")
def mean(x: Tensor, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return total(x, axes, keepdim, dtype=dtype).div_(count(x, axes))


@rule("nansum")
def _nansum(x: Tensor, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return total(x.masked_fill(x.isnan(), 0), axes, keepdim, dtype=dtype)


@rule("trace")
def _trace(x: Tensor) -> Tensor:
    return total(x.diagonal())


def _wide_variance(x: Tensor, axes: Axes, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    centre = mean(wide := x.double(), axes, True)
    squares = total((wide - centre).square_(), axes, keepdim)
    return squares / max(0, count(x, axes) - (1 if correction is None else correction)), centre.view_as(squares)


@rule("var_mean")
def _var_mean(
    x: Tensor, axes: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    variance, centre = _wide_variance(x, axes, correction, keepdim)
    return variance.to(x.dtype), centre.to(x.dtype)


@rule("std_mean")
def _std_mean(
    x: Tensor, axes: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    variance, centre = _wide_variance(x, axes, correction, keepdim)
    return sqrt(variance).to(x.dtype), centre.to(x.dtype)


rule("var")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
rule("std")(lambda *args, **kwargs: _std_mean(*args, **kwargs)[0])


@rule("linalg_vector_norm norm")
def norm(
    x: Tensor, order: float | None = 2, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    kind = dtype or x.dtype
    if order in (2, None):
        return sqrt(total(x.double().square(), axes, keepdim)).to(kind)
    assert order is not None
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), _axes(x, axes), keepdim).to(kind)
    if order == 0:
        return total(x != 0, axes, keepdim, dtype=kind)
    return power(total(power(x.abs(), order), axes, keepdim, dtype=kind), 1 / order)


@rule("renorm")
def _renorm(x: Tensor, order: float, axis: int, limit: float) -> Tensor:
    norms = norm(x, order, [own for own in range(x.ndim) if own != axis % x.ndim], True)
    return x * torch.where(norms > limit, limit / (norms + 1e-7), 1)


def _running(combine: np.ufunc, x: Tensor, axis: int, dtype: torch.dtype | None) -> Tensor:
    """NumPy's `accumulate` goes from one element to the next."""
    with np.errstate(all="ignore"):
        values = combine.accumulate(np.atleast_1d(array(x)), axis, np.float64)
    return torch.empty(x.shape, dtype=dtype or x.dtype).copy_(torch.from_numpy(values).view(x.shape))


cumsum = rule("cumsum")(lambda x, axis, dtype=None: _running(np.add, x, axis, dtype))


@rule("cumprod")
def _cumprod(x: Tensor, axis: int, *, dtype: torch.dtype | None = None) -> Tensor:
    if x.requires_grad:  # torch has changed its formula between versions
        raise NoExactForm("a tensor that needs a gradient")
    return _running(np.multiply, x, axis, dtype)


@rule("logsumexp")
def _logsumexp(x: Tensor, axes: Axes, keepdim: bool = False) -> Tensor:
    top = as_floats(x).amax(_axes(x, axes), True).nan_to_num_(0, 0, 0)
    logs = log(total(exp(x - top), axes, keepdim))
    return logs.add_(top.view_as(logs))


@rule("logaddexp")
def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return log1p(exp(-(a - b).abs_().masked_fill_(a == b, 0))).add_(torch.maximum(a, b))


@rule("logcumsumexp")
def _logcumsumexp(x: Tensor, axis: int) -> Tensor:
    if not x.ndim:
        raise NoExactForm("a single number")
    logs = x.clone()
    along = logs.movedim(axis, 0)
    for reach in (1 << doubling for doubling in range((len(along) - 1).bit_length())):
        along[reach:] = _logaddexp(along[reach:], along[:-reach])
    return logs

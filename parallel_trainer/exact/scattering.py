"""Operators that add values into places, where several may meet. They are added in the order in which they are given.

Each is the transpose of a gathering, and that gathering, done on the places' numbers, says where each value goes.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.exact.arithmetic import times
from parallel_trainer.exact.rules import NoExactForm, array, aten, rule


def _places(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape)).view(tuple(shape))


def _added(start: Tensor, places: Tensor, values: Tensor) -> Tensor:
    result = start.clone(memory_format=torch.contiguous_format)
    with np.errstate(all="ignore"):
        np.add.at(array(result).reshape(-1), array(places).ravel(), array(values.expand(places.shape)).ravel())
    return result


@rule("index_add")
def _index_add(x: Tensor, axis: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return _added(x, _places(x.shape).index_select(axis, index), times(source, alpha))


@rule("scatter_add")
def _scatter_add(x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    return _added(x, _places(x.shape).gather(axis, index), source[tuple(map(slice, index.shape))])


@rule("scatter")
def _scatter(x: Tensor, axis: int, index: Tensor, source: Any, *, reduce: str | None = None) -> Tensor:
    if reduce:
        raise NoExactForm(f"reduce={reduce}")
    return x.scatter(axis, index, source)


@rule("scatter_reduce")
def _scatter_reduce(
    x: Tensor, axis: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True
) -> Tensor:
    if how in ("amax", "amin"):
        return x.scatter_reduce(axis, index, source, how, include_self=include_self).add_(0.0)
    if how == "prod":
        raise NoExactForm("products")
    sums = _scatter_add(x if include_self else x.scatter(axis, index, 0), axis, index, source)
    counts = torch.full(x.shape, int(include_self)).scatter_add_(axis, index, torch.ones_like(index))
    return sums if how == "sum" else sums.div_(counts.clamp_min_(1))


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor:
    if accumulate:
        return _added(x, aten.index.Tensor(_places(x.shape), indices), values)
    result: Tensor = aten.index_put.default(x, indices, values)
    return result


@rule("index_put_")
def _index_put_(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    return x.copy_(_index_put(x, indices, values, True)) if accumulate else aten.index_put_.default(x, indices, values)


@rule("embedding_dense_backward")
def _embedding_backward(gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    width = gradient.shape[-1]
    result = _added(gradient.new_zeros(rows, width), indices.long()[..., None] * width + torch.arange(width), gradient)
    if padding >= 0:
        result[padding] = 0
    return result.div_(indices.ravel().bincount(minlength=rows).clamp_min_(1)[:, None]) if by_frequency else result


@rule("unfold_backward")
def _unfold_backward(gradient: Tensor, shape: Sequence[int], axis: int, size: int, step: int) -> Tensor:
    return _added(gradient.new_zeros(shape), _places(shape).unfold(axis, size, step), gradient)


@rule("col2im")
def _fold(columns: Tensor, size: Sequence[int], kernel: Sequence[int], *settings: Any) -> Tensor:
    shape = *columns.shape[:-2], columns.shape[-2] // math.prod(kernel), *size
    places = aten.im2col.default(_places(shape).double() + 1, kernel, *settings).long()  # the padding is place 0
    return _added(columns.new_zeros(1 + math.prod(shape)), places, columns)[1:].view(shape).clone()


def _pad_backward(pad: Any, gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    return _added(x.new_zeros(x.shape), pad(_places(x.shape), padding), gradient)


def _max_pool_backward(axes: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    """The last setting is the indices, which count within a channel."""
    starts = _places(x.shape[:-axes]) * math.prod(x.shape[-axes:])
    return _added(x.new_zeros(x.shape), settings[-1] + starts.view(*starts.shape, *[1] * axes), gradient)


for _axes in (1, 2, 3):
    for _name in (f"reflection_pad{_axes}d", f"replication_pad{_axes}d"):
        rule(f"{_name}_backward")(functools.partial(_pad_backward, getattr(aten, _name)))
for _axes in (2, 3):
    _names = f"max_pool{_axes}d_with_indices_backward adaptive_max_pool{_axes}d_backward"
    rule(_names)(functools.partial(_max_pool_backward, _axes))

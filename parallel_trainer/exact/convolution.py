"""Convolutions, as exact products. In float64 torch computes them by plain sums, never by Winograd's method or FFT.

Here an input or output is seen as (rows, groups, channels, places), and a weight as (groups, channels, channels, taps).
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.exact.products import Bilinear, Reach
from parallel_trainer.exact.rules import aten, rule
from parallel_trainer.exact.sums import total

_PLACES_IN_A_TURN = 4096  # of all its rows. More would leave the cache, and make a weight's gradient a longer sum
_UNFOLDED_VALUES = 2**17


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.reshape(len(x), groups, x.shape[1] // groups, -1)


def _rows_in_a_turn(x: Tensor) -> int:
    return max(1, _PLACES_IN_A_TURN // math.prod(x.shape[2:]))


def _through_weight(
    function: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, groups: int, summed: int
) -> Tensor:
    """`summed` is the weight's axis that meets the channels of `x`."""
    shapes = []

    def on_groups(own: Tensor, kernel: Tensor) -> Tensor:
        result = function(own.reshape(len(own), *x.shape[1:]), kernel.reshape(weight.shape))
        shapes.append(result.shape[1:])
        return _grouped(result, groups)

    def as_matrices(results: Tensor, of_rows: Tensor, of_channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return results.abs().amax(3), of_rows.squeeze(3), of_channels.view(groups, -1)

    kernel = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    exact = Bilinear(on_groups, (Reach([2], kernel.shape[3]), Reach([summed, 3])), as_matrices).by(kernel)
    turns = [exact(_grouped(own, groups)) for own in x.split(_rows_in_a_turn(x))]
    return torch.cat(turns).view(len(x), *shapes[0])


@rule("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    *_, is_transposed, _, groups = settings
    channels = len(weight) if is_transposed else weight.shape[1] * groups
    if not x.numel() or x.dtype != weight.dtype or x.ndim != weight.ndim or x.shape[1] != channels:
        return torch.convolution(x, weight, bias, *settings)  # which gives torch's own error, or nothing
    convolve = functools.partial(_forward, settings)
    result = _through_weight(convolve, x, weight, groups, 1 if is_transposed else 2)
    return result if bias is None else result.add_(bias.view(-1, *[1] * (x.ndim - 2)))


def _forward(settings: Sequence[Any], x: Tensor, weight: Tensor) -> Tensor:
    """Torch unfolds all rows before it multiplies any, which would leave the cache."""
    rows = max(1, _UNFOLDED_VALUES // (x[0].numel() * math.prod(weight.shape[2:])))
    return torch.cat([torch.convolution(own, weight, None, *settings) for own in x.split(rows)])


@rule("convolution_backward")
def _backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *settings: Any
) -> tuple[Tensor | None, ...]:
    *how, wanted = settings
    is_transposed, groups, backward = how[-3], how[-1], aten.convolution_backward.default
    if not x.numel():
        return tuple(backward(gradient, x, weight, bias_sizes, *settings))

    def to_input(own: Tensor, kernel: Tensor) -> Tensor:
        return backward(own, own.new_empty(len(own), *x.shape[1:]), kernel, None, *how, [True, False, False])[0]

    def to_weight(first: Tensor, second: Tensor) -> Tensor:
        own, given = (second, first) if is_transposed else (first, second)
        own, given = own.reshape(len(own), *gradient.shape[1:]), given.reshape(len(own), *x.shape[1:])
        found: Tensor = backward(own, given, own.new_empty(weight.shape), None, *how, [False, True, False])[1]
        return found.reshape(groups, len(weight) // groups, weight.shape[1], -1)

    def as_matrices(results: Tensor, of_first: Tensor, of_second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return results.abs().amax(3), of_first[0], of_second[0].mT

    of_input = _through_weight(to_input, gradient, weight, groups, 2 if is_transposed else 1) if wanted[0] else None
    of_weight = None
    if wanted[1]:
        pair = (x, gradient) if is_transposed else (gradient, x)  # in the order of the weight's axes
        rows = _rows_in_a_turn(pair[0])
        exact = Bilinear(to_weight, (Reach([0, 3]), Reach([0, 3])), as_matrices)
        turns = map(exact, *(_grouped(own, groups).split(rows) for own in pair))
        of_weight = functools.reduce(Tensor.add_, map(Tensor.double, turns)).to(x.dtype).reshape(weight.shape)
    return of_input, of_weight, total(gradient, [0, *range(2, x.ndim)]) if wanted[2] else None

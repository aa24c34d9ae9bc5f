"""Random numbers, made from random bits by exact steps. They go to a tensor's elements in row-major order."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from parallel_trainer.exact.functions import cos, log, sqrt
from parallel_trainer.exact.rules import array, rule
from parallel_trainer.exact.sums import cumsum
from parallel_trainer.support.random_bits import is_common, outcomes, random_words


def _fractions(shape: Sequence[int], generator: Generator | None, dtype: torch.dtype = torch.float32) -> Tensor:
    """From 0 up to 1, in steps of the type's precision."""
    bits = 53 if dtype == torch.float64 else 24
    whole = torch.from_numpy((random_words(math.prod(shape), generator) >> np.uint64(64 - bits)).view(np.int64))
    return whole.view(tuple(shape)).to(dtype).mul_(2.0**-bits)


@rule("uniform_")
def _uniform_(x: Tensor, low: float = 0, high: float = 1, *, generator: Generator | None = None) -> Tensor:
    return x.copy_(_fractions(x.shape, generator, x.dtype).mul_(high - low).add_(low))


@rule("exponential_")
def _exponential_(x: Tensor, rate: float = 1, *, generator: Generator | None = None) -> Tensor:
    return x.copy_(log(_fractions(x.shape, generator).clamp_min_(2.0**-25)).div_(-rate))


@rule("normal_")
def _normal_(x: Tensor, mean: Any = 0, std: Any = 1, *, generator: Generator | None = None) -> Tensor:
    """By Box and Muller's method."""
    radii = sqrt(_exponential_(torch.empty(x.shape), 0.5, generator=generator))
    return x.copy_(cos(_fractions(x.shape, generator).mul_(2 * math.pi)).mul_(radii)).mul_(std).add_(mean)


@rule("normal")
def _normal(
    mean: Any = 0, std: Any = 1, size: Any = None, *, generator: Generator | None = None, **options: Any
) -> Tensor:
    x = torch.empty_like(mean + std) if size is None else torch.empty(size, **options)
    return _normal_(x, mean, std, generator=generator)


@rule("bernoulli_")
def _bernoulli_(x: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None) -> Tensor:
    if isinstance(p, Tensor) or not is_common(p):
        return x.copy_(_fractions(x.shape, generator, torch.float64) < p)
    return x.copy_(torch.from_numpy(outcomes(x.numel(), p, generator).view(np.uint8)).view(x.shape))


@rule("bernoulli")
def _bernoulli(x: Tensor, p: Tensor | float | None = None, *, generator: Generator | None = None) -> Tensor:
    return _bernoulli_(torch.empty_like(x), x if p is None else p, generator=generator)


@rule("random_")
def _random_(x: Tensor, *bounds: int | None, generator: Generator | None = None) -> Tensor:
    low, high = (0, *bounds)[-2:] if bounds else (0, None)
    if high is None:
        high = 2 if x.dtype == torch.bool else 2**24 if x.is_floating_point() else torch.iinfo(x.dtype).max
    if low is None or low >= high:
        raise RuntimeError(f"There is no whole number from {low} up to {high}.")
    drawn = (random_words(x.numel(), generator) % np.uint64(high - low)).view(np.int64) + low
    return x.copy_(torch.from_numpy(drawn).view(x.shape))


@rule("randint")
def _randint(
    *args: Any, generator: Generator | None = None, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    return _random_(torch.empty(args[-1], dtype=dtype or torch.int64, **options), *args[:-1], generator=generator)


@rule("randperm")
def _randperm(
    count: int, *, generator: Generator | None = None, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    return torch.tensor(np.argsort(random_words(count, generator), kind="stable"), dtype=dtype or torch.int64)


@rule("multinomial")
def _multinomial(shares: Tensor, count: int, replaces: bool = False, *, generator: Generator | None = None) -> Tensor:
    if not array((shares >= 0).all() & shares.isfinite().all() & (shares > 0).any(-1).all()):
        raise RuntimeError("multinomial needs probabilities that are finite, not negative, and not all 0.")
    if replaces:
        edges = cumsum(shares, -1, torch.float64)
        drawn = _fractions((*shares.shape[:-1], count), generator, torch.float64) * edges[..., -1:]
        return torch.searchsorted(edges, drawn, right=True)
    arrivals = _exponential_(torch.empty_like(shares), generator=generator) / shares
    return arrivals.sort(stable=True).indices[..., :count].clone(memory_format=torch.contiguous_format)


def _filling(new: Callable[..., Tensor], fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda first, *args, generator=None, **options: fill(new(first, **options), *args, generator=generator)


rule("rand")(_filling(torch.empty, _uniform_))
rule("rand_like")(_filling(torch.empty_like, _uniform_))
rule("randn")(_filling(torch.empty, _normal_))
rule("randn_like")(_filling(torch.empty_like, _normal_))
rule("randint_like")(_filling(torch.empty_like, _random_))

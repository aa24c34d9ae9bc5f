"""Operators whose kernels may fuse a product with a sum, or are free to choose among ties."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.exact.functions import log, log1p, sqrt
from parallel_trainer.exact.rules import aten, number, rule


def times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


rule("add")(lambda a, b, alpha=1: a + times(b, alpha))
rule("add_")(lambda a, b, alpha=1: a.add_(times(b, alpha)))
rule("sub")(lambda a, b, alpha=1: a - times(b, alpha))
rule("sub_")(lambda a, b, alpha=1: a.sub_(times(b, alpha)))
rule("rsub")(lambda a, b, alpha=1: b - times(a, alpha))
rule("addcmul")(lambda a, b, c, value=1: a + times(b, value) * c)
rule("addcmul_")(lambda a, b, c, value=1: a.add_(times(b, value) * c))
rule("addcdiv")(lambda a, b, c, value=1: a + times(b, value) / c)
rule("hypot")(lambda a, b: sqrt(a.double().square() + b.double().square()).to(torch.result_type(a, b)))


@rule("lerp")
def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """It goes from the nearer end, and so meets both exactly."""
    span = end - start
    return torch.where(torch.as_tensor(abs(weight) < 0.5), start + span * weight, end - span * (1 - weight))


@rule("xlogy")
def _xlogy(x: Tensor | float, y: Tensor | float) -> Tensor:
    logs = log(torch.as_tensor(y))
    return (x * logs).masked_fill_((x == 0) & ~torch.as_tensor(y).isnan(), 0)


@rule("logit")
def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return torch.where(x < 0.25, log(x / (1 - x)), log1p((2 * x - 1) / (1 - x)))


@rule("logit_backward")
def _logit_backward(gradient: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    is_inside = (x >= (eps or 0)) & (x <= 1 - (eps or 0))
    return torch.where(is_inside, gradient / (x * (1 - x)), torch.nan if eps is None else 0.0)


def _with_one_zero(operator: Callable[..., Any]) -> Callable[..., Any]:
    """The larger of 0 and -0 depends on the CPU. Adding 0 makes both 0."""

    def function(*args: Any, **kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        for own in result if isinstance(result, tuple) else [result]:
            if own.is_floating_point():
                own.add_(0.0)
        return result

    return function


for _name in "amax amin aminmax clamp clamp_max clamp_min fmax fmin hardtanh max maximum min minimum".split():
    rule(_name)(_with_one_zero(getattr(aten, _name)))


@rule("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    values, indices = torch.sort(x, stable=True, dim=dim, descending=descending)
    return values, indices


@rule("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    firsts = (own.narrow(dim, 0, k) if x.ndim else own for own in _sort(x, dim, largest))
    return tuple(own.clone(memory_format=torch.contiguous_format) for own in firsts)


@rule("median")
def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """It is the lower of two middle values, or NaN, which is sorted last."""
    values, indices = _sort(x.flatten() if dim is None else x, axis := dim or 0)
    middle = torch.where(values.isnan().any(axis, True), values.shape[axis] - 1, (values.shape[axis] - 1) // 2)
    found = tuple(own.gather(axis, middle).squeeze(() if keepdim else (axis,)) for own in (values, indices))
    return found[0] if dim is None else found


@rule("arange")
def _arange(*bounds: float, **options: Any) -> Tensor:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    result = torch.arange(*bounds, **options)
    return result.copy_(torch.arange(len(result)).double() * step + start)


@rule("linspace")
def _linspace(start: Tensor | float, end: Tensor | float, steps: int, **options: Any) -> Tensor:
    first, last = (torch.tensor(number(own), dtype=torch.float64) for own in (start, end))
    return torch.empty(steps, **options).copy_(_lerp(first, last, torch.arange(steps).double() / max(1, steps - 1)))

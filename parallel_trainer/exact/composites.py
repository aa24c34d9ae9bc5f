"""What torch does above autograd, where the rules cannot see it.

Recurrent layers, attention and compiled code are made to call ordinary operators. Some functions are written anew in
such operators, so that their gradients follow from this code. Torch has changed its formulas for clamping, GroupNorm
and truncated weights between versions. In its C++ for some losses, the compiler chooses the order of the terms, and
with it the order in which their gradients are added.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from parallel_trainer.support import private_api


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return (losses.clone, losses.mean, losses.sum)[reduction]()


def _kl_div(logs: Tensor, target: Tensor, reduction: int = 1, *, log_target: bool = False) -> Tensor:
    return _reduced(target.exp() * (target - logs) if log_target else target.xlogy(target) - target * logs, reduction)


def _poisson(x: Tensor, target: Tensor, is_log: bool, is_full: bool, eps: float, reduction: int) -> Tensor:
    losses = x.exp() - target * x if is_log else x - target * (x + eps).log()
    if is_full:  # Stirling's term
        losses = losses + (target * target.log() - target + (2 * torch.pi * target).log() / 2).masked_fill(
            target <= 1, 0
        )
    return _reduced(losses, reduction)


def _soft_margin(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return _reduced(-functional.logsigmoid(x * target), reduction)


def _multi_margin(
    x: Tensor, target: Tensor, p: int = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    places = target.view(*x.shape[:-1], 1)
    losses = ((x - x.gather(-1, places) + margin).relu() ** p).scatter(-1, places, 0).mean(-1)
    return _reduced(losses if weight is None else losses * weight[target], reduction)


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear((a[..., None] * b[..., None, :]).flatten(-2), weight.flatten(1), bias)


def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    grouped = x.unflatten(1, (groups, -1)).flatten(2)
    centred, shape = grouped - grouped.mean(2, True), (-1, *[1] * (x.ndim - 2))
    normed = (centred / ((centred * centred).mean(2, True) + eps).sqrt()).reshape(x.shape)
    normed = normed if weight is None else normed * weight.view(shape)
    return normed if bias is None else normed + bias.view(shape)


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """The gradient passes at a bound."""
    x = x if low is None else torch.where(x < low, low, x)
    return x if high is None else torch.where(x > high, high, x)


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *args: x.copy_(function(x, *args))


def _truncated_normal(x: Tensor, mean: float, std: float, low: float, high: float, generator: Any = None) -> Tensor:
    ends = torch.tensor([low - mean, high - mean], device="cpu").div(std * math.sqrt(2)).erf().tolist()
    with torch.no_grad():
        x.uniform_(*ends, generator=generator).clamp_(-1 + 2**-24, 1 - 2**-24).erfinv_()
        return x.mul_(std * math.sqrt(2)).add_(mean).clamp_(low, high)


_CLAMPS: dict[str, Callable[..., Tensor]] = {
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
}
COMPOSITES: dict[str, Callable[..., Tensor]] = {
    "bilinear": _bilinear,
    "dist": lambda a, b, p=2: (a - b).norm(p),
    "group_norm": _group_norm,
    "kl_div": _kl_div,
    "multi_margin_loss": _multi_margin,
    "poisson_nll_loss": _poisson,
    "soft_margin_loss": _soft_margin,
}


@contextmanager
def in_ordinary_operators() -> Iterator[None]:
    backends: Any = torch.backends
    with ExitStack() as stack:
        stack.callback(setattr, backends.mkldnn, "enabled", backends.mkldnn.enabled)
        stack.callback(backends.cuda.enable_flash_sdp, backends.cuda.flash_sdp_enabled())  # which is the CPU's too
        stack.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mkldnn.enabled = False
        backends.cuda.enable_flash_sdp(False)
        backends.mha.set_fastpath_enabled(False)
        if "TORCHDYNAMO_DISABLE" not in os.environ:
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
            stack.callback(os.environ.pop, "TORCHDYNAMO_DISABLE")
        library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does
        for name, function in COMPOSITES.items():
            library.impl(name, function, "AutogradCPU")
        for (name, function), bounds in itertools.product(_CLAMPS.items(), ("", ".Tensor")):
            library.impl(name + bounds, function, "AutogradCPU")
            library.impl(f"{name}_{bounds}", _in_place(function), "AutogradCPU")
        stack.callback(private_api.swap_truncated_normal, private_api.swap_truncated_normal(_truncated_normal))
        yield

"""What torch writes as calls of other operators, above autograd, where the rules cannot see it.

Recurrent layers, attention and compiled code are made to call ordinary operators. Two losses are written anew: in
torch's C++ the compiler chooses the order of their terms, and with it the order in which their gradients are added.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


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
        library.impl("kl_div", _kl_div, "AutogradCPU")
        library.impl("poisson_nll_loss", _poisson, "AutogradCPU")
        yield

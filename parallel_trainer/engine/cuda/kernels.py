"""Deterministic kernels for common operations that have none on CUDA. They serve every caller, the user's code too.

PyTorch's own add with atomic operations, in whichever order the threads arrive.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_NONE, _MEAN = 0, 1  # ATen's numbers for a loss's reduction


@functools.cache  # which also keeps the library, and so its kernels, alive
def replace_kernels(dispatch_key: str) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    original = torch.library.get_kernel("aten::nll_loss2d_forward", dispatch_key)
    unreduced = functools.partial(original.call_boxed, torch.DispatchKeySet(getattr(torch.DispatchKey, dispatch_key)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("nll_loss2d_forward", functools.partial(_nll_loss, unreduced), dispatch_key)
        for name, kernel in BACKWARD_KERNELS.items():
            library.impl(name, kernel, dispatch_key)
    return library


def _nll_loss(
    original: Callable[..., Any], scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    """Cross-entropy on masks or tokens: the original is deterministic while it adds nothing."""
    losses, no_weight = original(scores, target, weight, _NONE, ignored)
    if reduction == _NONE:
        return losses, no_weight
    counts = target != ignored
    total_weight = (counts if weight is None else weight[target * counts] * counts).sum().to(scores.dtype)
    return losses.sum() / total_weight if reduction == _MEAN else losses.sum(), total_weight


def _max_pool(axes: int, gradient: Tensor, inputs: Tensor, *settings: Any) -> Tensor:
    """Add each gradient to the place of its maximum."""
    places, result = settings[-1], gradient.new_zeros(*inputs.shape[:-axes], math.prod(inputs.shape[-axes:]))
    return _like(inputs, result.scatter_add_(-1, places.flatten(-axes), gradient.flatten(-axes)).view(inputs.shape))


def _adaptive_avg_pool(axes: int, gradient: Tensor, inputs: Tensor) -> Tensor:
    def windows(after: int, before: int) -> Tensor:
        edges = torch.arange(after + 1, device=inputs.device)[:, None] * before
        places = torch.arange(before, device=inputs.device)
        inside = ((places >= edges[:-1] // after) & (places * after < edges[1:])).to(_exact(gradient))
        return inside / inside.sum(1, keepdim=True)

    return _spread(gradient, inputs, list(map(windows, gradient.shape[-axes:], inputs.shape[-axes:])))


def _avg_pool3d(
    gradient: Tensor,
    inputs: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    def windows(axis: int) -> Tensor:
        size, stride, padding = (values[axis % len(values)] for values in (sizes, strides or sizes, paddings))
        identity = torch.eye(inputs.shape[axis], dtype=_exact(gradient), device=inputs.device)
        shares = functional.avg_pool1d(identity, size, stride, padding, ceil_mode, count_include_pad).T
        return shares.sign() if divisor else shares

    return _spread(gradient / divisor if divisor else gradient, inputs, list(map(windows, range(-3, 0))))


def _spread(gradient: Tensor, inputs: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Go back through an operation that is a matrix of (outputs, inputs) along each of the last axes."""
    result = gradient.to(_exact(gradient))
    for matrix in matrices:
        result = result.movedim(-len(matrices), -1) @ matrix
    return _like(inputs, result)


def _exact(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def _like(inputs: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(inputs).copy_(values)


BACKWARD_KERNELS: dict[str, Callable[..., Tensor]] = {
    "adaptive_max_pool2d_backward": functools.partial(_max_pool, 2),
    "adaptive_max_pool3d_backward": functools.partial(_max_pool, 3),
    "max_pool3d_with_indices_backward": functools.partial(_max_pool, 3),
    "_adaptive_avg_pool2d_backward": functools.partial(_adaptive_avg_pool, 2),
    "_adaptive_avg_pool3d_backward": functools.partial(_adaptive_avg_pool, 3),
    "avg_pool3d_backward": _avg_pool3d,
}

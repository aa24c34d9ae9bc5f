"""Keeps convolutions away from a oneDNN kernel that corrupts the heap (uxlfoundation/oneDNN#6035).

The float32 weight gradient of a strided 1×1 convolution writes past its workspace if the input is channels last and
has fewer channels than a vector register holds: 8 with AVX2, and 16 with AVX-512. The limit here is 16 on every CPU.

A model can reach that layout by itself, as with `images.permute(0, 3, 1, 2)`, and through functional or compiled code.
So the guard wraps the operator, and runs just those calls channels first.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parallel_trainer.support import private_api

SAFE_CHANNELS = 16

_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


class Guard:
    """While it lives, it is the CPU's kernel for `convolution_backward`."""

    def __init__(self) -> None:
        self.diverted_calls = 0
        self._kernel = torch.library.get_kernel("aten::convolution_backward", "CPU")
        self._library = torch.library.Library("aten", "IMPL")
        self._library.impl("convolution_backward", self._backward, "CPU")

    def _backward(self, gradient: Tensor, inputs: Tensor, weight: Tensor, *settings: Any) -> Any:
        if weight.shape[2:] != (1, 1) or not _would_overflow(gradient, inputs, weight, *settings):
            return self._kernel.call_boxed(_CPU, gradient, inputs, weight, *settings)
        self.diverted_calls += 1
        copies = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (gradient, inputs, weight))
        *gradients, bias = self._kernel.call_boxed(_CPU, *copies, *settings)
        # Compiled code asserts the strides that the plain kernel would have given.
        return *(None if one is None else one.to(memory_format=torch.channels_last) for one in gradients), bias


@functools.cache
def install() -> Guard:
    """Guard this process, and those that are forked from it."""
    return Guard()


def may_divert(layer: nn.Conv2d | nn.ConvTranspose2d) -> bool:
    """Tell whether a layer meets the fault, if it is channels last and its stride divides its input's size."""
    channels = layer.out_channels if layer.transposed else layer.in_channels
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.groups == 1 and channels < SAFE_CHANNELS


def _would_overflow(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> bool:
    large, small = (gradient, inputs) if transposed else (inputs, gradient)
    steps = stride[0], stride[-1]
    return (
        large.shape[1] < SAFE_CHANNELS
        and steps != (1, 1)
        and large.shape[2:] == (small.shape[2] * steps[0], small.shape[3] * steps[1])  # or oneDNN takes another kernel
        and not any(padding)
        and groups == 1
        and any(output_mask[1:])
        and weight.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and torch.channels_last in map(private_api.memory_format, (inputs, weight))
    )

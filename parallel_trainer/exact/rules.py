"""Which operators need no rule, and the table of those that have one. Both go by name, without a closing "_"."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Rule = TypeVar("Rule", bound=Callable[..., Any])

aten: Any = torch.ops.aten

ONE_ANSWER = frozenset(
    """
    _assert_async _assert_scalar _assert_tensor_metadata _efficientzerotensor _foreach_copy _local_scalar_dense
    _pack_padded_sequence _prelu_kernel _prelu_kernel_backward _to_copy _unique _unique2 _unsafe_index _unsafe_view abs
    adaptive_max_pool2d adaptive_max_pool3d all allclose any argmax argmin block_diag bucketize cat ceil channel_shuffle
    clone constant_pad_nd copy count_nonzero cummax cummin diag_embed diagonal_backward diagonal_copy diagonal_scatter
    div embedding empty empty_like empty_permuted empty_strided eq equal eye fill flip floor floor_divide fmod frac full
    full_like gather ge gt hardshrink hardshrink_backward hardtanh_backward im2col index index_copy index_fill
    index_select is_same_size isin isinf isnan isneginf isposinf le leaky_relu leaky_relu_backward lift_fresh_copy
    logical_and logical_not logical_or logical_xor lt masked_fill masked_scatter masked_scatter_backward masked_select
    max_pool2d_with_indices max_pool3d_with_indices max_unpool2d max_unpool3d mul nan_to_num ne neg new_empty
    new_empty_strided new_full new_ones new_zeros nonzero ones ones_like pixel_shuffle pixel_unshuffle reciprocal
    reflection_pad1d reflection_pad2d reflection_pad3d remainder repeat replication_pad1d replication_pad2d
    replication_pad3d resize resize_as roll rot90 round scalar_tensor searchsorted select_backward select_scatter set
    sgn sign signbit slice_backward slice_scatter softshrink softshrink_backward stack take threshold threshold_backward
    tril triu trunc unique_consecutive unique_dim unsafe_split unsafe_split_with_sizes where zero zeros zeros_like
    """.split()
)
"""They move, choose or compare values, or round once."""

RULES: dict[str, Callable[..., Any]] = {}
"""Each takes its operator's arguments, and returns new tensors. Under a name with "_", it works in place."""

# A tracer takes these methods away from the user's code.
_NUMPY, _ITEM = Tensor.numpy, Tensor.item


class NoExactForm(Exception):
    """A rule does not cover these arguments. It says which, as in "float64 numbers"."""


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def array(tensor: Tensor) -> np.ndarray:
    """Return the same memory."""
    return _NUMPY(tensor, force=True)


def number(value: Tensor | float) -> float:
    return _ITEM(value) if isinstance(value, Tensor) else value


def as_floats(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()

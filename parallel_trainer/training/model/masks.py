"""Dropout's masks in training, at a tenth of the cost of torch's own.

Every kind of dropout, that of attention and of recurrent layers too, draws its mask with `bernoulli_`. That kernel is
replaced by one that takes 16 random bits for each element.

It acts only while the generator has a training pass's seed. Under any other, such as one that the user's code sets,
the masks are torch's.
"""

import functools
import warnings

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.support.random_bits import is_common, outcomes
from parallel_trainer.support.seeds import is_seeded_for_pass

_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_TORCHS_OWN = torch.library.get_kernel("aten::bernoulli_.float", "CPU")


def _is_ours(p: float) -> bool:
    return is_common(p) and is_seeded_for_pass()


def draw_mask(mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Tensor:
    """As `mask.bernoulli_(p)`. The outcomes go to the elements in the order of their memory."""
    if generator is not None or not _is_ours(p):
        return _TORCHS_OWN.call_boxed(_CPU, mask, p, generator=generator)
    strides = mask.stride() if mask.is_contiguous() else torch.empty_like(mask, device="meta").stride()
    return mask.copy_(torch.from_numpy(outcomes(mask.numel(), p).view(np.uint8)).as_strided(mask.shape, strides))


def draw_scaled_mask(flat: Tensor, p: float, scale: np.floating) -> None:
    """As `flat.bernoulli_(p).mul_(scale)`, in one pass."""
    if _is_ours(p):
        np.multiply(outcomes(len(values := flat.numpy()), p), scale, out=values)
    else:
        draw_mask(flat, p).mul_(float(scale))


@functools.cache  # which also keeps the library, and so its kernel, alive
def install() -> torch.library.Library:
    """Replace the kernel in this process, and in those that are forked from it."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("bernoulli_.float", draw_mask, "CPU")
    return library

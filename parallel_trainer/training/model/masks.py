"""Dropout's masks in training, at a tenth of the cost of torch's own.

Every kind of dropout, that of attention and of recurrent layers too, draws its mask with `bernoulli_`. That kernel is
replaced: it takes one number from torch's generator, and expands it with PCG64 to 16 bits for each element. So whatever
saves, restores or seeds torch's generator, as gradient checkpointing does, holds for the masks too.

It acts only while the generator has a training pass's seed. Under any other, such as one that the user's code sets,
the masks are torch's.
"""

import functools
import threading
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.support.seeds import is_seeded_for_pass

_LEVELS = 2**16
_LEAST_RATE = 2**-8  # a rarer outcome would have too few of the levels
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_TORCHS_OWN = torch.library.get_kernel("aten::bernoulli_.float", "CPU")
_TO_LIST = Tensor.tolist  # which a tracer takes away from the user's code


class _Stream(threading.local):
    def __init__(self) -> None:
        self._bits, self._key = np.random.PCG64(0), torch.empty((), dtype=torch.int64, device="cpu")
        self._state: Any = self._bits.state

    def outcomes(self, count: int, p: float) -> np.ndarray:
        self._state["state"]["state"] = _TO_LIST(self._key.random_())
        self._bits.state = self._state
        words = self._bits.random_raw(count // 4 + 2)
        # The last word rounds the limit up or down, which makes the rate exact.
        return words.view(np.uint16)[:count] < int(p * _LEVELS + int(words[-1]) / 2**64)


_stream = _Stream()


def _is_ours(p: float) -> bool:
    return _LEAST_RATE <= p <= 1 - _LEAST_RATE and is_seeded_for_pass()


def draw_mask(mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Tensor:
    """As `mask.bernoulli_(p)`. The outcomes go to the elements in the order of their memory."""
    if generator is not None or not _is_ours(p):
        return _TORCHS_OWN.call_boxed(_CPU, mask, p, generator=generator)
    strides = mask.stride() if mask.is_contiguous() else torch.empty_like(mask, device="meta").stride()
    return mask.copy_(
        torch.from_numpy(_stream.outcomes(mask.numel(), p).view(np.uint8)).as_strided(mask.shape, strides)
    )


def draw_scaled_mask(flat: Tensor, p: float, scale: np.floating) -> None:
    """As `flat.bernoulli_(p).mul_(scale)`, in one pass."""
    if _is_ours(p):
        np.multiply(_stream.outcomes(len(values := flat.numpy()), p), scale, out=values)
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

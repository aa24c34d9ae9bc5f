"""Random bits, fast and the same on every CPU: one number from torch's generator, expanded with PCG64.

So whatever saves, restores or seeds torch's generator holds for them too.
"""

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16
_LEAST_RATE = 2**-8  # a rarer outcome would have too few of the levels
_TO_LIST = Tensor.tolist  # which a tracer takes away from the user's code


class _Stream(threading.local):
    def __init__(self) -> None:
        self.bits, self.key = np.random.PCG64(0), torch.empty((), dtype=torch.int64, device="cpu")
        self.state: Any = self.bits.state


_stream = _Stream()


def random_words(count: int, generator: torch.Generator | None = None) -> np.ndarray:
    """Return unsigned numbers of 64 bits."""
    _stream.state["state"]["state"] = _TO_LIST(_stream.key.random_(generator=generator))
    _stream.bits.state = _stream.state
    return _stream.bits.random_raw(count)


def is_common(p: float) -> bool:
    return _LEAST_RATE <= p <= 1 - _LEAST_RATE


def outcomes(count: int, p: float, generator: torch.Generator | None = None) -> np.ndarray:
    """Return booleans that are true with a common probability, from 16 bits each."""
    words = random_words(count // 4 + 2, generator)
    # The last word rounds the limit up or down, which makes the rate exact.
    return words.view(np.uint16)[:count] < int(p * _LEVELS + int(words[-1]) / 2**64)

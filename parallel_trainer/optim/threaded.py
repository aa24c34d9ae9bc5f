"""Element-wise work on long vectors, shared among threads while the workers wait.

Where a vector is cut decides which elements a kernel's scalar loop gets, and that can change bits. So blocks start at
fixed, aligned offsets, and are the same for any number of threads.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_BLOCK = 2**18  # elements
_FEWEST_BLOCKS = 4  # with fewer, waking a thread costs what it saves
_MOST_THREADS = 8  # more would only queue for the memory


class Blocks:
    def __init__(self) -> None:
        self.threads = 1
        self._helpers: ThreadPoolExecutor | None = None

    def each(self, function: Callable[..., object], vectors: Sequence[Tensor]) -> None:
        """Call `function` with a block of each of the flat `vectors`, for every block."""
        if vectors[0].numel() < _FEWEST_BLOCKS * _BLOCK or not vectors[0].is_cpu:
            function(*vectors)
            return
        blocks = list(zip(*(vector.split(_BLOCK) for vector in vectors), strict=True))
        count = min(self.threads, _MOST_THREADS, vectors[0].numel() // _BLOCK)

        def work(share: int) -> None:
            for block in blocks[share::count]:
                function(*block)

        self._helpers = self._helpers or ThreadPoolExecutor(_MOST_THREADS - 1, "update", torch.set_num_threads, (1,))
        others = [self._helpers.submit(work, share) for share in range(1, count)]
        work(0)
        for other in others:
            other.result()

    def close(self) -> None:
        if self._helpers is not None:
            self._helpers.shutdown()

"""Where each parameter lies in a flat vector. Weights, gradients and optimizer state share one layout.

A *mask* is an integer whose bit i says that parameter i has a gradient.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from parallel_trainer import exact

# In elements. Every parameter starts on a cache line, so kernels take the same path in every process.
_ALIGNMENT = 16

_BLOCK = 2**18  # elements
_FEWEST_BLOCKS = 4  # with fewer, waking a thread costs what it saves
_MOST_THREADS = 8  # more would only queue for the memory


class Layout:
    def __init__(self, parameters: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self.names = list(parameters)
        self.dtype = dtype
        # empty_like keeps a dense memory format, such as channels_last, and makes any other contiguous.
        self._forms = [
            value if value.is_meta else torch.empty_like(value, device="meta") for value in parameters.values()
        ]
        lengths = (form.numel() * (1 + form.is_complex()) for form in self._forms)
        self.offsets = [0, *itertools.accumulate(-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths)]
        self.everything = (1 << len(self.names)) - 1  # a mask
        self.size = self.offsets[-1]
        self.nbytes = self.size * dtype.itemsize
        self.blocks, self.is_long = Blocks(), self.size >= _FEWEST_BLOCKS * _BLOCK
        self.copies = [self.everything]  # the mask of each model, where several lie side by side
        self.spans = functools.lru_cache(maxsize=256)(self._spans)

    def repeated(self, count: int) -> "Layout":
        """Return the layout of `count` such models, side by side."""
        named = list(zip(self.names, self._forms, strict=True))
        wide = Layout({f"{copy}.{name}": form for copy in range(count) for name, form in named}, self.dtype)
        wide.copies = [self.everything << copy * len(named) for copy in range(count)]
        return wide

    def in_every_copy(self, mask: int) -> int:
        """Return the mask that has one model's `mask` in each model."""
        return mask * (self.everything // self.copies[0])

    def views(self, flat: Tensor) -> list[Tensor]:
        """Return each parameter's part of `flat`, or of each of its rows, in the parameter's shape."""
        views = []
        for form, (start, stop) in zip(self._forms, itertools.pairwise(self.offsets), strict=True):
            part = flat[..., start:stop].view(self.dtype.to_complex()) if form.is_complex() else flat[..., start:stop]
            views.append(part.as_strided((*part.shape[:-1], *form.shape), (*part.stride()[:-1], *form.stride())))
        return views

    def length(self, number: int) -> int:
        return self._forms[number].numel()

    def members(self, mask: int) -> list[int]:
        return [index for index in range(len(self.names)) if mask >> index & 1]

    def _spans(self, mask: int) -> list[slice]:
        """Return the fewest slices of a flat vector that cover the parameters in `mask`."""
        spans: list[slice] = []
        for index in self.members(mask):
            start = spans.pop().start if index and mask >> (index - 1) & 1 else self.offsets[index]
            spans.append(slice(start, self.offsets[index + 1]))
        return spans

    def parts(self, flat: Tensor, mask: int) -> list[Tensor]:
        """Return the parts of `flat` that hold the parameters in `mask`."""
        if mask == self.everything:
            return [flat]
        return [flat[span] for span in self.spans(mask)]


class Blocks:
    """Element-wise work on long vectors, shared among threads while the workers wait.

    Where a vector is cut decides which elements a kernel's scalar loop gets, and that can change bits. So blocks start
    at fixed, aligned offsets, and are the same for any number of threads.
    """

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

        def helping(share: int) -> None:
            with exact.in_this_thread():
                work(share)

        self._helpers = self._helpers or ThreadPoolExecutor(_MOST_THREADS - 1, "update", torch.set_num_threads, (1,))
        others = [self._helpers.submit(helping, share) for share in range(1, count)]
        work(0)
        for other in others:
            other.result()

    def close(self) -> None:
        if self._helpers is not None:
            self._helpers.shutdown()

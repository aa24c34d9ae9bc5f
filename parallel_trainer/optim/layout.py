"""Where each parameter lies in a flat vector. Weights, gradients and optimizer state share one layout.

A *mask* is an integer whose bit i says that parameter i has a gradient.
"""

import functools
import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from parallel_trainer.optim.threaded import Blocks

# In elements. Every parameter starts on a cache line, so kernels take the same path in every process.
_ALIGNMENT = 16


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
        self.blocks = Blocks()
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

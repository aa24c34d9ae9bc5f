"""A list of operator calls on numbered blocks of memory. Views are no steps: each use says how it sees its block."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor


class NotRecordable(BaseException):
    """Says what prevents a record. It passes through the user's code, whose `except Exception` must not catch it."""


def about_the_model(reason: str) -> str:
    """Spell out a reason that begins with "it" or "its", which stand for the model with its loss."""
    return re.sub(r"^its?\b", lambda found: "the model's" if found[0] == "its" else "the model", reason)


@dataclass(frozen=True, slots=True)
class View:
    block: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, block: int, tensor: Tensor) -> Self:
        return cls(block, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def extent(self) -> int:
        """The number of elements from its first to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else last + 1

    def onto(self, tensor: Tensor) -> Tensor:
        """Return this view of the memory that `tensor` lies in."""
        return torch.empty(0, dtype=self.dtype).set_(tensor.untyped_storage(), self.offset, self.shape, self.strides)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype)


@dataclass(frozen=True)
class Step:
    """`results` are the new blocks: one view, a tuple with a view or None for each result, or None."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: View | tuple[View | None, ...] | None = None
    writes: tuple[int, ...] = ()  # the blocks that it changes in place
    draws: bool = False  # from torch's generator

    @property
    def reads(self) -> list[View]:
        return list(views_in((self.args, tuple(self.kwargs.values()))))

    @property
    def changes(self) -> set[int]:
        return {view.block for view in views_in(self.results)}.union(self.writes)


@dataclass(frozen=True)
class Record:
    inputs: list[View]
    outside: dict[int, Tensor]  # a tensor in each block that outlives a run, such as the weights. None is written
    steps: list[Step]
    outputs: list[View]

    def pruned(self) -> Self:
        """Leave out the steps that neither lead to the outputs nor draw."""
        needed, kept = {view.block for view in self.outputs}, []
        for step in reversed(self.steps):
            if step.draws or step.changes & needed:
                kept.append(step)
                needed.update(view.block for view in step.reads)
        return replace(self, steps=kept[::-1])


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from views_in(item)


def with_views(value: Any, function: Callable[[View], Any]) -> Any:
    """Return arguments, with `function(view)` in place of each view."""
    if isinstance(value, View):
        return function(value)
    if isinstance(value, dict):
        return {key: with_views(item, function) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(with_views(item, function) for item in value)
    return value


def same_bits(ours: Iterable[Tensor | None], theirs: Iterable[Tensor | None]) -> bool:
    def bits(tensor: Tensor | None) -> tuple[Any, ...] | None:
        if tensor is None:
            return None
        flat = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
        return tensor.dtype, flat.view(torch.uint8).numpy().tobytes()

    return list(map(bits, ours)) == list(map(bits, theirs))

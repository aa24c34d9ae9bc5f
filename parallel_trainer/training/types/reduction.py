"""What a run of neighbouring shards contributes to its batch, and the fixed tree in which contributions are added.

Neighbours are added (0+1, 2+3, …) level by level, and an odd last node moves up unchanged:

        0   1   2   3   4
         \\ /     \\ /    |
         0:2     2:4    |
            \\   /       |
             0:4        |
                \\      /
                  0:5

Whoever holds a run of neighbouring nodes can add those that are siblings and pass the rest on. The additions
are the same, in the same order, wherever the run was cut.

`add_siblings` chooses the pairs, `add_sums` adds one, and `mean_gradient` divides the root by the batch's weight.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from parallel_trainer.objectives.terms import Totals, add_totals
from parallel_trainer.optim.layout import Layout
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.types.exchange import Request


class Span(Protocol):
    start: int
    stop: int


_Node = TypeVar("_Node", bound=Span)


def add_siblings(nodes: Iterable[_Node], leaves: int, add: Callable[[_Node, _Node], _Node]) -> list[_Node]:
    """Add what can be added of consecutive nodes, as they arrive; at most about 2·log₂(leaves) are held."""
    stack: list[_Node] = []
    for node in nodes:
        while stack and _are_siblings(stack[-1], node, leaves):
            node = add(stack.pop(), node)
        stack.append(node)
    return stack


def _are_siblings(left: Span, right: Span, leaves: int) -> bool:
    width = left.stop - left.start
    return left.start % (2 * width) == 0 and right.stop == min(left.start + 2 * width, leaves)


TermGroup = tuple[str, ...]
"""The names of loss terms that are divided by the same weight, and so share one gradient.

The empty group is that of a whole-batch loss, whose gradient has been divided already.
"""


class Moments(NamedTuple):
    """What one call of one layer saw of one shard."""

    layer: int
    call: int
    values_per_channel: int
    mean_and_variance: bytes  # the variance is unbiased


class Vector:
    """Room for one flat gradient."""

    def __init__(self, number: int, flat: Tensor, layout: Layout) -> None:
        self.number = number
        self.flat = flat
        self._layout = layout

    @functools.cached_property
    def views(self) -> list[Tensor]:
        return self._layout.views(self.flat)


class Vectors:
    """Vectors that are made when first needed and then used again, round after round."""

    def __init__(self, layout: Layout, allocate: Callable[[int], Tensor] | None = None) -> None:
        self.layout = layout
        self._allocate = allocate or (lambda number: torch.zeros(layout.size, dtype=layout.dtype))
        self._all: list[Vector] = []
        self._free: list[Vector] = []

    def __getitem__(self, number: int) -> Vector:
        while len(self._all) <= number:
            self._all.append(Vector(len(self._all), self._allocate(len(self._all)), self.layout))
        return self._all[number]

    def take(self) -> Vector:
        return self._free.pop() if self._free else self[len(self._all)]

    def release(self, vector: Vector) -> None:
        self._free.append(vector)

    def release_gradients(self, gradients: Mapping[TermGroup, "Gradient"]) -> None:
        self._free += [gradient.vector for gradient in gradients.values()]

    def release_all(self) -> None:
        self._free = self._all[::-1]


class Gradient(NamedTuple):
    vector: Vector
    mask: int  # the parameters that have a gradient; the rest of the vector is stale, and stands for zeros


@dataclass(slots=True)
class GradientSum:
    """The sum over shards `start` to `stop - 1` of one batch."""

    start: int
    stop: int
    totals: Totals
    gradients: dict[TermGroup, Gradient]
    moments: list[Moments]
    buffers: dict[str, Any]  # the new bytes of each buffer that a shard changed, or None if the shards differ in it
    diverged: int | None  # the first shard whose loss was NaN or infinite
    extras: list[Any]  # plain data that shards hand back, such as carried state, in shard order
    requests: list[Request] = field(default_factory=list)  # of the shards that wait at an exchange

    @classmethod
    def leaf(cls, position: int, gradients: dict[TermGroup, Gradient]) -> Self:
        """Return a shard's node with nothing but its gradients."""
        return cls(position, position + 1, {}, gradients, [], {}, None, [])

    def with_gradients_of(self, other: "GradientSum") -> Self:
        self.gradients = other.gradients
        return self


def add_sums(left: GradientSum, right: GradientSum, layout: Layout, pool: Vectors | None = None) -> GradientSum:
    """Add `right` into `left`. Vectors that are no longer needed go back to `pool`."""
    left.stop = right.stop
    add_totals(left.totals, right.totals)
    for group, gradient in right.gradients.items():
        if group in left.gradients:
            left.gradients[group] = _add(left.gradients[group], gradient, layout)
            if pool is not None:
                pool.release(gradient.vector)
        else:
            left.gradients[group] = gradient
    left.moments += right.moments
    left.extras += right.extras
    left.requests += right.requests
    if left.buffers != right.buffers:
        ours, theirs = left.buffers, right.buffers
        left.buffers = {
            name: new if ours.get(name) == theirs.get(name) else None for name, new in (ours | theirs).items()
        }
    if left.diverged is None:
        left.diverged = right.diverged
    return left


def mean_gradient(batch: GradientSum, layout: Layout) -> Gradient | None:
    """Divide each group's gradient by its total weight, in place, and add them. None if nothing has weight."""
    total = None
    for group in sorted(batch.gradients):
        gradient, weight = batch.gradients[group], batch.totals[group[0]][1] if group else 1
        if any(batch.totals[name][1] != weight for name in group):
            raise InputError(
                f"The terms {', '.join(group)} do not cover the same rows of a batch. "
                "Return a term that some shards lack as a pair (sum, weight).",
                "loss",
            )
        if not weight:
            continue
        if group:
            for part in layout.parts(gradient.vector.flat, gradient.mask):
                layout.blocks.each(functools.partial(Tensor.div_, other=weight), [part])
        total = gradient if total is None else _add(total, gradient, layout)
    return total


def _add(left: Gradient, right: Gradient, layout: Layout) -> Gradient:
    mine, theirs = left.vector.flat, right.vector.flat
    both = left.mask & right.mask
    for into, part in zip(layout.parts(mine, both), layout.parts(theirs, both), strict=True):
        layout.blocks.each(Tensor.add_, [into, part])
    if both == right.mask:
        return left
    for span in layout.spans(right.mask & ~both):
        mine[span] = theirs[span]
    return Gradient(left.vector, left.mask | right.mask)

"""What a stack asks of whoever computes its gradients. Every tensor's and array's first axis is the member."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model.batch_norm import Moments
from parallel_trainer.training.state import FoldState


@dataclass(eq=False)
class Member:
    """A fold in a stack."""

    fold: Fold
    state: FoldState

    @property
    def epochs_run(self) -> int:
        return self.state.progress.epoch + 1 + self.state.progress.rejected_epochs


class Chunk(NamedTuple):
    """The next batches of some members, all of one size."""

    members: list[Member]
    weights: Tensor  # flat, and stepped in place
    batches: int
    cuts: list[int]  # of a batch into shards


@dataclass(slots=True)
class Node:
    """The sum over shards `start` to `stop - 1` of each member's batch."""

    start: int
    stop: int
    gradients: list[Tensor]  # of the parameters in `mask`
    mask: int
    totals: dict[str, tuple[Any, Any]]  # in float64; a weight that all members share is a number
    divisor: str  # the term by whose weight the gradient is divided
    moments: list[Moments]


Leaves = Callable[[int, int, Sequence[Tensor]], Node]
"""Computes a chunk's batch and shard of these numbers, from the rows' tensors."""


class CannotStack(Exception):
    """The members' own loops must compute these batches. With a reason, they must compute all from now on."""


class Provider(Protocol):
    def tensors(self, fold: Fold, pair: tuple[Any, Any]) -> list[Tensor]:
        """Return what a leaf needs of `(inputs, target)` for all rows, with the row as the first axis."""

    def fits(self, member: Member) -> bool:
        """Tell whether a member's model is like that of the one that this was made for."""

    def still_fits(self, member: Member) -> bool:
        """Asked before each epoch."""

    def leaves(self, chunk: Chunk) -> Leaves: ...

    def check(self, chunk: Chunk, first_batch: Node) -> None:
        """Look at the chunk's first gradient, for which the members' own weights are still the stack's."""

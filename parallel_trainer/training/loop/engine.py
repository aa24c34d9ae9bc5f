"""What the loop asks of whoever computes its rounds."""

from collections.abc import Sequence
from typing import Protocol

from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.types.reduction import GradientSum
from parallel_trainer.training.types.shards import Clock, Round, Scored, Shard


class Engine(Protocol):
    clock: Clock
    flat_model: FlatModel

    def gradients(self, round_: Round, upcoming: Round) -> list[GradientSum]:
        """Return each batch's sum over its shards, at the current weights. Valid until the next call.

        `upcoming` is a hint for reading ahead. A round may be computed any number of times.
        """

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        """Return each shard's scores, in order."""

"""The units of work, and what the loop asks of whoever computes them."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from parallel_trainer.objectives.terms import Totals
from parallel_trainer.support.errors import TrainingError
from parallel_trainer.support.text import listing
from parallel_trainer.training.types.exchange import Turn


class Subset(IntEnum):
    """Which rows a shard is from. The values are part of an evaluation shard's address."""

    TRAINING = 0
    HELD_OUT = 1
    INNER = 2
    TEST = 3
    UNLABELLED = 4


class Shard(NamedTuple):
    subset: int
    epoch: int  # from 1
    batch: int  # within the epoch, from 0
    position: int  # within the batch, from 0
    shards_in_batch: int
    rows: np.ndarray
    epochs_run: int = 0  # for training: `epoch`, plus any epochs that were rolled back. It is part of the address
    windows: Any = None  # for sequences: the frames of each row, and any recurrent state
    phase: int = 0
    turn: Turn | None = None

    def in_turn(self, turn: Turn) -> "Shard":
        """As `_replace`, in a third of the time."""
        return Shard(*self[:-1], turn)

    @property
    def begins(self) -> bool:
        """Whether it is sent for the first time in its round."""
        return self.turn is None or not self.turn.number

    @property
    def exchanges(self) -> bool:
        return self.turn is not None and self.shards_in_batch > 1

    def __str__(self) -> str:
        where = f"batch {self.batch + 1}" if self.subset == Subset.TRAINING else "evaluation"
        return f"epoch {self.epoch}, {where}, rows {listing(self.rows.tolist(), limit=32)}"


Batch = list[Shard]
Round = list[Batch]


class Scored(NamedTuple):
    """What evaluating one shard gives. Outputs and targets are NumPy arrays, or dicts of them."""

    totals: Totals
    outputs: Any
    targets: Any
    scores: Totals  # of the per-row metrics
    unscored: Any = None  # what can only be scored along with the other shards'


class ShardExtras(NamedTuple):
    """What a training shard hands back beside its gradient."""

    scores: Totals
    carried: Any  # a stream's state for the shard's batch slots, as arrays


@dataclass(slots=True)
class Clock:
    """Seconds spent so far, for the average worker."""

    reading: float = 0.0
    waiting: float = 0.0


def diverged(where: object) -> TrainingError:
    return TrainingError(
        f"The loss became NaN or infinite in {where}.\n"
        "Lower optimizer.lr, set optimizer.clip_norm or data.normalize, or look at these rows."
    )

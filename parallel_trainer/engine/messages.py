"""The messages of a round, as plain tuples: they pickle in microseconds, and hold no tensor."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parallel_trainer.data.folds import NO_ROWS, FoldId, FoldRows
from parallel_trainer.data.source import Scalings
from parallel_trainer.support.errors import TrainingError
from parallel_trainer.training.fold.fold import Fold, Tracing
from parallel_trainer.training.fold.trial import Transformed, Trial
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.types.reduction import Gradient, GradientSum, Moments, Vectors
from parallel_trainer.training.types.shards import Shard

Packed = tuple[Any, ...]


class WorkerInit(NamedTuple):
    """A worker's first message: all that it needs to rebuild the fold from the trials that it inherited."""

    trial: int
    fold: FoldId
    rows: FoldRows
    scalings: Scalings
    nbytes: int
    tracing: Tracing
    batches: int | None  # of an epoch
    mean_weight: float
    transformed: Transformed | None
    device: str | None = None

    @classmethod
    def of(cls, fold: Fold, flat_model: FlatModel) -> "WorkerInit":
        rows = FoldRows(fold.rows.train[:2], NO_ROWS)  # for lazy layers
        batches = fold.batches_per_epoch if fold.config.model.lightning or fold.tracing != "never" else None
        return cls(
            fold.trial.number,
            fold.id,
            rows,
            fold.scalings,
            flat_model.nbytes,
            fold.tracing,
            batches,
            fold.mean_weight,
            fold.trial.transformed,
        )

    def rebuild(self, trials: Mapping[int, Trial]) -> Fold:
        return Fold(
            trials[self.trial].with_inputs(self.transformed),
            self.fold,
            self.rows,
            self.scalings,
            tracing=self.tracing,
            known_batches=self.batches,
            mean_weight=self.mean_weight,
        )

    def check_size(self, nbytes: int) -> int:
        if nbytes != self.nbytes:
            raise TrainingError("The model's factory built another model in a worker. It must not keep state.")
        return nbytes


def pack_shards(shards: Iterable[Shard]) -> list[Packed]:
    return [(int(shard.subset), *shard[1:5], *shard[6:], shard.rows.tobytes()) for shard in shards]


def unpack_shards(packed: Iterable[Packed]) -> list[Shard]:
    return [Shard._make((*fields[:5], np.frombuffer(rows, np.int64), *fields[5:])) for *fields, rows in packed]


def pack_sum(node: GradientSum) -> Packed:
    """Gradients stay where they are, in the worker's shared vectors; only their numbers travel."""
    gradients = [(group, vector.number, mask) for group, (vector, mask) in node.gradients.items()]
    moments = list(map(tuple, node.moments))
    rest = node.buffers, node.diverged, node.extras, node.requests
    return node.start, node.stop, node.totals, gradients, moments, *rest


def unpack_sum(packed: Packed, vectors: Vectors) -> GradientSum:
    start, stop, totals, numbered, moments, *rest = packed
    gradients = {group: Gradient(vectors[number], mask) for group, number, mask in numbered}
    return GradientSum(start, stop, totals, gradients, list(map(Moments._make, moments)), *rest)

"""The messages of a round, as plain tuples: they pickle in microseconds, and hold no tensor."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parallel_trainer.data.folds import NO_ROWS, FoldId, FoldRows
from parallel_trainer.data.source import Scalings
from parallel_trainer.errors import TrainingError
from parallel_trainer.training.batch_norm import Moments
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.network import Network
from parallel_trainer.training.partial import Gradient, Partial, Vectors
from parallel_trainer.training.trial import Trial
from parallel_trainer.training.work import Shard

Packed = tuple[Any, ...]


class Opening(NamedTuple):
    """A worker's first message: all that it needs to rebuild the fold from the trials that it inherited."""

    trial: int
    fold: FoldId
    rows: FoldRows
    scalings: Scalings
    nbytes: int
    device: str | None = None

    @classmethod
    def of(cls, fold: Fold, network: Network) -> "Opening":
        rows = FoldRows(fold.rows.train[:2], NO_ROWS)  # for lazy layers
        return cls(fold.trial.number, fold.id, rows, fold.scalings, network.layout.nbytes + network.buffers.nbytes)

    def rebuild(self, trials: Mapping[int, Trial]) -> Fold:
        return Fold(trials[self.trial], self.fold, self.rows, self.scalings)

    def check_size(self, nbytes: int) -> int:
        if nbytes != self.nbytes:
            raise TrainingError("The model's factory built another model in a worker. It must not keep state.")
        return nbytes


def pack_shards(shards: Iterable[Shard]) -> list[Packed]:
    return [(int(shard.subset), *shard[1:5], *shard[6:], shard.rows.tobytes()) for shard in shards]


def unpack_shards(packed: Iterable[Packed]) -> list[Shard]:
    return [Shard._make((*fields[:5], np.frombuffer(rows, np.int64), *fields[5:])) for *fields, rows in packed]


def pack_partial(partial: Partial) -> Packed:
    """Gradients stay where they are, in the worker's shared vectors; only their numbers travel."""
    gradients = [(lane, vector.number, mask) for lane, (vector, mask) in partial.gradients.items()]
    moments = list(map(tuple, partial.moments))
    rest = partial.buffers, partial.diverged, partial.notes
    return partial.start, partial.stop, partial.totals, gradients, moments, *rest


def unpack_partial(packed: Packed, vectors: Vectors) -> Partial:
    start, stop, totals, numbered, moments, *rest = packed
    gradients = {lane: Gradient(vectors[number], mask) for lane, number, mask in numbered}
    return Partial(start, stop, totals, gradients, list(map(Moments._make, moments)), *rest)

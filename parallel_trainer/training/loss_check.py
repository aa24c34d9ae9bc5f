"""Finds out, on the first batch, whether cutting a batch into shards changes the user's loss."""

import itertools
import math

import numpy as np

from parallel_trainer.training.fold import Fold
from parallel_trainer.training.protocol import Engine, Shard, Subset

_MOST_PAIRS = 4

_WEIGHTED_MEAN = (
    "If it is a weighted or masked mean, return the pair (sum, weight) instead: a scalar is taken as a plain "
    "mean over rows, so the gradient is not the unsplit batch's."
)
_COUPLED = (
    "If it couples rows, as in-batch negatives do, each row meets only its own shard. Set train.shard_size to "
    "train.batch_size to avoid that, and feed the workers with train.batches_per_round."
)


def check_loss(fold: Fold, engine: Engine, epoch: int) -> str | None:
    """Score neighbouring shards apart and together, without dropout; return a warning if the two differ."""
    batch = next(fold.rounds(epoch))[0]
    if (
        fold.config.sequences
        or fold.config.loss is None
        or (fold.config.loss.is_built_in and fold.config.loss.name != "model")
    ):
        return None
    tolerance = {"float64": 1e-10, "float32": 1e-5, "bfloat16": 1e-2}[fold.config.train.precision]
    for left, right in itertools.islice(itertools.pairwise(batch), _MOST_PAIRS):
        both = np.concatenate([left.rows, right.rows])
        shards = [
            Shard(Subset.LOSS_CHECK, epoch, 0, place, 4, rows)
            for place, rows in enumerate([left.rows, right.rows, both, both])
        ]
        first, second, together, again = (scored.totals for scored in engine.evaluate(shards))
        if together != again:  # it is random even in evaluation, so a difference would prove nothing
            return None
        for name, (total, weight) in together.items():
            pieces = [totals[name] for totals in (first, second) if name in totals and totals[name][1]]
            if not weight or not pieces:
                continue
            mean, means = total / weight, [part / share for part, share in pieces]
            apart = sum(part for part, _ in pieces) / sum(share for _, share in pieces)
            if not math.isclose(mean, apart, rel_tol=tolerance, abs_tol=tolerance / 100):
                # A weighted mean of the whole lies between those of its parts; a coupled loss seldom does.
                causes = [_WEIGHTED_MEAN, _COUPLED][:: 1 if min(means) <= mean <= max(means) else -1]
                found = f'Sharding changes "{name}": two shards give another value apart than together.'
                return " ".join([found, *causes])
    return None

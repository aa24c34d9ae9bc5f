"""What an engine calls to compute shards in this process, and the one place that chooses the way to their gradients."""

import itertools
from collections.abc import Callable, Sequence

import torch

from parallel_trainer.support.transfers import synchronize
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.eager import Eager, Nodes, Way
from parallel_trainer.training.gradients.gpu import Gpu
from parallel_trainer.training.gradients.lockstep import Lockstep
from parallel_trainer.training.gradients.trace.traced import Traced, why_not_traced
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.passes.forward import Given, Pass
from parallel_trainer.training.passes.shard import ShardPasses, use_threads
from parallel_trainer.training.types import hooks
from parallel_trainer.training.types.reduction import GradientSum, Vectors
from parallel_trainer.training.types.shards import Clock, Round, Scored, Shard


def _choose_way(eager: Eager) -> Way:
    fold, flat_model = eager.passes.fold, eager.passes.flat_model
    if hooks.active is not None:
        return eager
    if not flat_model.weights.is_cpu:
        return Gpu(eager)
    return eager if why_not_traced(fold, flat_model) else Traced(eager)


class ShardRunner:
    """`before_shard` is told of each shard, and may raise to abandon the work."""

    def __init__(
        self, fold: Fold, flat_model: FlatModel, vectors: Vectors, before_shard: Callable[[Shard], None], clock: Clock
    ) -> None:
        self._passes = ShardPasses(fold, flat_model, before_shard, clock)
        self._eager = eager = Eager(self._passes, vectors)
        self._results = eager.results
        self._way = _choose_way(eager)
        self._lockstep = Lockstep(eager, self._way.steps if isinstance(self._way, Traced) else eager.steps)
        # A user's metric may draw random numbers, and must then follow its shard.
        has_own_metric = any(metric.per_row and not metric.is_built_in for metric, _ in fold.trial.metrics)
        self._scores_after_one_wait = isinstance(self._way, Gpu) and not (has_own_metric or fold.config.joins_shards)

    def sums(self, shards: Sequence[Shard], upcoming: Sequence[Shard] = ()) -> Nodes:
        """Compute a run of training shards, which may span batches. The last round's vectors are used again."""
        if not shards or shards[0].begins:
            self._passes.reader.expect(itertools.chain(shards, upcoming))
            self._eager.vectors.release_all()
        try:
            return (self._lockstep if shards and shards[0].turn else self._way).sums(shards)
        finally:
            use_threads(1)

    def gradients(self, round_: Round, upcoming: Round) -> list[GradientSum]:
        """Compute a whole round here."""
        shards, coming = ([shard for batch in batches for shard in batch] for batches in (round_, upcoming))
        return [node for _, node in self.sums(shards, coming)]

    def close(self) -> None:
        self._lockstep.abandon()
        self._eager.suspender.close()
        self._passes.reader.close()

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        results = self._results
        try:
            if not self._scores_after_one_wait:
                return [results.scored(shard, self._evaluate(shard)) for shard in shards]
            unread = [[results.downloaded(done, outputs=True) for done in self._evaluate(shard)] for shard in shards]
            synchronize(self._passes.device)
            return list(map(results.scored, shards, unread))
        finally:
            use_threads(1)

    def given(self, shard: Shard) -> Given:
        """Begin a shard, and return what its forward pass is to be given."""
        return self._passes.given(shard)

    @property
    def why_not_traced(self) -> str | None:
        if isinstance(self._way, Traced):
            return self._way.refusal
        return why_not_traced(self._passes.fold, self._passes.flat_model)

    def _evaluate(self, shard: Shard) -> list[Pass]:
        self._lockstep.abandon()
        with torch.no_grad():
            passes = list(self._passes.forward(shard))
        self._passes.flat_model.batch_norms.take_calls()
        return passes

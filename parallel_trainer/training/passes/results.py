"""What a shard gives beside its gradient: its loss, its scores, and what it did to the buffers.

On a GPU these are read in two steps. `capture` queues their copies, and `read` follows once the device has caught up.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from parallel_trainer.objectives.terms import is_finite, totals_of
from parallel_trainer.runtime.predicting import join, to_arrays
from parallel_trainer.support.nested import as_dicts
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.support.transfers import download
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.model.batch_norm import captured
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.passes.forward import Pass
from parallel_trainer.training.passes.metrics import shard_scores
from parallel_trainer.training.passes.pieces import piece_of
from parallel_trainer.training.types.reduction import GradientSum, Moments
from parallel_trainer.training.types.shards import Scored, Shard, ShardExtras, Subset


class Captured(NamedTuple):
    shard: Shard
    passes: list[Pass]
    moments: Callable[[], list[Moments]]
    buffers: Callable[[], dict[str, bytes]]


class ShardResults:
    def __init__(self, fold: Fold, flat_model: FlatModel) -> None:
        self._fold, self._flat_model = fold, flat_model
        self._on_gpu = not flat_model.weights.is_cpu
        self._scores_training, self._streams = fold.config.train.metrics, fold.config.is_streaming

    def capture(self, shard: Shard, passes: list[Pass]) -> Captured:
        """Keep what the next shard would overwrite."""
        if self._on_gpu:
            passes = [self.downloaded(done, outputs=self._scores_training) for done in passes]
        moments = captured(self._flat_model.batch_norms.take_calls())
        return Captured(shard, passes, moments, self._flat_model.buffers.capture())

    def read(self, kept: Captured) -> GradientSum:
        """Return a training shard's leaf of the tree, without its gradients."""
        shard, passes = kept.shard, kept.passes
        totals = totals_of(term for done in passes for term in done.terms)
        diverged = None if is_finite(totals) else shard.position
        moments, buffers, extras = kept.moments(), kept.buffers(), self.extras(shard, passes)
        return GradientSum(shard.position, shard.position + 1, totals, {}, moments, buffers, diverged, extras)

    def extras(self, shard: Shard, passes: list[Pass]) -> list[ShardExtras]:
        if not (self._scores_training or self._streams):
            return []
        if self._on_gpu:  # other shards may have drawn since
            self._fold.seed(Purpose.METRICS, shard.epochs_run, shard.batch, shard.position)
        scores = (
            self.scored(shard, [done._replace(terms=[]) for done in passes]).scores if self._scores_training else {}
        )
        return [ShardExtras(scores, to_arrays(passes[-1].state) if self._streams else None)]

    def scored(self, shard: Shard, passes: list[Pass]) -> Scored:
        trial, totals = self._fold.trial, totals_of(term for done in passes for term in done.terms)
        outputs, targets = join([to_arrays(p.output) for p in passes]), join([to_arrays(p.target) for p in passes])
        outputs, targets = trial.source_of(shard.subset).restore(shard.rows, outputs, targets, self._fold.scalings)
        unscored = passes[-1].unscored
        if trial.config.joins_shards and shard.subset not in (Subset.TRAINING, Subset.UNLABELLED):
            unscored = piece_of(passes[0].output, passes[0].target, len(shard.rows))
        if shard.subset == Subset.UNLABELLED or outputs is None:
            return Scored(totals, outputs, None, {}, unscored)
        scores = shard_scores(
            trial.scoring, outputs, targets, len(shard.rows), self._fold.row_weights(shard.subset, shard.rows)
        )
        return Scored(totals, outputs, targets if trial.config.evaluation.outputs else None, scores, unscored)

    def downloaded(self, done: Pass, *, outputs: bool) -> Pass:
        terms = [term._replace(total=download(term.total), weight=_downloaded(term.weight)) for term in done.terms]
        output, target = map(_tensors_within, done[:2]) if outputs else (None, None)
        return Pass(output, target, terms, _tensors_within(done.state) if self._streams else None, done.unscored)


def _downloaded(value: Any) -> Any:
    return download(value) if isinstance(value, Tensor) else value


def _tensors_within(value: Any) -> Any:
    return as_dicts(lambda leaf: download(leaf.to_dense()) if isinstance(leaf, Tensor) else None, value)

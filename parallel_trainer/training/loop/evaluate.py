"""Scores rows: every row once, in shards of a fixed size, joined in row order."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from parallel_trainer.interface.results import FoldResult, MetricValues
from parallel_trainer.objectives.terms import Totals, add_totals, is_finite, loss_values
from parallel_trainer.runtime.mean import MeanPrediction
from parallel_trainer.support.nested import leaves
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.gradients.whole_batch_loss import HeldOutLoss
from parallel_trainer.training.loop.engine import Engine
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.passes.lightning import merged_metrics
from parallel_trainer.training.passes.metrics import metric_values, shard_scores
from parallel_trainer.training.passes.pieces import Piece
from parallel_trainer.training.types.fingerprint import fingerprint
from parallel_trainer.training.types.shards import Scored, Shard, Subset, diverged
from parallel_trainer.training.types.spool import MEMORY_BYTES, Spool


@dataclass(frozen=True)
class Evaluation:
    rows: np.ndarray
    outputs: Any
    targets: Any
    metrics: MetricValues


class Scores(NamedTuple):
    """Of a fold's reported model."""

    held_out: Evaluation | None
    test: Evaluation | None

    def added_to(self, result: FoldResult, weights: Mapping[str, Tensor]) -> FoldResult:
        return replace(
            result,
            fingerprint=fingerprint(weights, self.held_out and self.held_out.outputs),
            metrics=self.held_out.metrics if self.held_out else None,
            test_metrics=self.test.metrics or None if self.test else None,
        )


class MeanEvaluation:
    """Several models' mean on the same rows. The loss, and any logged value, is the mean of the models' own."""

    def __init__(self) -> None:
        self._each: list[MetricValues] = []

    def add(self, fold: Fold, subset: Subset, scored: Evaluation | None, weight: float = 1.0) -> None:
        if scored is None:
            return
        if not self._each:
            self._first, self._mean = (fold, subset, scored), MeanPrediction(fold.trial.scoring.targets.task)
        self._each.append(scored.metrics)
        if scored.outputs is not None:
            self._mean.add(scored.outputs, fold.config.model.returns, fold.config.model.class_axis, weight)

    def evaluation(self) -> Evaluation | None:
        if not self._each:
            return None
        fold, subset, first = self._first
        values = {
            name: [own.get(name) for own in self._each] for name in first.metrics if not fold.config.metric_of(name)
        }
        metrics: MetricValues = {name: None if None in own else statistics.fmean(own) for name, own in values.items()}  # type: ignore[arg-type]
        outputs = None if first.outputs is None else self._mean.outputs
        if outputs is not None and first.targets is not None:
            scoring, weights = fold.trial.scoring, fold.row_weights(subset, first.rows)
            fold.seed(Purpose.METRICS, 0, subset)
            sums = shard_scores(scoring, outputs, first.targets, len(first.rows), weights)
            metrics |= metric_values(scoring, sums, outputs, first.targets, weights)
        return Evaluation(first.rows, outputs, first.targets, metrics)


def evaluate(
    fold: Fold, engine: Engine, subset: Subset, rows: np.ndarray, epoch: int, most_shards: int | None = None
) -> Evaluation:
    """Score `rows` with the current weights, which are those of `epoch`; or only some shards, evenly spread."""
    shards = fold.evaluation_shards(subset, rows, epoch)
    if most_shards and most_shards < len(shards):
        shards = [shards[at * len(shards) // most_shards] for at in range(most_shards)]
    return _join_shards(fold, engine.flat_model, subset, epoch, zip(shards, _scored(fold, engine, shards), strict=True))


def _join_shards(
    fold: Fold, flat_model: FlatModel, subset: Subset, epoch: int, pieces: Iterator[tuple[Shard, Scored]]
) -> Evaluation:
    totals: Totals = {}
    scores: Totals = {}
    spool, loss, states = Spool(fold.scratch), HeldOutLoss(fold, flat_model, subset), []
    for shard, piece in pieces:
        if not is_finite(piece.totals):
            raise diverged(shard)
        add_totals(totals, piece.totals)
        add_totals(scores, piece.scores)
        spool.add({"rows": shard.rows, "outputs": piece.outputs, "targets": piece.targets})
        if isinstance(piece.unscored, Piece):
            loss.add(shard.rows, piece.unscored)
        elif piece.unscored is not None:
            states.append(piece.unscored)
    rows, outputs, targets = spool.joined().values()
    if subset == Subset.UNLABELLED:
        return Evaluation(rows, outputs, None, {})
    if fold.config.joins_shards:
        fold.seed(Purpose.WHOLE_BATCH, epoch, subset, 0)
        if not is_finite(totals := loss.totals()):
            raise diverged(f"epoch {epoch}, evaluation")
    elif states:
        totals |= merged_metrics(flat_model.module, states)
    if not all(metric.is_built_in for metric, _ in fold.trial.metrics):
        fold.seed(Purpose.METRICS, epoch, subset)
    metrics = metric_values(fold.trial.scoring, scores, outputs, targets, fold.row_weights(subset, rows))
    return Evaluation(rows, outputs, targets, (loss_values(totals) if totals else {}) | metrics)


def _scored(fold: Fold, engine: Engine, shards: Sequence[Shard]) -> Iterator[Scored]:
    """Ask for only as many shards at a time as fit in memory. Their size is learnt from the first two."""
    subset, done = shards[0].subset, 0
    while done < len(shards):
        size = fold.output_bytes.get(subset)
        pieces = engine.evaluate(shards[done : done + max(2, 2 * MEMORY_BYTES // size if size else 0)])
        done += len(pieces)
        sizes = (sum(array.nbytes for _, array in leaves({0: p.outputs, 1: p.targets}, "")) for p in pieces)
        fold.output_bytes[subset] = max(size or 1, *sizes)
        while pieces:
            yield pieces.pop(0)


def score(fold: Fold, engine: Engine, subset: Subset, rows: np.ndarray, epoch: int) -> Evaluation | None:
    return evaluate(fold, engine, subset, rows, epoch) if len(rows) else None


def test_subset(trial: Trial) -> Subset:
    return Subset.TEST if trial.source_of(Subset.TEST).description.has_targets else Subset.UNLABELLED


def test_rows(fold: Fold, set_aside: np.ndarray) -> np.ndarray:
    """Return the rows of the test set. A nested fold has none: it only serves to choose a trial."""
    if fold.id.nested:
        return set_aside[:0]
    return fold.trial.test_source.description.labelled if fold.trial.test_source else set_aside

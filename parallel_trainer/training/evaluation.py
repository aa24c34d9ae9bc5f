"""Scores rows: every row once, in shards of a fixed size, joined in row order."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from parallel_trainer.errors import InputError, TrainingError
from parallel_trainer.objectives.readings import read
from parallel_trainer.objectives.terms import Totals, add_totals, loss_figures
from parallel_trainer.seeds import Purpose
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.outputs import join, map_leaves
from parallel_trainer.training.work import Engine, Subset

Figures = dict[str, float | None]
"""Losses and metrics by name. An undefined figure is None."""


@dataclass(frozen=True)
class Evaluation:
    rows: np.ndarray
    outputs: Any
    targets: Any
    figures: Figures


def evaluate(fold: Fold, engine: Engine, subset: Subset, rows: np.ndarray, epoch: int) -> Evaluation:
    """Score `rows` with the current weights, which are those of `epoch`."""
    shards = fold.evaluation_shards(subset, rows, epoch)
    scored = engine.evaluate(shards)
    totals: Totals = {}
    for shard, piece in zip(shards, scored, strict=True):
        if not all(math.isfinite(total) for total, _ in piece.totals.values()):
            raise diverged(shard)
        add_totals(totals, piece.totals)
    outputs, targets = join([piece.outputs for piece in scored]), join([piece.targets for piece in scored])
    if subset == Subset.UNLABELLED:
        return Evaluation(rows, outputs, None, {})
    fold.seed(Purpose.METRICS, epoch, subset)
    return Evaluation(rows, outputs, targets, loss_figures(totals) | _metrics(fold, outputs, targets))


def diverged(where: object) -> TrainingError:
    return TrainingError(
        f"The loss became NaN or infinite in {where}.\n"
        "Lower optimizer.lr, set optimizer.clip_norm or data.normalize, or look at these rows."
    )


def _metrics(fold: Fold, outputs: Any, targets: Any) -> Figures:
    kind = fold.trial.source.description.targets
    figures: Figures = {}
    reading = None
    for metric, function in fold.trial.metrics:
        if metric.is_built_in:
            reading = reading or read(outputs, targets, kind.task, kind.ignore_index)
            value = function(reading) if len(reading.truth) else math.nan
        else:
            value = function(map_leaves(torch.tensor, outputs), map_leaves(torch.tensor, targets))
        named = {f"{metric.title}/{k}": v for k, v in value.items()} if isinstance(value, Mapping) else None
        for name, figure in (named or {metric.title: value}).items():
            figures[name] = _number(name, figure)
    return figures


def _number(name: str, value: Any) -> float | None:
    try:
        return None if value is None or not math.isfinite(value) else float(value)
    except (TypeError, ValueError, RuntimeError):
        message = f"The metric {name} gave a {type(value).__name__}. Return a number, or a dict of numbers."
        raise InputError(message, "metrics") from None

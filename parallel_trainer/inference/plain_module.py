"""Predicts with a fold's model as an ordinary module, without an engine."""

from typing import Any

import numpy as np
import torch
from torch import nn

from parallel_trainer.support.seeds import Purpose
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.passes.forward import Given, precision, shard_pass
from parallel_trainer.training.types.outputs import to_arrays
from parallel_trainer.training.types.shards import Shard, Subset


def outputs_of(fold: Fold, module: nn.Module, epoch: int, position: int, rows: np.ndarray, fetched: Any) -> Any:
    """Return one shard's outputs in the data's units. `fetched` is what the source gives for its rows."""
    trial = fold.trial
    fold.seed(Purpose.EVALUATION, epoch, Subset.UNLABELLED, position)
    given = Given(*trial.source.assemble(fetched, fold.scalings, trial.dtype), None, len(rows))
    with torch.no_grad(), precision(trial, "cpu"):
        done = shard_pass(fold, module, given, Shard(Subset.UNLABELLED, epoch, 0, position, 1, rows))
    return trial.source.restore(rows, to_arrays(done.output), to_arrays(done.target), fold.scalings)[0]

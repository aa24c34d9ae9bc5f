"""Dropout's masks, addressed by the row's position in its epoch, so that any range of them is one cheap draw."""

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.seeds import Purpose, entropy
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.stacks.mlp.gradient import MlpGradient

_LEVELS = 2**16
_UNITS_PER_DRAW = 4


class Dropout:
    def __init__(self, fold: Fold, mlp: MlpGradient) -> None:
        self.address = fold.config.seed, Purpose.DROPOUT, *fold.id
        self._units = sum(mlp.hidden)
        self._draws_per_row = -(-self._units // _UNITS_PER_DRAW)
        self._threshold = min(round(mlp.dropout * _LEVELS), _LEVELS - 1)
        self.scale = _LEVELS / (_LEVELS - self._threshold)
        self.is_on = bool(self._threshold and self._units)
        self._epochs_run = self._position = 0

    def kept(self, epochs_run: int, first: int, count: int) -> np.ndarray:
        """Return which hidden units are kept, for `count` rows from position `first` in the epoch."""
        if epochs_run != self._epochs_run:
            self._bits, self._epochs_run, self._position = (
                np.random.PCG64(entropy(*self.address, epochs_run)),
                epochs_run,
                0,
            )
        if first != self._position:
            self._bits.advance((first - self._position) * self._draws_per_row % 2**128)
        self._position = first + count
        draws = self._bits.random_raw((count, self._draws_per_row))
        return draws.view("<u2")[:, : self._units] >= self._threshold


def scaled_mask(kept: np.ndarray, scale: float | Tensor, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(kept.view(np.uint8)).to(dtype).mul_(scale)

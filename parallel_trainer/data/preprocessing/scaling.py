"""Per-fold normalisation: fitted on a fold's training rows alone, in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from parallel_trainer.data.arrays import blocks

if TYPE_CHECKING:  # an export does without pydantic
    from parallel_trainer.config.data import Channels


@dataclass(frozen=True)
class Scaling:
    """`(x - mean) / std`, where both are shaped to broadcast against one row."""

    mean: np.ndarray
    std: np.ndarray
    lengths: str | None = None  # the input that says where each row's padding starts; padding stays 0

    def apply(self, rows: np.ndarray) -> np.ndarray:
        centred = rows - self.mean
        centred /= self.std
        return centred

    def undo(self, rows: np.ndarray) -> np.ndarray:
        """Reverse a scaling of flat rows, for rows of any shape."""
        return (rows.reshape(len(rows), -1) * self.std + self.mean).reshape(rows.shape)


def infer_channels(row_shape: tuple[int, ...]) -> Channels:
    """Guess the channel axis: none for (28, 28), last for (200, 6) and (32, 32, 3), otherwise first."""
    if len(row_shape) == 2 and row_shape[0] == row_shape[1]:
        return "none"
    if len(row_shape) >= 2 and row_shape[-1] < row_shape[0] and (len(row_shape) == 2 or row_shape[-1] <= 4):
        return "last"
    return "first"


def fit_scaling(array: np.ndarray, rows: np.ndarray, channels: Channels) -> Scaling:
    """Fit per column or, for more axes, per channel. A constant column is centred and not scaled."""
    kept = 1 if array.ndim == 2 else {"first": 1, "last": array.ndim - 1, "none": None}[channels]
    axes = tuple(axis for axis in range(array.ndim) if axis == 0 or axis != kept)
    cuts = list(blocks(len(rows), math.prod(array.shape[1:])))
    count = len(rows) * math.prod(array.shape[axis] for axis in axes[1:])

    def block(cut: slice) -> np.ndarray:
        return array.take(rows[cut], axis=0).astype(np.float64)

    mean = np.sum([block(cut).sum(axes, keepdims=True) for cut in cuts], axis=0) / count
    squares = np.sum([np.square(block(cut) - mean).sum(axes, keepdims=True) for cut in cuts], axis=0)
    std = np.sqrt(squares / count)
    std[std <= np.abs(mean) * count * np.finfo(np.float64).eps] = 1.0
    return Scaling(mean[0], std[0])


def fit_padded_scaling(array: np.ndarray, lengths: np.ndarray, lengths_name: str) -> Scaling:
    """Fit per channel, on the steps that are not padding."""
    steps = array[np.arange(array.shape[1]) < lengths[:, None]] if lengths.any() else array[:, 0]
    flat = fit_scaling(steps.reshape(len(steps), -1), np.arange(len(steps)), "first")
    return Scaling(flat.mean.reshape(array.shape[2:]), flat.std.reshape(array.shape[2:]), lengths_name)

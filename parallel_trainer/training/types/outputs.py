"""Outputs and targets once they leave a shard: NumPy arrays, or dicts of them, joined in row order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.support.nested import as_dicts


def to_arrays(value: Any) -> Any:
    """Copy out the tensors in a value. Sequences become dicts with the keys "0", "1", …; the rest is dropped."""
    return as_dicts(_to_array, value)


def _to_array(value: Any) -> np.ndarray | None:
    if not isinstance(value, Tensor):
        return None
    value = value.detach().float() if value.dtype == torch.bfloat16 else value.detach()
    return np.atleast_1d(value.to_dense().cpu().numpy().copy())


def join(pieces: Sequence[Any]) -> Any:
    """Join shards along their first axis.

    Where their other axes differ, the result is a dict of the flattened `values` and, for each entry along the
    first axis, its `offsets` and `shapes`.
    """
    pieces = [piece for piece in pieces if piece is not None]
    if len(pieces) < 2:
        return pieces[0] if pieces else None
    if isinstance(pieces[0], dict):
        keys = dict.fromkeys(key for piece in pieces for key in piece)
        return {key: join([piece.get(key) for piece in pieces]) for key in keys}
    if all(piece.shape[1:] == pieces[0].shape[1:] for piece in pieces):
        return np.concatenate(pieces)
    return ragged(np.concatenate([piece.reshape(-1) for piece in pieces]), [piece.shape for piece in pieces])


def ragged(values: np.ndarray, piece_shapes: Sequence[tuple[int, ...]]) -> dict[str, np.ndarray]:
    shapes = np.array([shape[1:] for shape in piece_shapes for _ in range(shape[0])], dtype=np.int64)
    return {"values": values, "offsets": np.concatenate([[0], shapes.prod(axis=1).cumsum()]), "shapes": shapes}

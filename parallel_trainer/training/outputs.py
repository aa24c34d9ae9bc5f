"""Outputs and targets once they leave a shard: NumPy arrays, or dicts of them, joined in row order."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_arrays(value: Any) -> Any:
    """Copy out the tensors in a value. Sequences become dicts with the keys "0", "1", …; the rest is dropped."""
    if isinstance(value, Tensor):
        value = value.detach().float() if value.dtype == torch.bfloat16 else value.detach()
        return np.atleast_1d(value.to_dense().cpu().numpy().copy())
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    elif isinstance(value, tuple | list):
        value = value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    if not isinstance(value, Mapping):
        return None
    converted = {str(key): to_arrays(item) for key, item in value.items()}
    return {key: item for key, item in converted.items() if item is not None} or None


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


def leaves(value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each array with its path, such as "outputs/logits"."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{name}/{key}")
    elif value is not None:
        yield name, value


def map_leaves(function: Callable[[np.ndarray], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return None if value is None else function(value)

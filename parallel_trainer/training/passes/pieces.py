"""A shard's outputs and target as plain data, and how the pieces of a batch are joined for its loss."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.support.errors import TrainingError
from parallel_trainer.support.nested import children

Form = Any
"""How tensors are nested: None, "tensor", or a kind of container with the form of each thing that it holds."""


class Piece(NamedTuple):
    rows: int
    form: Form  # of the pair (output, target)
    arrays: list[np.ndarray]


class CannotJoin(TrainingError):
    """Says why a batch's shards do not add up to the batch."""


class _Fields(dict[str, Any]):
    """Stands in for a dataclass or a model's own kind of mapping."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The outputs have no field {name!r}.")
        return self[name]


def taken_apart(output: Any, target: Any) -> tuple[Form, list[Tensor]]:
    """Return the tensors within them, in types that NumPy has, and how they are nested."""
    tensors: list[Tensor] = []
    form = _form((output, target), tensors)
    return form, [one.float() if one.dtype == torch.bfloat16 else one for one in tensors]


def piece_of(output: Any, target: Any, rows: int) -> Piece:
    form, tensors = taken_apart(output, target)
    return Piece(rows, form, [one.detach().cpu().numpy().copy() for one in tensors])


def joined(pieces: Sequence[Piece]) -> list[np.ndarray]:
    """Join each array along its rows. Any other, such as a learnt temperature, must be the same in all shards."""
    if any(piece.form != pieces[0].form for piece in pieces):
        raise CannotJoin("the shards' outputs or targets differ in their fields")
    found = []
    for arrays in zip(*(piece.arrays for piece in pieces), strict=True):
        if is_by_row(arrays, pieces):
            shapes = {array.shape[1:] for array in arrays} - {arrays[0].shape[1:]}
            if shapes:
                raise CannotJoin(f"a row has the shape {arrays[0].shape[1:]} in one shard and {min(shapes)} in another")
            found.append(np.concatenate(arrays))
        elif not all(np.array_equal(array, arrays[0], equal_nan=True) for array in arrays):
            raise CannotJoin(f"a shard of {pieces[0].rows} rows gives a tensor of the shape {arrays[0].shape}")
        else:
            found.append(arrays[0])
    return found


def is_by_row(arrays: Sequence[np.ndarray], pieces: Sequence[Piece]) -> bool:
    return all(array.shape[:1] == (piece.rows,) for array, piece in zip(arrays, pieces, strict=True))


def put_together(form: Form, tensors: Iterator[Tensor]) -> Any:
    if form is None or form == "tensor":
        return form and next(tensors)
    kind, forms = form
    held = {key: put_together(own, tensors) for key, own in forms.items()}
    if kind == "named":
        return _named_tuple(tuple(held))(**held)
    return {"tuple": tuple, "list": list}[kind](held.values()) if kind != "fields" else _Fields(held)


def _form(value: Any, tensors: list[Tensor]) -> Form:
    if value is None:
        return None
    if isinstance(value, Tensor):
        tensors.append(value.to_dense())
        return "tensor"
    held = children(value)
    if held is None and not dataclasses.is_dataclass(value):
        raise CannotJoin(f"the outputs or targets hold a {type(value).__name__}")
    kind = "list" if isinstance(value, list) else "named" if hasattr(value, "_fields") else "tuple"
    kind = "fields" if held is None or isinstance(value, Mapping) else kind
    return kind, {key: _form(item, tensors) for key, item in (vars(value) if held is None else held).items()}


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Outputs", fields)

"""From rows of arrays, or from what the user's dataset, collate function and transform hand over, to a model's inputs.

Every tensor has the type that the model trains in, and lies in memory that torch aligns alike in every process.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from parallel_trainer.runtime.preprocessing import Encoding, Scaling
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import map_leaves

WHOLE = "whole batch"
"""The key under which a batch that is no pair travels as the inputs, to a LightningModule."""

Collate = Callable[[list[Any]], Any]

_DTYPES = {"integer": torch.int64, "bool": torch.bool}


@dataclass(frozen=True)
class Assembly:
    """For each input its name and its type, as in `data.input_types`; and their keywords, if they have any."""

    names: list[str]
    types: Sequence[str]
    keywords: list[str] | None

    def inputs(
        self, arrays: list[np.ndarray], scalings: Sequence[Scaling | Encoding | None], dtype: torch.dtype
    ) -> Any:
        tensors = []
        for kind, array, scaling in zip(self.types, arrays, scalings, strict=False):
            array = scaling.apply(array) if scaling else array
            if isinstance(scaling, Scaling) and scaling.lengths:
                array[np.arange(array.shape[1]) >= arrays[self.names.index(scaling.lengths)][:, None]] = 0
            tensors.append(torch.from_numpy(array).to(_DTYPES.get(kind, dtype), copy=True))
        if self.keywords:
            return dict(zip(self.keywords, tensors, strict=True))
        return tensors[0] if len(tensors) == 1 else tuple(tensors)


def dtype_of(precision: str) -> torch.dtype:
    """Return the type of weights and inputs under `train.precision`."""
    return torch.float64 if precision == "float64" else torch.float32


def collated(collate: Collate, pair: tuple[Any, Any], rows: int, dtype: torch.dtype) -> tuple[Any, Any]:
    """Pass `(inputs, target)` through the user's collate function, as a list of items."""
    items = [map_leaves(operator.itemgetter(row), pair) for row in range(rows)]
    return as_pair(collate(items), dtype, "data.collate")


def as_pair(value: Any, dtype: torch.dtype, key: str) -> tuple[Any, Any]:
    """Check that the part at `key` gave `(inputs, target)`, and make its tensors fit for computing."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        fix = " For items of another form, set data.collate." if key == "data.dataset" else ""
        raise InputError(f"{key} must give a pair (inputs, target), but gave a {type(value).__name__}.{fix}", key)
    inputs, target = value
    return _prepared(dict(inputs) if isinstance(inputs, Mapping) else inputs, dtype), _prepared(target, dtype)


def stacked(items: list[Any], collate: Collate | None, dtype: torch.dtype) -> tuple[Any, Any]:
    """Make a batch of a Dataset's items."""
    if collate is not None:
        return as_pair(collate(items), dtype, "data.collate")
    try:
        inputs, target = as_pair(default_collate(items), dtype, "data.dataset")
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The dataset's items cannot be stacked: {error}\nSet data.collate.", "data.dataset") from None
    return tuple(inputs) if isinstance(items[0][0], tuple) else inputs, target


def in_any_form(collate: Collate | None, items: list[Any]) -> Any:
    """Collate as a `DataLoader` would, for a LightningModule, whose steps take any batch."""
    batch = (collate or default_collate)(items)
    return batch if isinstance(batch, tuple | list) and len(batch) == 2 else ({WHOLE: batch}, None)


def with_target(item: Any) -> Any:
    """Let an item that is only to be predicted be its inputs alone."""
    if not isinstance(item, tuple | list):
        return item, 0
    return (item[0], 0) if len(item) <= 2 else (tuple(item), 0)


def _prepared(value: Any, dtype: torch.dtype) -> Any:
    """A container of the user's own class, such as a packed sequence, is passed on whole."""

    def prepare(item: Any) -> Any:
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            item = torch.from_numpy(item.copy())
        if not isinstance(item, Tensor):
            return item
        if item.is_floating_point() and item.dtype != dtype:
            return item.to(dtype)
        # A math library may sum in another order for another alignment, and only torch's is fixed.
        return item.clone() if item.layout == torch.strided and item.data_ptr() % 64 else item

    return map_leaves(prepare, value, is_leaf=lambda item: type(item) not in (tuple, list, dict))

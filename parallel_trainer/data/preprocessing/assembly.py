"""From a fold's raw rows to the model's inputs. An export holds a copy of this module."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from parallel_trainer.data.preprocessing.scaling import Scaling
from parallel_trainer.data.preprocessing.table_encoding import Encoding
from parallel_trainer.data.user_batches import as_pair
from parallel_trainer.support.nested import map_leaves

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
            # Copied even when the type is right, into memory that torch aligns alike in every process.
            tensors.append(torch.from_numpy(array).to(_DTYPES.get(kind, dtype), copy=True))
        if self.keywords:
            return dict(zip(self.keywords, tensors, strict=True))
        return tensors[0] if len(tensors) == 1 else tuple(tensors)


def collated(
    collate: Callable[[list[Any]], Any], pair: tuple[Any, Any], rows: int, dtype: torch.dtype
) -> tuple[Any, Any]:
    """Pass `(inputs, target)` through the user's collate function, as a list of items."""
    items = [map_leaves(operator.itemgetter(row), pair) for row in range(rows)]
    return as_pair(collate(items), dtype, "data.collate")

"""Preparing what the user's dataset, collate function and transform hand over."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.errors import InputError
from parallel_trainer.nested import map_leaves


def as_pair(value: Any, dtype: torch.dtype, key: str) -> tuple[Any, Any]:
    """Check that the part at `key` gave `(inputs, target)`, and make its tensors fit for computing."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InputError(f"{key} must give a pair (inputs, target), but gave a {type(value).__name__}.", key)
    inputs, target = value
    return _prepared(dict(inputs) if isinstance(inputs, Mapping) else inputs, dtype), _prepared(target, dtype)


def reseed(part: Any, seed: int) -> None:
    """Reseed a part that keeps a generator of its own, as those of Albumentations and MONAI do."""
    part = part.func if isinstance(part, functools.partial) else part
    if hasattr(part, "set_random_seed"):
        part.set_random_seed(seed)
    elif hasattr(part, "set_random_state"):
        part.set_random_state(seed)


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

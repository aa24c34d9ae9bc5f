"""Preparing what the user's dataset, collate function and transform hand over."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.errors import InputError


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
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.dtype != dtype:
            return value.to(dtype)
        # A math library may sum in another order for another alignment, and only torch's is fixed.
        return value.clone() if value.layout == torch.strided and value.data_ptr() % 64 else value
    if type(value) in (tuple, list):
        return type(value)(_prepared(item, dtype) for item in value)
    if type(value) is dict:
        return {key: _prepared(item, dtype) for key, item in value.items()}
    return value

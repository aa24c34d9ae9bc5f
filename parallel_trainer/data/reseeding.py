"""Finds the generators that a dataset or a transform keeps for itself, and seeds them from a shard's address."""

import functools
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from parallel_trainer.parts.object_digest import is_installed

_METHODS = ("set_random_seed", "set_random_state")  # Albumentations' and MONAI's
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBAL_GENERATORS = (torch.default_generator, np.random.random.__self__)  # type: ignore[attr-defined]
_MOST_ITEMS = 64  # in a list that is searched: a longer one holds data
_MOST_OBJECTS = 2000


class Reseeder:
    """A part with one of `_METHODS` answers for all that it holds. `within` is searched for generators too."""

    def __init__(self, part: Any, within: Any = None) -> None:
        self._owners = list({id(owner): owner for owner in [*_find(part), *_find(within)]}.values())
        self.reaches_inside = any(owner is not part for owner in self._owners)

    def reseed(self, seed: int) -> None:
        for number, owner in enumerate(self._owners):
            own = (seed + number * 0x9E3779B9) % 2**32
            if isinstance(owner, np.random.Generator):
                owner.bit_generator.state = type(owner.bit_generator)(own).state
            elif isinstance(owner, torch.Generator):
                owner.manual_seed(own)
            elif isinstance(owner, np.random.RandomState | random.Random):
                owner.seed(own)
            else:
                getattr(owner, next(name for name in _METHODS if hasattr(owner, name)))(own)


def _find(part: Any) -> Iterator[Any]:
    pending, seen = deque([part]), set(map(id, _GLOBAL_GENERATORS))
    while pending and len(seen) < _MOST_OBJECTS:
        if id(item := pending.popleft()) in seen or isinstance(item, type | types.ModuleType | torch.Tensor):
            continue
        seen.add(id(item))
        if isinstance(item, _GENERATORS) or any(
            hasattr(item if item is part else type(item), name) for name in _METHODS
        ):
            yield item
        else:
            pending += _held_by(item)


def _held_by(item: Any) -> list[Any]:
    if isinstance(item, functools.partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(item, types.MethodType):
        return [item.__self__]
    if isinstance(item, list | tuple | dict):
        return list(item.values() if isinstance(item, dict) else item) if len(item) <= _MOST_ITEMS else []
    # A pipeline is often a global variable, or a closure's, of the function that reads an item.
    code = item if isinstance(item, types.FunctionType) else getattr(type(item), "__getitem__", type(item).__call__)
    named = []
    if isinstance(code, types.FunctionType) and not is_installed(code):
        named = [code.__globals__[name] for name in code.__code__.co_names if name in code.__globals__]
        named += [cell.cell_contents for cell in code.__closure__ or () if cell != types.CellType()]
    return [*getattr(item, "__dict__", {}).values(), *named]

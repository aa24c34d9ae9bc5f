"""Seeds the generators that a dataset or a transform keeps for itself from a shard's address.

Every generator that the part refers to is found, however many there are and however deep they lie. They are numbered
in an order that is the same in every process, and each gets the seed of its number. One that is out of reach, such as
one that is made later, is not guessed at: the rehearsal reads the same rows twice, and refuses if they differ.
"""

import functools
import gc
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import cast

import numpy as np
import torch

from parallel_trainer.support.user_code import is_installed, names_in, user_file

_SEEDING_METHODS = ("set_random_seed", "set_random_state")  # Albumentations' and MONAI's
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBAL_GENERATORS = (torch.default_generator, np.random.random.__self__)  # type: ignore[attr-defined]
_VALUES = {type(None), bool, int, float, complex, str, bytes, torch.Tensor, *np.sctypeDict.values()}
_CONTAINERS = {list, tuple, dict}
# A set has another order in each process, and a frame leads to all that the process holds.
_NOT_SEARCHED = (set, frozenset, FrameType, ModuleType, torch.Tensor)


class Reseeder:
    """An object with one of `_SEEDING_METHODS` answers for all that it holds. `within` is searched too."""

    def __init__(self, part: object, within: object = None) -> None:
        self._seeders = [_seeder(generator) for generator in _Search([part, within]).generators()]

    def reseed(self, seed: int) -> None:
        for number, seeder in enumerate(self._seeders):
            seeder((seed + number * 0x9E3779B9) % 2**32)


def _seeder(generator: object) -> Callable[[int], object]:
    if isinstance(generator, np.random.Generator):
        return functools.partial(_seed_bits, generator.bit_generator)
    if isinstance(generator, torch.Generator):
        return generator.manual_seed
    if isinstance(generator, np.random.RandomState | random.Random):
        return generator.seed
    return next(getattr(generator, name) for name in _SEEDING_METHODS if hasattr(generator, name))


def _seed_bits(bits: np.random.BitGenerator, seed: int) -> None:
    bits.state = type(bits)(seed).state


class _Search:
    """Goes breadth first: through the parts' attributes, and then through every other reference.

    A Dataset's digest covers items that were read with these seeds. So the generators in attributes come first, and
    keep their numbers whatever else the code refers to.
    """

    def __init__(self, parts: list[object]) -> None:
        self._parts = parts
        self._seen = set(map(id, _GLOBAL_GENERATORS))
        self._holders: list[object] = []

    def generators(self) -> Iterator[object]:
        for part in self._parts:
            yield from self._reach([part], _attributes)
        self._seen.add(id(random.random.__self__))  # type: ignore[attr-defined]  # seeded with the other globals
        yield from self._reach([other for holder in self._holders for other in _references(holder)], _references)

    def _reach(self, roots: list[object], held_by: Callable[[object], list[object]]) -> Iterator[object]:
        pending = deque(roots)
        while pending:
            item = pending.popleft()
            if id(item) in self._seen:
                continue
            self._seen.add(id(item))
            if type(item) in _CONTAINERS:
                pending += _elements(cast("Iterable[object]", item))
            elif self._is_generator(item):
                yield item
            elif type(item) not in _VALUES and not isinstance(item, _NOT_SEARCHED):
                self._holders.append(item)
                pending += held_by(item)

    def _is_generator(self, item: object) -> bool:
        if isinstance(item, type | ModuleType):
            return False
        owner = item if any(item is part for part in self._parts) else type(item)  # a part may wrap another
        return isinstance(item, _GENERATORS) or any(hasattr(owner, name) for name in _SEEDING_METHODS)


def _attributes(item: object) -> list[object]:
    """Return what an object holds, and what the method that reads an item names."""
    if isinstance(item, type):
        return []
    if isinstance(item, functools.partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(item, MethodType):
        return [item.__self__]
    if isinstance(item, list | tuple | dict):
        return _elements(item)
    held = list(getattr(item, "__dict__", {}).values())
    reader = item if isinstance(item, FunctionType) else getattr(type(item), "__getitem__", type(item).__call__)
    if isinstance(reader, FunctionType) and not is_installed(reader):
        held += [reader.__globals__[name] for name in reader.__code__.co_names if name in reader.__globals__]
        held += _closure(reader)
    return held


def _references(item: object) -> list[object]:
    """Return all that an object refers to, short of the globals and classes of installed packages."""
    if isinstance(item, type):
        return [] if is_installed(item) else [*vars(item).values(), *item.__bases__]
    if isinstance(item, FunctionType):
        named = [] if is_installed(item) else _named_globals(item)
        return [*_attributes(item), *_closure(item), item.__defaults__, item.__kwdefaults__, *named]
    if isinstance(item, np.ndarray):
        return list(item.flat) if item.dtype == object else []
    return [*_attributes(item), *gc.get_referents(item), type(item)]


def _elements(container: Iterable[object]) -> list[object]:
    if isinstance(container, dict):
        is_module = "__spec__" in container  # its globals, to which a compiled function refers
        container = () if is_module else container.values()
    return [element for element in container if type(element) not in _VALUES]


def _closure(function: FunctionType) -> list[object]:
    contents = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            contents.append(cell.cell_contents)
    return contents


def _named_globals(function: FunctionType) -> list[object]:
    """Return the globals that a function names, also through the user's modules, as in `helpers.generator`."""
    names = sorted(names_in(function.__code__))
    found = [function.__globals__[name] for name in names if name in function.__globals__] + _closure(function)
    modules = set()
    for value in found:  # which grows
        if isinstance(value, ModuleType) and value not in modules and _is_users(value):
            modules.add(value)
            found += [vars(value)[name] for name in names if name in vars(value)]
    return found


def _is_users(module: ModuleType) -> bool:
    is_namespace_package = "__path__" in vars(module) and vars(module).get("__file__") is None
    return is_namespace_package or user_file(module) is not None

"""A digest of a Python object by its content, for parts that have no file, such as a notebook's classes.

It follows code, closures and the globals that the code names, and leaves out what differs between two
sessions of Python: file names, line numbers and addresses. So an edit makes a new experiment and a rerun does not.
"""

import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from parallel_trainer.support.user_code import content, is_installed, names_in, user_file

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(Ellipsis))
_CLASS_NOISE = {"__dict__", "__weakref__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}
_HANDLE = "<a handle>"


class HoldsHandle(Exception):
    """An object holds something like an open file, whose content cannot be followed."""


def object_digest(value: object, *, weights: bool = True, handles: bool = True) -> str:
    """Without `weights`, tensors count by their shapes alone, and a module's mode does not count.

    Without `handles`, it raises `HoldsHandle` where it would pass one over.
    """
    digest = xxhash.xxh3_128()
    seen: dict[int, tuple[int, Any]] = {}  # holds each object, so that its id is not used again
    pending = [value]
    while pending:
        item = pending.pop()
        if item is _HANDLE and not handles:
            raise HoldsHandle
        if type(item) in _PLAIN:
            digest.update(repr(item).encode() + b",")
        elif isinstance(item, memoryview):
            digest.update(item)
        elif id(item) in seen:
            digest.update(b"@%d," % seen[id(item)][0])
        else:
            if not isinstance(item, tuple | frozenset):  # whether equal constants are shared is an accident
                seen[id(item)] = len(seen), item
            contents = list(_contents(item) if weights else _structure(item))
            digest.update(f"{type(item).__name__}/{len(contents)},".encode())
            pending += reversed(contents)
    return digest.hexdigest()


def _structure(item: Any) -> Iterator[Any]:
    if isinstance(item, torch.Tensor):
        yield None if torch.nn.parameter.is_lazy(item) else tuple(item.shape)
    elif isinstance(item, torch.nn.Module):
        yield from (type(item), {name: value for name, value in vars(item).items() if name != "training"})
    else:
        yield from _contents(item)


def _contents(item: Any) -> Iterator[Any]:
    if isinstance(item, torch.Tensor):
        yield from (str(item.dtype), item.requires_grad, tuple(item.shape))
        if not torch.nn.parameter.is_lazy(item):
            yield item.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy().data
    elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
        yield from (item.dtype.str, item.shape, np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
    elif type(item) in (list, tuple):
        yield from item
    elif type(item) in (set, frozenset):
        yield from sorted(map(object_digest, item))
    elif isinstance(item, types.MappingProxyType) or type(item) is dict:
        yield from item.items()
    elif isinstance(item, types.ModuleType):
        path = user_file(item)
        yield from (item.__name__, content(path) if path else None)
    elif isinstance(item, type | types.FunctionType) and is_installed(item):
        yield from (item.__module__, item.__qualname__)
    else:
        yield from _code_contents(item)


def _code_contents(item: Any) -> Iterator[Any]:
    if isinstance(item, types.CodeType):
        yield from (item.co_code, item.co_names, item.co_varnames, item.co_consts)
    elif isinstance(item, types.FunctionType):
        yield from (item.__code__, item.__defaults__, item.__kwdefaults__, *(item.__closure__ or ()))
        names = sorted(names_in(item.__code__) - {"__name__", "__file__", "__doc__"})
        yield from ((name, item.__globals__[name]) for name in names if name in item.__globals__)
    elif isinstance(item, types.CellType):
        yield item.cell_contents if item != types.CellType() else None
    elif isinstance(item, type):
        yield from (item.__name__, item.__bases__)
        yield from sorted((name, value) for name, value in vars(item).items() if name not in _CLASS_NOISE)
    elif isinstance(item, property):
        yield from (item.fget, item.fset)
    elif isinstance(item, staticmethod | classmethod):
        yield item.__func__
    else:
        try:
            recipe = item.__reduce_ex__(4)
        except Exception:
            recipe = (_HANDLE,)
        yield from (list(part) if isinstance(part, Iterator) else part for part in recipe)


def packages_of(value: object) -> set[str]:
    """Return the top-level names of the modules that an object comes from, or that its own code names."""
    layers = list(value.modules()) if isinstance(value, torch.nn.Module) else [value]
    kinds = {base for layer in layers for base in (layer if isinstance(layer, type) else type(layer)).__mro__}
    members = [value, *(member for kind in kinds if not is_installed(kind) for member in vars(kind).values())]
    functions = [own for own in members if isinstance(own, types.FunctionType)]
    named = [own.__globals__.get(name) for own in functions for name in names_in(own.__code__)]
    modules = (
        own.__name__ if isinstance(own, types.ModuleType) else getattr(own, "__module__", None)
        for own in (*kinds, *functions, *named)
    )
    return {name.partition(".")[0] for name in modules if isinstance(name, str)}

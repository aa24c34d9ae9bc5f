"""Takes the user's objects apart, one level at a time, and puts other parts back into them."""

import collections
import functools
import itertools
import logging
import random
import threading
import types
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.runtime.weights import is_dense
from parallel_trainer.support import private_api
from parallel_trainer.support.user_code import is_installed, user_file

ATOMS = type(None), bool, int, float, str
GENERATORS = random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator
_WITHOUT_STATE = logging.Logger, weakref.ref, type(threading.Lock()), type(threading.RLock())
_ONLY_REPORTING = {"tqdm", "rich", "tensorboard", "tensorboardX", "wandb", "mlflow"}


class CannotSave(Exception):
    """Its text names a variable, and says why."""


class Handle:
    """An object of ours in the user's hands. Only what it has handed out can change."""

    def _handed_out(self) -> list[Any]:
        return []


class Variables:
    """A running function's local variables."""

    def __init__(self, frame: types.FrameType) -> None:
        self.frame, self.names = frame, sorted(frame.f_locals)


def _flat(pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(pairs))


def pairs_in(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def is_of_python(value: Any) -> bool:
    """Tell an object that is nothing but its attributes. A DataFrame's change when it is only read."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace:
        return True
    has_slots = any(set(vars(base).get("__slots__", ())) - {"__weakref__"} for base in kind.__mro__)
    is_plain = kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not has_slots
    return is_plain and not kind.__module__.startswith("pandas")


def parts_of(value: Any) -> list[Any] | None:
    """Return the objects that one refers to, in the form that `put` takes. None if it cannot be looked into."""
    if isinstance(value, Handle):
        return value._handed_out()  # noqa: SLF001
    if isinstance(value, _WITHOUT_STATE) or _ONLY_REPORTING.intersection(str(type(value).__module__).split(".")):
        return []
    if isinstance(value, Variables):
        return _flat((name, value.frame.f_locals[name]) for name in value.names if name in value.frame.f_locals)
    if isinstance(value, dict | list) and getattr(value, "__dict__", None) and not is_installed(type(value)):
        return None
    if isinstance(value, dict):
        is_of_a_module = "__builtins__" in value
        return _flat(pair for pair in value.items() if not (is_of_a_module and pair[0].startswith("__")))
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return list(value)
    if isinstance(value, Tensor):
        is_plain = is_dense(value) and type(value) in (Tensor, torch.nn.Parameter)
        return [value.requires_grad, value.grad if value.is_leaf else None] if is_plain else None
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else []
    if isinstance(value, GENERATORS):
        return []
    if isinstance(value, np.random.Generator):
        return [value.bit_generator]
    return _parts_of_code(value)


def _parts_of_code(value: Any) -> list[Any] | None:
    if isinstance(value, types.ModuleType):
        return [vars(value)] if user_file(value) else []
    if isinstance(value, types.FunctionType):
        if is_installed(value):
            return []
        own = value.__defaults__, value.__kwdefaults__, vars(value), getattr(value, "__wrapped__", None)
        return [*(value.__closure__ or ()), *own, *([] if _is_wrapper(value) else [value.__globals__])]
    if isinstance(value, type):
        members = () if is_installed(value) else vars(value).items()
        return _flat((name, own) for name, own in members if not name.startswith(("__", "_abc")) or callable(own))
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.BuiltinFunctionType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod | property):
        return []
    return [type(value), vars(value)] if is_of_python(value) else None


def _is_wrapper(function: types.FunctionType) -> bool:
    """A library's decorator gives its own function the name and the module of the user's."""
    return hasattr(function, "__wrapped__") and user_file(types.SimpleNamespace(**function.__globals__)) is None


def put(value: Any, parts: list[Any]) -> None:
    if isinstance(value, Variables):
        private_api.set_locals(value.frame, pairs_in(parts))
    elif isinstance(value, dict):
        kept = {key: own for key, own in value.items() if "__builtins__" in value and key.startswith("__")}
        value.clear()
        for key, own in (kept | pairs_in(parts)).items():
            value[key] = own
    elif isinstance(value, list | collections.deque | set):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(parts)
    elif isinstance(value, Tensor):
        if (value.shape, value.dtype) != (parts[2].shape, parts[2].dtype):
            raise TypeError("a tensor has another shape or type by now")
        value.detach().copy_(parts[2])
        if value.is_leaf:
            value.requires_grad_(parts[0]).grad = parts[1]
    elif isinstance(value, np.ndarray):
        value[...] = parts[0]
    elif isinstance(value, GENERATORS):
        _set_state(value, parts[0])
    elif isinstance(value, type):
        for name, own in pairs_in(parts).items():
            setattr(value, name, own)
    else:
        value.cell_contents = parts[0]


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)

"""What objects hold, as JSON and tensors. One that was there as the loop began goes by its number."""

import collections
import types
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.fitting.objects import (
    ATOMS,
    GENERATORS,
    CannotSave,
    Handle,
    Variables,
    is_of_python,
    pairs_in,
    parts_of,
    put,
    state_of,
)
from parallel_trainer.runtime.weights import is_dense

_CONTAINERS = {kind.__name__: kind for kind in (dict, list, set, collections.OrderedDict, collections.defaultdict)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, int, float)}  # of a defaultdict


class Writer:
    """Turns values into JSON: an atom stands for itself, and anything else is a list that begins with its kind."""

    def __init__(self, objects: list[Any], numbers: Mapping[int, int], changed: Iterable[int]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.variable: str | None = None  # that is being written
        self._numbers, self._count = dict(numbers), len(objects)
        self._new: list[Any] = []  # numbered after the others, and held so that their ids stay their own
        self._changing = [objects[number] for number in changed if isinstance(objects[number], Tensor | np.ndarray)]
        whole = (own for own in objects if type(own) is torch.nn.Parameter and is_dense(own) and _is_whole(own))
        self._owners = {_memory(own): own for own in [*whole, *self._changing] if is_dense(own)}

    def contents_of(self, value: Any) -> list[Any]:
        """Return what `put` needs for an object that was there from the start."""
        parts = parts_of(value)
        if isinstance(value, Tensor) and parts is not None:
            return [*map(self._code, parts), self._tensor(value)]
        if isinstance(value, np.ndarray) and parts is not None:
            return [self._array(value)]
        if isinstance(value, GENERATORS):
            return [self._code(state_of(value))]
        if isinstance(value, Variables) and parts is not None:
            codes = []
            for name, own in pairs_in(parts).items():
                self.variable = name
                codes += [name, self._code(own)]
            self.variable = None
            return codes
        can_be_put = dict, list, set, collections.deque, type
        if parts is None or not (isinstance(value, can_be_put) or (isinstance(value, types.CellType) and parts)):
            raise CannotSave(f"holds a {type(value).__name__} that has changed")
        return list(map(self._code, parts))

    def if_possible(self, value: Any) -> list[Any] | None:
        before = len(self._new), dict(self.tensors), dict(self._owners)
        try:
            return [self._code(value)]
        except CannotSave:
            for own in self._new[before[0] :]:
                del self._numbers[id(own)]
            del self._new[before[0] :]
            self.tensors, self._owners = before[1:]
            return None

    def _code(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if id(value) in self._numbers:
            return ["known", self._numbers[id(value)]]
        if type(value) in (tuple, torch.Size):
            return ["tuple", *map(self._code, value)]
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return ["scalar", self._array(np.asarray(value))]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        self._numbers[id(value)] = self._count + len(self._new)
        self._new.append(value)
        return ["new", self._numbers[id(value)], *self._new_object(value)]

    def _new_object(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        parts = parts_of(value)
        if isinstance(value, Tensor) and parts is not None:
            requires_grad = value.requires_grad and value.is_leaf
            return ["tensor", self._own_or_view(value), kind is not Tensor, requires_grad, self._code(parts[1])]
        if kind is np.ndarray and parts is not None:
            if any(np.may_share_memory(value, _as_array(own)) for own in self._changing):
                raise CannotSave("holds a view of an array that changes")
            return ["array", self._array(value)]
        if parts is not None and any(kind is own for own in _CONTAINERS.values()):
            factory = getattr(value, "default_factory", None)
            if factory is None or factory in _FACTORIES.values():
                return [kind.__name__, factory and factory.__name__, *map(self._code, parts)]
        if id(kind) in self._numbers and parts and is_of_python(value) and not isinstance(value, Handle):
            return ["object", self._code(kind), self._code(dict(vars(value)))]
        raise CannotSave(f"holds a new {kind.__name__}")

    def _own_or_view(self, tensor: Tensor) -> list[Any]:
        """A `state_dict` that was not copied goes on following the weights."""
        owner = self._owners.setdefault(_memory(tensor), tensor)
        if owner is tensor or not tensor.numel():
            return self._tensor(tensor)
        if not _is_whole(owner) or owner.dtype != tensor.dtype:
            raise CannotSave("holds a view of a tensor that changes")
        return ["view", self._code(owner), list(tensor.shape), tensor.stride(), tensor.storage_offset()]

    def _tensor(self, tensor: Tensor) -> list[Any]:
        self.tensors[name := str(len(self.tensors))] = tensor.detach()
        return ["values", name, torch.empty_like(tensor, device="meta").stride(), str(tensor.device)]

    def _array(self, array: np.ndarray) -> list[Any]:
        if array.dtype.names:
            raise CannotSave("holds an array of records")
        order: Any = "F" if np.isfortran(array) else "C"
        self.tensors[name := str(len(self.tensors))] = as_tensor(array.tobytes(order))
        return ["bytes", name, array.dtype.str, array.shape, order]


class Reader:
    def __init__(self, objects: list[Any], tensors: Mapping[str, Tensor]) -> None:
        self._objects, self._tensors = dict(enumerate(objects)), tensors

    def value(self, code: Any) -> Any:
        match code:
            case ["known", number]:
                return self._objects[number]
            case ["tuple", *items]:
                return tuple(map(self.value, items))
            case ["scalar", array]:
                return self.value(array)[()]
            case ["path", text]:
                return Path(text)
            case ["values", name, strides, device]:
                stored = self._tensors[name]
                return torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device=device).copy_(stored)
            case ["view", owner, *place]:
                return self.value(owner).detach().as_strided(*place)
            case ["bytes", name, dtype, shape, order]:
                content = self._tensors[name].numpy().tobytes()
                return np.frombuffer(content, dtype).reshape(shape, order=order).copy(order)
            case ["new", number, *rest]:
                return self._new(number, *rest)
        return code

    def _new(self, number: int, kind: str, *codes: Any) -> Any:
        """It is known before its parts are read, since they may refer to it."""
        if kind == "tensor":
            found = self.value(codes[0])
            made: Any = torch.nn.Parameter(found, codes[2]) if codes[1] else found.requires_grad_(codes[2])
            self._objects[number] = made
            made.grad = self.value(codes[3])
        elif kind == "array":
            made = self._objects[number] = self.value(codes[0])
        elif kind == "object":
            made = self._objects[number] = (own := self.value(codes[0])).__new__(own)
            vars(made).update(self.value(codes[1]))
        else:
            factory = [_FACTORIES[codes[0]]] if codes[0] else []
            made = self._objects[number] = _CONTAINERS[kind](*factory)
            put(made, list(map(self.value, codes[1:])))
        return made


def as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def _is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _memory(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy() if value.is_cpu else np.zeros(0)

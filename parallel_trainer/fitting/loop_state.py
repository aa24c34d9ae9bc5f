"""All that the user's loop changes, so that another process can go on from an epoch's start with the same bits.

As the loop begins, every object that its variables lead to is numbered. The same code before the loop gives the same
numbers in any process. A saved state says what those objects hold now, as plain data and tensors, and restoring puts
that back into the very objects. So a model, its optimizer, a best score and a generator are all saved alike, and
whatever referred to one thing still does.

What has changed and cannot be said in that way raises `CannotSave`. Nothing is pickled, and no code is loaded.
"""

import collections
import functools
import io
import itertools
import logging
import random
import threading
import types
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from parallel_trainer.parts.object_digest import HoldsHandle, is_installed, object_digest
from parallel_trainer.support import private_api
from parallel_trainer.support.user_code import user_file

_ATOMS = type(None), bool, int, float, str
_CONTAINERS = {kind.__name__: kind for kind in (dict, list, set, collections.OrderedDict, collections.defaultdict)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, int, float)}  # of a defaultdict
_GENERATORS = random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator
_WITHOUT_STATE = logging.Logger, weakref.ref, type(threading.Lock()), type(threading.RLock()), types.BuiltinFunctionType
_ONLY_REPORTING = {"tqdm", "rich", "tensorboard", "tensorboardX", "wandb", "mlflow"}
_MOST_OBJECTS = 2_000_000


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


class LoopState:
    """Raises `CannotSave`."""

    def __init__(self, frames: Sequence[types.FrameType], objects: Sequence[Any]) -> None:
        self._objects: list[Any] = []
        self._names: list[str] = []  # of the variable through which each was reached
        self._numbers: dict[int, int] = {}
        self._first: list[Any] = []  # what each held at first: its parts, or a digest
        self._variables = list(map(Variables, frames))
        roots = [pair for own in self._variables for pair in sorted(own.frame.f_locals.items())]
        roots += [(type(own).__name__, own) for own in objects]
        roots += [pair for frame in frames for pair in _globals_of(frame.f_globals)]
        self._number([*roots, *(("a variable", own) for own in self._variables)])
        kinds = " ".join(type(own).__qualname__ for own in self._objects)
        self.form = xxhash.xxh3_64_hexdigest(kinds.encode())
        """A state fits only where this is the same."""

    def saved(self) -> tuple[dict[str, Tensor], list[Any]]:
        changed = [number for number in range(len(self._objects)) if self._has_changed(number)]
        writer = _Writer(self._objects, self._numbers, changed)
        entries: list[Any] = []
        for number in changed:
            value = self._objects[number]
            try:
                if self._has_new_hooks(number):
                    raise CannotSave("has a tensor with a new hook")
                entries.append([number, writer.parts_of(value)])
            except CannotSave as error:
                raise CannotSave(f'"{writer.variable or self._names[number]}" {error}') from None
        for own in self._variables:
            for name, value in sorted(own.frame.f_locals.items()):
                if name not in own.names and (code := writer.if_possible(value)) is not None:
                    entries.append([self._numbers[id(own)], [name, *code]])  # to read any other raises an error
        return writer.tensors, entries

    @property
    def logs(self) -> list[io.IOBase]:
        """The files that are open to be written."""
        files = (own for own in self._objects if isinstance(own, io.TextIOWrapper | io.BufferedWriter))
        return [own for own in files if not own.closed and own.writable() and own.seekable()]

    def restore(self, tensors: Mapping[str, Tensor], entries: Iterable[Any]) -> None:
        reader = _Reader(self._objects, tensors)
        for number, parts in entries:
            _put(self._objects[number], list(map(reader.value, parts)))

    def _number(self, roots: Sequence[tuple[str, Any]]) -> None:
        pending = list(roots[::-1])
        while pending:
            name, value = pending.pop()
            if _is_plain(value) or id(value) in self._numbers:
                continue
            if len(self._objects) == _MOST_OBJECTS:
                raise CannotSave(f'"{name}" leads to more than {_MOST_OBJECTS:,} objects')
            self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
            self._names.append(name)
            parts = _parts(value)
            self._first.append((parts, self._digest(len(self._objects) - 1, parts)))
            if not isinstance(value, set | frozenset):  # whose order may follow addresses
                pending += [(name, part) for part in parts[::-1]] if parts else []

    def _digest(self, number: int, parts: list[Any] | None) -> Any:
        """Of what an object holds beside its parts."""
        value = self._objects[number]
        if isinstance(value, Tensor) and parts is not None:
            return object_digest(value.detach()), _count_hooks(value)
        if isinstance(value, np.ndarray) and parts is not None:
            return value.flags.writeable and not isinstance(value, np.memmap) and object_digest(value)
        if isinstance(value, _GENERATORS):
            return object_digest(_state_of(value))
        if parts is not None:
            return None
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):  # a log has no say
            return not value.closed and not value.writable() and value.seekable() and value.tell()
        try:
            return object_digest(value, handles=False)
        except HoldsHandle:
            raise CannotSave(f'"{self._names[number]}" holds a {type(value).__name__}, whose state is hidden') from None

    def _has_new_hooks(self, number: int) -> bool:
        value, (parts, digest) = self._objects[number], self._first[number]
        return isinstance(value, Tensor) and parts is not None and _count_hooks(value) != digest[1]

    def _has_changed(self, number: int) -> bool:
        (first, digest), value = self._first[number], self._objects[number]
        if not first and isinstance(value, types.ModuleType | types.FunctionType | type):  # a library's
            return False
        parts = _parts(value)
        is_same = first is None or (parts is not None and len(first) == len(parts) and all(map(_is, first, parts)))
        return not is_same or digest != self._digest(number, parts)


def _count_hooks(tensor: Tensor) -> int:
    return sum(len(own or ()) for own in private_api.tensor_hooks(tensor))


def _is(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, str) and a == b)


def _is_plain(value: Any) -> bool:
    return type(value) in _ATOMS or (type(value) is tuple and all(map(_is_plain, value)))


def _globals_of(names: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [*((name, own) for name, own in names.items() if not name.startswith("__")), ("a global", names)]


def _flat(pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(pairs))


def _pairs(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _is_of_python(value: Any) -> bool:
    """Tell an object that is nothing but its attributes. A DataFrame's change when it is only read."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace:
        return True
    has_slots = any(set(vars(base).get("__slots__", ())) - {"__weakref__"} for base in kind.__mro__)
    is_plain = kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not has_slots
    return is_plain and not kind.__module__.startswith("pandas")


def _parts(value: Any) -> list[Any] | None:
    """Return the objects that one refers to, in the form that `_put` takes. None if it cannot be looked into."""
    if isinstance(value, Handle):
        return value._handed_out()  # noqa: SLF001
    if isinstance(value, _WITHOUT_STATE) or _ONLY_REPORTING.intersection(str(type(value).__module__).split(".")):
        return []
    if isinstance(value, Variables):
        return _flat((name, value.frame.f_locals[name]) for name in value.names if name in value.frame.f_locals)
    if isinstance(value, dict):
        is_of_a_module = "__builtins__" in value
        return _flat(pair for pair in value.items() if not (is_of_a_module and pair[0].startswith("__")))
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return list(value)
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized)
        is_plain = is_dense and type(value) in (Tensor, torch.nn.Parameter)
        return [value.requires_grad, value.grad if value.is_leaf else None] if is_plain else None
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else []
    if isinstance(value, _GENERATORS):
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
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod | property):
        return []
    return [type(value), vars(value)] if _is_of_python(value) else None


def _is_wrapper(function: types.FunctionType) -> bool:
    """A library's decorator gives its own function the name and the module of the user's."""
    return hasattr(function, "__wrapped__") and user_file(types.SimpleNamespace(**function.__globals__)) is None


def _put(value: Any, parts: list[Any]) -> None:
    if isinstance(value, Variables):
        private_api.set_locals(value.frame, _pairs(parts))
    elif isinstance(value, dict):
        kept = {key: own for key, own in value.items() if "__builtins__" in value and key.startswith("__")}
        value.clear()
        for key, own in (kept | _pairs(parts)).items():
            value[key] = own
    elif isinstance(value, list | collections.deque | set):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(parts)
    elif isinstance(value, Tensor):
        value.detach().copy_(parts[2])
        if value.is_leaf:
            value.requires_grad_(parts[0]).grad = parts[1]
    elif isinstance(value, np.ndarray):
        value[...] = parts[0]
    elif isinstance(value, _GENERATORS):
        _set_state(value, parts[0])
    elif isinstance(value, type):
        for name, own in _pairs(parts).items():
            setattr(value, name, own)
    else:
        value.cell_contents = parts[0]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


class _Writer:
    """Turns values into JSON: an atom stands for itself, and anything else is a list that begins with its kind."""

    def __init__(self, objects: list[Any], numbers: Mapping[int, int], changed: Iterable[int]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.variable: str | None = None  # that is being written
        self._numbers, self._count = dict(numbers), len(objects)
        self._new: list[Any] = []  # numbered after the others, and held so that their ids stay their own
        self._changing = [objects[number] for number in changed if isinstance(objects[number], Tensor | np.ndarray)]
        self._owners = {_memory(own): own for own in self._changing if isinstance(own, Tensor)}

    def parts_of(self, value: Any) -> list[Any]:
        """Return what `_put` needs for an object that was there from the start."""
        parts = _parts(value)
        if isinstance(value, Tensor) and parts is not None:
            return [*map(self._code, parts), self._tensor(value)]
        if isinstance(value, np.ndarray) and parts is not None:
            return [self._array(value)]
        if isinstance(value, _GENERATORS):
            return [self._code(_state_of(value))]
        if isinstance(value, Variables) and parts is not None:
            codes = []
            for name, own in _pairs(parts).items():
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
        if type(value) in _ATOMS:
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
        parts = _parts(value)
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
        if id(kind) in self._numbers and parts and _is_of_python(value) and not isinstance(value, Handle):
            return ["object", self._code(kind), self._code(dict(vars(value)))]
        raise CannotSave(f"holds a new {kind.__name__}")

    def _own_or_view(self, tensor: Tensor) -> list[Any]:
        """A `state_dict` that was not copied goes on following the weights."""
        owner = self._owners.setdefault(_memory(tensor), tensor)
        if owner is tensor or not tensor.numel():
            return self._tensor(tensor)
        is_whole = owner.nbytes == owner.untyped_storage().nbytes() and owner.dtype == tensor.dtype
        if not is_whole:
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


class _Reader:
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
            _put(made, list(map(self.value, codes[1:])))
        return made


def as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def _memory(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy() if value.is_cpu else np.zeros(0)

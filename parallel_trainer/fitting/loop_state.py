"""All that the user's loop changes, so that another process can go on from an epoch's start with the same bits.

As the loop begins, every object that its variables lead to is numbered. The same code before the loop gives the same
numbers in any process. A saved state says what those objects hold now, as plain data and tensors, and restoring puts
that back into the very objects. So a model, its optimizer, a best score and a generator are all saved alike, and
whatever referred to one thing still does.

What has changed and cannot be said in that way raises `CannotSave`. Nothing is pickled, and no code is loaded.
"""

import io
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from parallel_trainer.fitting.encoding import Reader, Writer
from parallel_trainer.fitting.objects import ATOMS, GENERATORS, CannotSave, Variables, parts_of, put, state_of
from parallel_trainer.parts.object_digest import HoldsHandle, object_digest
from parallel_trainer.support import private_api

_MOST_OBJECTS = 2_000_000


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
        writer = Writer(self._objects, self._numbers, changed)
        entries: list[Any] = []
        for number in changed:
            value = self._objects[number]
            try:
                if self._has_new_hooks(number):
                    raise CannotSave("has a tensor with a new hook")
                entries.append([number, writer.contents_of(value)])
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
        reader = Reader(self._objects, tensors)
        for number, parts in entries:
            put(self._objects[number], list(map(reader.value, parts)))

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
            parts = parts_of(value)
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
        if isinstance(value, GENERATORS):
            return object_digest(state_of(value))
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
        parts = parts_of(value)
        is_same = first is None or (parts is not None and len(first) == len(parts) and all(map(_is, first, parts)))
        return not is_same or digest != self._digest(number, parts)


def _count_hooks(tensor: Tensor) -> int:
    return sum(len(own or ()) for own in private_api.tensor_hooks(tensor))


def _is(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, str) and a == b)


def _is_plain(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(_is_plain, value)))


def _globals_of(names: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [*((name, own) for name, own in names.items() if not name.startswith("__")), ("a global", names)]

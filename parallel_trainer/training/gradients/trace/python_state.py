"""All that a shard's code can reach in Python: attributes, globals and closures, as far as its code names them.

Code that can reach only plain data, torch's operators and arithmetic, and that leaves the data as it was, calls the
same operators for as long as the data stays so. Anything else, such as `print`, `random` or a function of NumPy, can
hide state or have an effect. Each function is looked at as it is entered, and so is stopped before it can use one.
"""

import builtins
import dis
import enum
import functools
import gc
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.support import private_api
from parallel_trainer.support.user_code import user_file
from parallel_trainer.training.gradients.trace import harmless
from parallel_trainer.training.gradients.trace.program import NotTraceable
from parallel_trainer.training.model.lightning_trainer import Trainer

_MOST_VALUES = 20_000

_ATOMS = (bool, int, float, complex, str, bytes, type(None), type(...), type(NotImplemented), slice, range, enum.Enum)
_TORCH_ATOMS = (np.number, np.bool_, torch.dtype, torch.device, torch.layout, torch.memory_format)
_EVERY_MODULES = frozenset([*vars(nn.Module()), "forward", "_compiled_call_impl"])
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_ABSENT = object()


class _Code(NamedTuple):
    """The user's functions that have been entered, and the names of the attributes and globals that they use."""

    entered: set[CodeType]
    names: set[str]
    globals: list[tuple[str, MutableMapping[str, Any], str]]


class PythonState:
    """With `watched`, it is what the code that was watched there would reach from these roots."""

    def __init__(self, roots: Sequence[Any], watched: "PythonState | None" = None) -> None:
        self.description: list[Any] = []
        """Two states that are described alike differ only in the values of their tensors."""
        self.tensors: list[Tensor] = []
        self._roots = [*roots, *private_api.global_module_hooks()]
        self.code: _Code = watched.code if watched else _Code(set(), set(), [])
        self._functions: set[CodeType] = set()  # whose closures have been seen
        self._containers: dict[int, tuple[Any, Any]] = {}  # each with a copy
        self._keys: dict[int, tuple[Any, list[Any]]] = {}  # of those that are more than an object's attributes
        self._slots: dict[tuple[int, str], tuple[Callable[[], Any], Callable[[Any], None], Any]] = {}
        self._seen: dict[int, tuple[int, Any]] = {}
        self.look_again()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within it, code is stopped if it may have an effect. Its changes to plain data are undone, and refused."""
        profiler, collects = sys.getprofile(), gc.isenabled()
        gc.disable()  # or other objects' finalisers would count
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            watched_all = sys.getprofile() is not None  # an error in a profiler removes it
            sys.setprofile(profiler)
            if collects:
                gc.enable()
            self._settle()
            changed = not self._data_is_unchanged()
            if changed:
                self._restore()
        if changed or not watched_all:
            raise NotTraceable("it changes an attribute or a variable" if changed else "it catches every error")

    def is_unchanged(self) -> bool:
        """Quick enough to be asked before each shard."""
        return self._data_is_unchanged() and self._tensor_facts() == self._facts

    def look_again(self) -> None:
        """Call it after a watched pass, in the course of which layers may have held other tensors."""
        self._walk()
        self._settle()
        self._facts = self._tensor_facts()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if (
            event == "call"
            and frame.f_code not in self.code.entered
            and not harmless.is_trusted(frame.f_globals.get("__name__"))
        ):
            self._admit(frame.f_code, frame.f_globals)

    def _admit(self, code: CodeType, namespace: MutableMapping[str, Any]) -> None:
        user = _full_name(code, namespace)
        self.code.entered.add(code)
        self.code.names.update(code.co_names)
        for instruction in dis.get_instructions(code):
            action, name = instruction.opname, instruction.argval
            if action.endswith(("_GLOBAL", "LOAD_NAME")):
                self.code.globals.append((user, namespace, name))
            elif action == "IMPORT_NAME":
                self.code.globals.append((user, sys.modules, name.partition(".")[0]))
            elif action.endswith(("_ATTR", "_METHOD")) and harmless.hides_state(name, written=action == "STORE_ATTR"):
                raise NotTraceable(f"{user} uses .{name}")
        self._walk()
        if (
            code.co_freevars
            and code not in self._functions
            and not any(code in own.co_consts for own in self.code.entered)
        ):
            raise NotTraceable(f"the variables of {code.co_qualname} cannot be found")

    def _walk(self) -> None:
        self.description, self.tensors, self._seen = [], [], {}
        for root in self._roots:
            self._visit(root, "the model or the loss holds ")
        for user, namespace, name in self.code.globals:
            where, value = f"{user} uses {name}", self._slot(namespace, name)
            if value is _ABSENT and (namespace is sys.modules or name not in vars(builtins)):
                raise NotTraceable(where)
            self._visit(getattr(builtins, name) if value is _ABSENT else value, where)

    def _visit(self, value: Any, where: str) -> None:
        kind = type(value)
        if value is _ABSENT or issubclass(kind, _ATOMS + _TORCH_ATOMS):
            self.description.append(repr(value))
            return
        if id(value) in self._seen:
            self.description.append(self._seen[id(value)][0])
            return
        if len(self.description) > _MOST_VALUES:
            raise NotTraceable(f"it can reach more than {_MOST_VALUES:,} values")
        self._seen[id(value)] = len(self.description), value
        self.description.append(kind.__qualname__)
        for name, held in self._contents(value, where):
            self.description.append(name)
            named = isinstance(value, ModuleType) and "." not in where.rpartition(" ")[2]
            is_attribute = where.endswith(" holds ") and isinstance(name, str) and not name.startswith("_")
            self._visit(held, f"{where}.{name}" if named else f"the attribute {name} holds " if is_attribute else where)

    def _contents(self, value: Any, where: str) -> Iterator[tuple[Any, Any]]:
        """Yield what can be reached from a value, each with a name for the description."""
        if isinstance(value, Tensor):
            yield from self._of_tensor(value, where)
        elif isinstance(value, ModuleType):
            is_torch = value.__name__.partition(".")[0] == "torch"  # too large to walk whole for a getattr
            names = sorted(self.code.names & vars(value).keys()) if is_torch else self._named(vars(value))
            yield from ((name, self._slot(vars(value), name)) for name in names)
        elif isinstance(value, type):
            yield from self._of_class(value, where)
        elif isinstance(value, FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, Trainer):
            if used := sorted(self.code.names & (Trainer.UNTRACEABLE | harmless.LOOK_UP_ANY_NAME)):
                raise NotTraceable(f"its step uses {used[0]}")
        elif type(value) in _PARTS:
            yield from ((name, getattr(value, name)) for name in _PARTS[type(value)])
        elif harmless.is_pure(value):
            yield getattr(value, "__qualname__", None) or repr(value), None
        else:
            yield from self._of_instance(value, where)

    def _of_tensor(self, tensor: Tensor, where: str) -> Iterator[tuple[Any, Any]]:
        hooks, after_accumulation = private_api.tensor_hooks(tensor)
        is_plain = type(tensor) is Tensor or harmless.is_trusted(type(tensor).__module__)
        if after_accumulation or not is_plain or tensor.layout != torch.strided or tensor.grad_fn is not None:
            self._refuse(tensor, where)
        self.tensors.append(tensor)
        yield (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.requires_grad), hooks
        yield None, vars(tensor)

    def _of_class(self, kind: type, where: str) -> Iterator[tuple[Any, Any]]:
        yield (kind.__module__, kind.__qualname__), None
        for base in kind.__mro__:
            if harmless.is_trusted(base.__module__) or harmless.is_pure(base):
                continue
            if not harmless.is_written_in_python(base):
                self._refuse(base, where)
            for name in [*self._named(vars(base)), *(self.code.names - vars(base).keys())]:
                held = self._attribute(base, name)
                if held is not _ABSENT:
                    yield name, held

    def _of_function(self, function: FunctionType) -> Iterator[tuple[Any, Any]]:
        yield function.__code__, vars(function)
        if function.__code__ in self.code.entered:
            self._functions.add(function.__code__)
            yield None, (function.__defaults__, function.__kwdefaults__)
            yield from ((None, self._attribute(cell, "cell_contents")) for cell in function.__closure__ or ())

    def _of_instance(self, value: Any, where: str) -> Iterator[tuple[Any, Any]]:
        is_container = isinstance(value, dict | list | tuple | set | frozenset)
        if not is_container and not (hasattr(value, "__dict__") and harmless.keeps_state_in_attributes(type(value))):
            self._refuse(type(value), where)
        if isinstance(value, dict):
            yield from ((None, item) for pair in self._kept(value).items() for item in pair)
            self._keys.setdefault(id(value), (value, list(value)))
        elif is_container:
            yield from ((None, item) for item in (value if isinstance(value, tuple | frozenset) else self._kept(value)))
        if type(value).__module__ not in ("builtins", "collections"):
            yield None, type(value)
        if type(value).__module__ != "collections" and hasattr(value, "__dict__"):
            attributes = self._kept(vars(value))
            # Torch's code, and ours, may read any attribute of a class that it has defined.
            owners = [base for base in type(value).__mro__ if base is not nn.Module]
            is_all_read = any(harmless.is_trusted(base.__module__) and "__init__" in vars(base) for base in owners)
            for name in attributes if is_all_read else self._named(attributes):
                if not private_api.is_rnn_weight_cache(name):
                    yield name, attributes[name]

    def _named(self, namespace: Mapping[str, Any]) -> list[str]:
        """Return the names that the code may look up. Of the special ones, Python calls only functions."""
        if not self.code.names.isdisjoint(harmless.LOOK_UP_ANY_NAME):
            return [name for name in namespace if not name.startswith("__") or type(namespace[name]) is FunctionType]
        return [
            name
            for name, value in namespace.items()
            if name in self.code.names
            or name in _EVERY_MODULES
            or (type(value) is FunctionType and (value.__code__ in self.code.entered or vars(value)))
        ]

    def _kept(self, container: Any) -> Any:
        if id(container) not in self._containers:
            self._containers[id(container)] = (
                container,
                dict(container) if isinstance(container, dict) else list(container),
            )
        return container

    def _slot(self, namespace: MutableMapping[str, Any], name: str) -> Any:
        def put(value: Any) -> None:
            if value is _ABSENT:
                del namespace[name]
            else:
                namespace[name] = value

        get = functools.partial(namespace.get, name, _ABSENT)
        self._slots.setdefault((id(namespace), name), (get, put, get()))
        return get()

    def _attribute(self, owner: Any, name: str) -> Any:
        def put(value: Any) -> None:
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)

        look_up = vars(owner).get if isinstance(owner, type) else functools.partial(getattr, owner)
        get = functools.partial(look_up, name, _ABSENT)
        self._slots.setdefault((id(owner), name), (get, put, get()))
        return get()

    def _settle(self) -> None:
        """Lay all that is kept out flat, so that comparing it takes no Python step for each value."""
        filled = [(live, copy) for live, copy in self._containers.values() if copy]
        self._empty = [live for live, copy in self._containers.values() if not copy]
        self._filled, self._lengths = [live for live, _ in filled], [len(copy) for _, copy in filled]
        self._live = [live.values() if isinstance(live, dict) else live for live in self._filled]
        self._getters = [get for get, _, _ in self._slots.values()]
        self._expected = [item for _, copy in filled for item in (copy.values() if isinstance(copy, dict) else copy)]
        self._live += [live for live, keys in self._keys.values() if keys]
        self._expected += [key for _, keys in self._keys.values() for key in keys]
        self._expected += [value for _, _, value in self._slots.values()]

    def _data_is_unchanged(self) -> bool:
        if any(self._empty) or list(map(len, self._filled)) != self._lengths:
            return False
        return all(map(operator.is_, itertools.chain(*self._live, map(operator.call, self._getters)), self._expected))

    def _tensor_facts(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self.tensors), *map(_REQUIRES_GRAD, self.tensors)]

    def _restore(self) -> None:
        for live, copy in self._containers.values():
            live.clear()
            if isinstance(live, list):
                live.extend(copy)
            else:
                live.update(copy)
        for get, put, value in self._slots.values():
            if get() is not value:
                put(value)

    def _refuse(self, what: Any, where: str) -> NoReturn:
        name = what.__name__ if isinstance(what, type) else "tensor that is computed, hooked or of a subclass"
        raise NotTraceable(f"{where}a {name}" if where.endswith(" ") else where)


def _full_name(code: CodeType, namespace: Mapping[str, Any]) -> str:
    """A library's function goes by its module too."""
    is_users = user_file(SimpleNamespace(__file__=code.co_filename))
    return code.co_qualname if is_users else f"{namespace.get('__name__')}.{code.co_qualname}"


_PARTS = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    SimpleNamespace: ("__dict__",),
}

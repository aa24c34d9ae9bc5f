"""What code may use and still be traced. Whatever is not listed here keeps it eager."""

import functools
import inspect
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

LOOK_UP_ANY_NAME = frozenset(["getattr", "hasattr", "setattr", "__getattribute__", "__dict__", "attrgetter"])

# Their code keeps no state outside the objects that it is given, and reads no value but through an operator.
_TRUSTED_MODULES = frozenset(
    """
    torch torch._tensor torch.jit torch.jit._builtins torch.jit._trace torch._functorch.utils
    lightning.pytorch.core.mixins.hparams_mixin lightning.fabric.utilities.data
    pytorch_lightning.core.mixins.hparams_mixin lightning_fabric.utilities.data
    """.split()
)
_TRUSTED_PACKAGES = tuple(
    f"{name}."
    for name in """
    parallel_trainer abc collections.abc contextlib enum typing torch._C torch._VF torch._jit_internal torch._ops
    torch._library torch.amp torch.autograd torch.backends torch.compiler torch.distributions torch.functional
    torch.nn torch.overrides torch.utils._contextlib torch.utils._python_dispatch
    """.split()
)

_BUILT_INS = frozenset(
    """
    abs all any bool callable classmethod dict divmod enumerate filter float frozenset getattr hasattr int
    isinstance issubclass iter len list map max min next object pow property range reversed round set setattr slice
    sorted staticmethod str sum super tuple type zip
    """.split()
)
_PURE_MODULES = frozenset(["math", "operator", "_operator", "itertools", "_functools", "typing", "torch.return_types"])
_OPERATOR_MODULES = frozenset(f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft"))
_OTHERS = frozenset(["is_grad_enabled", "is_autocast_enabled", "get_default_dtype", "OrderedDict", "partial"])
_TORCH_TYPES = torch.Size, torch.dtype, torch.device, torch.finfo, torch.iinfo

# Autograd's own state is in no attribute, and `tensor_split` can read a buffer, which a tracer cannot hide.
_HIDING = frozenset(
    """
    grad backward requires_grad_ register_hook retain_grad _version storage untyped_storage tensor_split
    """.split()
)


@functools.cache
def is_trusted(module: str | None) -> bool:
    """A named tuple's constructor counts as a module of its own."""
    return module in _TRUSTED_MODULES or f"{module}.".startswith((*_TRUSTED_PACKAGES, "namedtuple_"))


def hides_state(attribute: str, *, written: bool) -> bool:
    return attribute in _HIDING or (written and attribute in ("data", "requires_grad"))


def is_pure(value: Any) -> bool:
    """Tell a function or class that is written in C, and whose results follow from its arguments."""
    if inspect.isgetsetdescriptor(value) or inspect.ismethoddescriptor(value) or type(value).__module__ == "typing":
        return type(value).__module__ in ("builtins", "typing") and not inspect.ismemberdescriptor(value)
    if type(value).__name__ == "_tuplegetter":  # a field of a named tuple
        return True
    if not isinstance(value, type | BuiltinFunctionType):
        return False
    if isinstance(value, type) and (issubclass(value, BaseException) or value in _TORCH_TYPES):
        return not is_written_in_python(value) or value.__module__ == "builtins"
    if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
        return False  # a method, whose object may hold anything
    if value.__module__ == "builtins":
        return value.__name__ in _BUILT_INS
    is_operator = value.__module__ in _OPERATOR_MODULES or value.__qualname__.startswith("_VariableFunctionsClass.")
    if is_operator and value.__name__ in _HIDING:
        return False
    return is_operator or value.__module__ in _PURE_MODULES or value.__name__ in _OTHERS


def is_written_in_python(kind: type) -> bool:
    return not isinstance(vars(kind).get("__new__"), BuiltinFunctionType) and kind.__module__ != "builtins"


def keeps_state_in_attributes(kind: type) -> bool:
    return all(is_written_in_python(base) and not vars(base).get("__slots__") for base in kind.__mro__[:-1])

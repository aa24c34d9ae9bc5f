"""Writes a built-in model out as Python that needs nothing but PyTorch."""

import inspect
import textwrap

from torch import nn

_HEAD = "import torch\nfrom torch import Tensor, nn\n"


def source_code(model: nn.Module) -> str:
    """Return a module whose `build()` gives a model with the same `state_dict()` keys and the same outputs."""
    own = dict.fromkeys(kind for layer in model.modules() for kind in type(layer).__mro__[::-1] if _is_ours(kind))
    build = f"def build():\n    return {textwrap.indent(_expression(model), '    ').lstrip()}\n"
    return "\n\n".join([_HEAD, *map(inspect.getsource, own), build])


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith(__package__)


def _expression(layer: nn.Module) -> str:
    name = type(layer).__name__ if _is_ours(type(layer)) else f"nn.{type(layer).__name__}"
    if hasattr(layer, "arguments"):  # it builds its own children from these
        return f"{name}{layer.arguments!r}"
    if children := "".join(f"{_expression(child)},\n" for child in layer.children()):
        return f"{name}(\n{textwrap.indent(children, '    ')})"
    return f"{name}({layer.extra_repr()})"

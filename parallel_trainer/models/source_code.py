"""Writes a built-in model out as Python that needs nothing but PyTorch."""

import inspect
import textwrap

from torch import nn

from parallel_trainer.models.layers import ChannelsFirst, Residual


def source_code(model: nn.Module) -> str:
    """Return a module whose `build()` gives a model with the same `state_dict()` keys and the same outputs."""
    own = [kind for kind in (ChannelsFirst, Residual) if any(isinstance(layer, kind) for layer in model.modules())]
    build = f"def build():\n    return {textwrap.indent(_expression(model), '    ').lstrip()}\n"
    return "\n\n".join(["from torch import Tensor, nn\n", *map(inspect.getsource, own), build])


def _expression(layer: nn.Module) -> str:
    name = type(layer).__name__ if isinstance(layer, ChannelsFirst | Residual) else f"nn.{type(layer).__name__}"
    if children := "".join(f"{_expression(child)},\n" for child in layer.children()):
        return f"{name}(\n{textwrap.indent(children, '    ')})"
    return f"{name}({layer.extra_repr()})"

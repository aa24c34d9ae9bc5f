"""Layers and checks that the built-in models share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parallel_trainer.models.info import ModelInfo
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import suggest

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


class ChannelsFirst(nn.Module):
    """Brings a batch into PyTorch's order of axes: rows, channels, space."""

    def __init__(self, channels: str) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, inputs: Tensor) -> Tensor:
        if self.channels == "none":
            return inputs.unsqueeze(1)
        return inputs.movedim(-1, 1) if self.channels == "last" else inputs

    def extra_repr(self) -> str:
        return repr(self.channels)


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.body(inputs) + self.shortcut(inputs)).relu()


class Axes:
    """The channels and the space of a convolutional model's input."""

    def __init__(self, info: ModelInfo, model_name: str) -> None:
        shape = only_input(info, model_name)
        self.first_layer = ChannelsFirst(info.channels if len(shape) > 1 else "none")
        _, self.count, *self.space = self.first_layer(torch.empty(1, *shape)).shape
        if len(self.space) not in (1, 2, 3):
            raise InputError(
                f"{model_name} needs rows with 1 to 3 axes of space, but a row has the shape {shape}. "
                "Set data.channels, or use mlp or a model of your own.",
                "model",
            )

    def layer(self, kind: str) -> Any:
        """Return the class, such as `Conv2d` for "Conv", that suits the number of axes."""
        return getattr(nn, f"{kind}{len(self.space)}d")


def only_input(info: ModelInfo, model_name: str) -> tuple[int, ...]:
    if len(info.input_shapes) != 1:
        raise InputError(
            f"{model_name} takes one array, but a row has {len(info.input_shapes)}. "
            "Name one in data.inputs, or use a model of your own.",
            "model",
        )
    return info.input_shape


def activation_layer(name: str) -> nn.Module:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        advice = suggest(str(name), _ACTIVATIONS)
        raise InputError(f'"{name}" is not an activation. {advice}', "model.args.activation")
    return _ACTIVATIONS[name]()


def dropout_layers(rate: float) -> list[nn.Module]:
    if type(rate) not in (int, float) or not 0 <= rate < 1:
        raise InputError(f"dropout is {rate}, but must be at least 0 and below 1.", "model.args.dropout")
    return [nn.Dropout(rate)] if rate else []


def checked_sizes(sizes: int | Sequence[int], name: str, *, at_least: int = 1) -> list[int]:
    listed = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    whole = [size for size in listed if type(size) is int and size > 0]
    if whole != listed or len(whole) < at_least:
        raise InputError(
            f"{name} is {sizes}, but must be positive whole numbers, such as [32, 64].", f"model.args.{name}"
        )
    return whole

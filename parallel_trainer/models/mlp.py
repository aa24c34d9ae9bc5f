"""The built-in multilayer perceptron."""

import math
from collections.abc import Sequence

from torch import nn

from parallel_trainer.models.info import ModelInfo
from parallel_trainer.models.layers import activation_layer, checked_sizes, dropout_layers, only_input


def mlp(
    info: ModelInfo, hidden: Sequence[int] = (128, 64), dropout: float = 0.0, activation: str = "relu"
) -> nn.Module:
    """Linear, activation and dropout for each hidden size, then a linear layer. Rows are flattened."""
    shape = only_input(info, "mlp")
    layers: list[nn.Module] = []
    if len(shape) != 1:
        layers.append(nn.Flatten() if shape else nn.Unflatten(0, (-1, 1)))
    width = math.prod(shape)
    for size in checked_sizes(hidden, "hidden", at_least=0):
        layers += [nn.Linear(width, size), activation_layer(activation), *dropout_layers(dropout)]
        width = size
    return nn.Sequential(*layers, nn.Linear(width, info.outputs))

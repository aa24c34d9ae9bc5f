"""The built-in convolutional network, for signals, images and volumes."""

import math
from collections.abc import Sequence

from torch import nn

from parallel_trainer.models.info import ModelInfo
from parallel_trainer.models.layers import Axes, activation_layer, checked_sizes, dropout_layers


def cnn(
    info: ModelInfo,
    channels: Sequence[int] = (16, 32),
    dropout: float = 0.25,
    batch_norm: bool = True,
    activation: str = "relu",
) -> nn.Module:
    """Convolution, BatchNorm, activation and max-pooling for each width, then dropout and a linear layer."""
    axes = Axes(info, "cnn")
    layers: list[nn.Module] = [axes.first_layer]
    width, space = axes.count, axes.space
    for size in checked_sizes(channels, "channels"):
        layers.append(axes.layer("Conv")(width, size, 3, padding=1, bias=not batch_norm))
        if batch_norm:
            layers.append(axes.layer("BatchNorm")(size))
        layers += [activation_layer(activation), axes.layer("MaxPool")(2, ceil_mode=True)]
        width, space = size, [math.ceil(length / 2) for length in space]
    head = nn.Linear(width * math.prod(space), info.outputs)
    return nn.Sequential(*layers, nn.Flatten(), *dropout_layers(dropout), head)

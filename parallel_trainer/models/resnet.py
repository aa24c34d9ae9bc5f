"""The built-in residual network: He et al.'s CIFAR design, with 8 layers by default."""

from collections.abc import Sequence

from torch import nn

from parallel_trainer.models.info import ModelInfo
from parallel_trainer.models.layers import Axes, Residual, checked_sizes, dropout_layers


def resnet(info: ModelInfo, channels: Sequence[int] = (16, 32, 64), blocks: int = 1, dropout: float = 0.0) -> nn.Module:
    """A stage of `blocks` residual blocks for each width; every stage after the first halves the size."""
    axes = Axes(info, "resnet")
    sizes = checked_sizes(channels, "channels")
    width = sizes[0]
    layers: list[nn.Module] = [axes.first_layer, *_convolution(axes, axes.count, width, 3, 1), nn.ReLU()]
    for stage, size in enumerate(sizes):
        for block in range(checked_sizes([blocks], "blocks")[0]):
            layers.append(_block(axes, width, size, stride=2 if stage and not block else 1))
            width = size
    pooling = axes.layer("AdaptiveAvgPool")(1)
    return nn.Sequential(*layers, pooling, nn.Flatten(), *dropout_layers(dropout), nn.Linear(width, info.outputs))


def _block(axes: Axes, before: int, after: int, *, stride: int) -> nn.Module:
    first, second = _convolution(axes, before, after, 3, stride), _convolution(axes, after, after, 3, 1)
    shortcut = _convolution(axes, before, after, 1, stride) if stride > 1 or before != after else []
    return Residual(nn.Sequential(*first, nn.ReLU(), *second), nn.Sequential(*shortcut))


def _convolution(axes: Axes, before: int, after: int, size: int, stride: int) -> list[nn.Module]:
    convolution = axes.layer("Conv")(before, after, size, stride, padding=size // 2, bias=False)
    return [convolution, axes.layer("BatchNorm")(after)]

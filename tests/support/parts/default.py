"""The tests' default model, as a user would write it."""

import math

from torch import nn


def mlp(info, hidden=(8,), dropout=0.0):
    shape = info.input_shape
    layers = [] if len(shape) == 1 else [nn.Flatten() if shape else nn.Unflatten(0, (-1, 1))]
    width = math.prod(shape)
    for size in hidden:
        layers += [nn.Linear(width, size), nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])]
        width = size
    return nn.Sequential(*layers, nn.Linear(width, info.outputs))

"""Seven models, each with rows that it can learn. Every contender trains them alike."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

BATCH = 128
EPOCHS = 4  # the first warms up, and is not timed
NORMS = 16
SGD = {"lr": 0.01, "momentum": 0.9}


def small_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def large_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))


def dropout_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))


def deep_mlp() -> nn.Module:
    layers = [[nn.Linear(before, 256), nn.ReLU(), nn.Dropout(0.2)] for before in (64, 256, 256)]
    return nn.Sequential(nn.Flatten(), *layers[0], *layers[1], *layers[2], nn.Linear(256, 10))


def searched_mlp(inputs: int, classes: int, hidden: int, dropout: float) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, classes))


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)
        self.dropout, self.head = nn.Dropout(0.1), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.gelu(self.first(x.flatten(1)))
        return self.head(hidden + self.dropout(self.second(self.norm(hidden))))


class Tabular(nn.Module):
    """The levels of two central pixels serve as categories."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(16, 4) for _ in range(2))
        self.body = nn.Sequential(nn.Linear(72, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        codes = (4 * x[:, 27:29] + 4).long()
        return self.body(torch.cat([x, *(table(codes[:, at]) for at, table in enumerate(self.tables))], dim=1))


def cnn() -> nn.Module:
    stages = [[nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)] for a, b in ((1, 16), (16, 32))]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 7 * 7, 10))


def _normed(before: int, after: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_normed(before, after, 3, after // before), nn.ReLU(), _normed(after, after, 3))
        self.shortcut = _normed(before, after, 1, 2) if after > before else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def resnet() -> nn.Module:
    blocks = Block(16, 16), Block(16, 32), Block(32, 64)
    return nn.Sequential(
        _normed(3, 16, 3), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    )


def vgg() -> nn.Module:
    stages = [
        [_normed(a, b, 3), nn.ReLU(), _normed(b, b, 3), nn.ReLU(), nn.MaxPool2d(2)] for a, b in ((3, 32), (32, 64))
    ]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(64 * 8 * 8, 10))


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(28, 128, batch_first=True), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)]
        self.body, self.head = nn.Sequential(nn.Linear(28, 64), *layers), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x).mean(dim=1))


class DigitTransformer(nn.Module):
    """Each pair of pixels is a token."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.places = nn.Linear(2, 64), nn.Parameter(torch.randn(32, 64))
        self.body = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, 0.1, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.embed(x.reshape(-1, 32, 2)) + self.places).mean(dim=1))


def only_exchanges() -> nn.Module:
    """Its shards do next to nothing but wait for each other."""
    return nn.Sequential(nn.Linear(10, 10), *(nn.BatchNorm1d(10) for _ in range(NORMS)))


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    batches: int  # in an epoch
    hidden: tuple[int, ...] = ()  # with which the built-in mlp is the same model

    @property
    def rows(self) -> int:
        return self.batches * BATCH

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the training rows, and then one batch more to hold out."""
        generator = np.random.default_rng(0)
        y = generator.integers(10, size=self.rows + BATCH)
        centres = generator.standard_normal((10, *self.shape), dtype=np.float32)
        return centres[y] / 2 + generator.standard_normal((len(y), *self.shape), dtype=np.float32), y


WORKLOADS = {
    "MLP 64-64-10": Workload(small_mlp, (64,), 600, (64,)),
    "MLP 784-512-256-10": Workload(large_mlp, (784,), 60, (512, 256)),
    "CNN 16-32, 28×28": Workload(cnn, (1, 28, 28), 16),
    "ResNet-8, 32×32": Workload(resnet, (3, 32, 32), 8),
    "VGG 32-32-64-64, 32×32": Workload(vgg, (3, 32, 32), 8),
    "LSTM 128, 28 steps": Workload(Lstm, (28, 28), 20),
    "Transformer 2×64, 28 steps": Workload(Transformer, (28, 28), 6),
}

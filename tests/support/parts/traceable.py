"""Models and losses as users write them, all of which can be traced. They take rows of 6 values and 3 classes."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

SCALE = 0.5


def sequential(width=16, dropout=0.2):
    return nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 3))


class Gated(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.first, self.gate, self.last = nn.Linear(6, width), nn.Linear(width, width), nn.Linear(width, 3)
        self.norm, self.unused = nn.LayerNorm(width), nn.Linear(2, 2)

    def forward(self, x):
        hidden = functional.gelu(self.first(x))
        gate = torch.sigmoid(self.gate(self.norm(hidden)))
        return self.last(hidden + functional.dropout(gate * hidden.tanh(), 0.1, self.training) * SCALE)


class Tabular(nn.Module):
    def __init__(self, momentum=0.1):
        super().__init__()
        self.tables = nn.ModuleList([nn.Embedding(4, 3), nn.Embedding(4, 2, padding_idx=0)])
        self.body = nn.Sequential(nn.Linear(9, 16), nn.BatchNorm1d(16, momentum=momentum), nn.SiLU(), nn.Linear(16, 3))

    def forward(self, x):
        codes = x[:, :2].abs().clamp(max=3).long()
        return self.body(torch.cat([*(table(codes[:, at]) for at, table in enumerate(self.tables)), x[:, 2:]], dim=1))


def convolutions():
    layers = nn.Conv2d(1, 4, 2, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout2d(0.1)
    return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), *layers, nn.Flatten(), nn.Linear(8, 3))


class Recurrent(nn.Module):
    def __init__(self, kind="LSTM"):
        super().__init__()
        self.steps, self.head = getattr(nn, kind)(2, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.steps(x.view(-1, 3, 2))[0][:, -1])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(2, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.register_buffer("places", torch.randn(3, 8))

    def forward(self, x):
        return self.head(self.layer(self.embed(x.view(-1, 3, 2)) * math.sqrt(8) + self.places).mean(1))


@dataclasses.dataclass
class Settings:
    noise: float = 0.1


class Pair(NamedTuple):
    mean: torch.Tensor
    spread: torch.Tensor


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient * -context.factor, None


class Variational(nn.Module):
    """Noise, a constant that each fold draws for itself, a function of its own, and writes in place."""

    def __init__(self):
        super().__init__()
        self.settings, self.projection, self.notes = Settings(), torch.randn(6, 8), print
        self.encode, self.head = nn.Linear(8, 8), nn.Linear(4, 3)

    def sample(self, pair):
        return pair.mean + torch.randn_like(pair.spread) * pair.spread.exp() * self.settings.noise

    def forward(self, x):
        drawn = self.sample(Pair(*self.encode(x @ self.projection).chunk(2, dim=1)))
        padded = torch.zeros(len(x), 4)
        padded[:, 1:] = Reversed.apply(drawn[:, [2, 0, 1]], 0.3)
        return self.head(drawn + padded * torch.tensor([1.0, 2.0, 3.0, 4.0]))


def focal(output, target, gamma=2.0):
    logs = functional.log_softmax(output, dim=1).gather(1, target[:, None]).squeeze(1)
    return -((1 - logs.exp()) ** gamma) * logs


def two_terms(output, target):
    return {"classes": functional.cross_entropy(output, target), "size": output.square().mean(dim=1) / 10}


def leaky(dropout=0.2, slope=0.1, scale=1.0, momentum=0.1):
    """`scale` is of its width."""
    width = round(16 * scale)
    layers = nn.Linear(6, width), nn.BatchNorm1d(width, momentum=momentum), nn.LeakyReLU(slope), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(width, 3))


def wide():
    return nn.Sequential(nn.Linear(6, 512), nn.ReLU(), nn.Linear(512, 512), nn.Dropout(0.1), nn.Linear(512, 3))


def mixed_up(inputs, target):
    share, partners = torch.rand(()), torch.randperm(len(inputs))
    return share * inputs + (1 - share) * inputs[partners], torch.where(share > 0.5, target, target[partners])


def as_keywords(items):
    x, y = map(torch.stack, zip(*items, strict=True))
    return {"x": x, "scale": x[:, :1].abs()}, y

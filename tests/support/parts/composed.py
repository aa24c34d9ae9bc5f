"""Models, losses and datasets that are put together from named pieces, each written as users write it."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

FEATURES, WIDTH = 5, 6


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class RunningScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(WIDTH))

    def forward(self, x):
        scaled = x / self.scale.clone()
        if self.training:
            self.scale.lerp_(x.detach().abs().mean(0) + 0.5, 0.2)
        return scaled


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, WIDTH, batch_first=True)

    def forward(self, x):
        return self.gru(x.view(len(x), -1, 2))[0][:, -1]


BODIES = {
    "relu": nn.ReLU,
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "recurrent": Recurrent,
    "centred": Centred,
    "running scale": RunningScale,
}
HEADS = {
    "raw": lambda x: x,
    "sigmoid": torch.sigmoid,
    "sigmoid by hand": lambda x: 1 / (1 + (-x).exp()),
    "log sigmoid": F.logsigmoid,
    "softmax": lambda x: x.softmax(1),
    "log softmax": lambda x: x.log_softmax(1),
}
ROW_LOSSES = {
    "cross entropy": lambda o, y: F.cross_entropy(o, y, reduction="none", label_smoothing=0.1),
    "nll": lambda o, y: F.nll_loss(o, y, reduction="none"),
    "nll of log": lambda o, y: -o.gather(1, y[:, None]).log().squeeze(1),
    "bce with logits": lambda o, y: F.binary_cross_entropy_with_logits(o, y.to(o).view_as(o), reduction="none"),
    "bce": lambda o, y: F.binary_cross_entropy(o, y.to(o).view_as(o), reduction="none"),
    "bce of exp": lambda o, y: F.binary_cross_entropy(o.exp(), y.to(o).view_as(o), reduction="none"),
    "hinge": lambda o, y: torch.relu(1 - o * y),
    "squares": lambda o, y: (o - y) ** 2,
    "huber": lambda o, y: F.huber_loss(o, y.to(o), reduction="none"),
}


def loss(output, target, kind, reduction):
    values = ROW_LOSSES[kind](output, target)
    if reduction in ("weighted", "pair"):
        weights = 1.0 + (target.reshape(len(target), -1)[:, 0] > 0).to(values)
        total = (values.reshape(len(target), -1).mean(1) * weights).sum()
        return (total, weights.sum()) if reduction == "pair" else total / weights.sum()
    return values if reduction == "none" else values.sum() if reduction == "sum" else values.mean()


class Net(nn.Module):
    def __init__(self, body, outputs, head, flat, own_loss=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(FEATURES, WIDTH), BODIES[body](), nn.Tanh(), nn.Linear(WIDTH, outputs))
        self.head, self.flat, self.own_loss = HEADS[head], flat, own_loss

    def forward(self, x, y=None):
        output = self.head(self.layers(x))
        output = output.squeeze(1) if self.flat else output
        return loss(output, y, **self.own_loss) if self.own_loss and self.training else output


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        with np.load("data.npz") as file:
            self.x, self.y = file["x"], file["y"]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]

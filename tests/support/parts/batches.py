"""Models and losses in which the rows of a batch meet."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def _normed(before, after, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU(inplace=True))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = _normed(1, 4), nn.Linear(6, 3)
        self.body = nn.Sequential(_normed(4, 6, 2), nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6))
        self.shortcut = nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1), nn.BatchNorm2d(6))

    def forward(self, x):
        x = self.stem(x)
        return self.head((self.body(x) + self.shortcut(x)).relu().mean((2, 3)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.up = _normed(1, 3), _normed(3, 4), nn.ConvTranspose2d(4, 3, 2, 2)
        self.head = nn.Sequential(_normed(6, 3), nn.Conv2d(3, 3, 1))

    def forward(self, x):
        skip = self.down(x)
        return self.head(torch.cat([skip, self.up(self.bottom(F.max_pool2d(skip, 2)))], 1))


def dice(output, target):
    """Over the whole batch, as most who segment write it."""
    shares, truth = output.softmax(1), F.one_hot(target, 3).movedim(-1, 1)
    return 1 - (2 * (shares * truth).sum((0, 2, 3)) / (shares + truth).sum((0, 2, 3))).mean()


def class_weights(output, target):
    return F.cross_entropy(output, target, output.new_tensor([1, 10, 3]))


def hardest_half(output, target):
    return F.cross_entropy(output, target, reduction="none").topk(len(target) // 2).values.mean()


def summed(output, target):
    return F.cross_entropy(output, target, reduction="sum")


def negatives_by_row(output, target):
    return F.cross_entropy(output @ output.T / 9, torch.arange(len(output)), reduction="none")


def one_class(output, target):
    """Many shards have no row of it."""
    return F.cross_entropy(output[target == 1], target[target == 1], reduction="sum"), (target == 1).sum()


class WithActivation(nn.BatchNorm1d):
    """As timm writes it: with a `forward` of its own, that does not call the base class's."""

    def forward(self, x):
        if self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training, self.momentum, self.eps).tanh()


class SyncWithActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


class Twice(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return self.norm(self.norm(x).tanh() + x)


class Checkpointed(Twice):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


NORMS = {
    "plain": nn.BatchNorm1d,
    "called twice": Twice,
    "without weights": lambda width: nn.BatchNorm1d(width, affine=False),
    "without statistics": lambda width: nn.BatchNorm1d(width, track_running_stats=False),
    "cumulative": lambda width: nn.BatchNorm1d(width, momentum=None),
    "subclassed": WithActivation,
    "lazy": lambda width: nn.LazyBatchNorm1d(),
    "sync": nn.SyncBatchNorm,
    "sync, subclassed": SyncWithActivation,
    "checkpointed": Checkpointed,
}


def mlp(norms=("plain",), dropout=0.0):
    layers = [nn.Linear(6, 5)]
    for name in norms:
        layers += [NORMS[name](5), nn.Tanh(), *[nn.Dropout(dropout)] * bool(dropout), nn.Linear(5, 5)]
    return nn.Sequential(*layers, nn.Linear(5, 3))


def spectral():
    first, second = (nn.utils.parametrizations.spectral_norm(nn.Linear(6, size)) for size in (6, 3))
    return nn.Sequential(first, nn.BatchNorm1d(6), nn.Tanh(), second)


class Base(nn.Module):
    """Wide enough for its batches to be cut by default."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(6, 64), nn.BatchNorm1d(64), nn.Linear(64, 3)

    def hidden(self, x):
        return self.first(x[:, None].expand(-1, 1024, -1)).tanh().mean(1)

    def forward(self, x):
        return self.head(self.norm(self.hidden(x)))


class WarmingUp(Base):
    def set_epoch(self, epoch):
        self.mixes = epoch > 1

    def hidden(self, x):
        return super().hidden(x + x.flip(0) * self.mixes)


def mixup(x, y):
    return (x + x.flip(0) if random.random() < 0.5 else x), y


def one_long_item():
    x = torch.linspace(-1, 1, 96 * 6).view(96, 1, 6).sin()
    return [(own.expand(1 + (row == 50), -1), row % 3) for row, own in enumerate(x)]


def padded(items):
    x, y = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(x, batch_first=True).mean(1), torch.tensor(y)


class Drawing(Base):
    """Draws from every global generator, before and after its shard has waited."""

    def noisy(self, x):
        return F.dropout(x, 0.2, self.training) + np.random.randn() / 9 + random.random() / 9

    def forward(self, x):
        return self.head(self.noisy(self.norm(self.noisy(self.first(x)))))


class Gated(Base):
    """It mixes rows through a gate that begins at 0."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        x = self.hidden(x)
        return self.head(x + self.gate * 50 * x.flip(0))


class Ghost(Base):
    def forward(self, x):
        return self.head(torch.cat([self.norm(part) for part in self.hidden(x).tensor_split(1 + (len(x) > 3))]))


class Largest(Base):
    def __init__(self, from_epoch=1):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))
        self.from_epoch = from_epoch

    def set_epoch(self, epoch):
        self.is_due = epoch >= self.from_epoch

    def forward(self, x):
        if self.training and self.is_due:
            self.largest += x.max()
        return self.head(self.hidden(x))


class Keeping(Base):
    def forward(self, x):
        self.skip = self.hidden(x)
        return self.head(self.norm(self.skip) + self.skip.mean(1, keepdim=True)[: len(x)])


class KeepingADraw(Base):
    def forward(self, x):
        self.scale = torch.rand(64)
        return self.head(self.norm(self.hidden(x)) * self.scale)


class Skipping(Base):
    def forward(self, x):
        x = self.hidden(x)
        return self.head(x if self.training and random.random() < 0.001 else self.norm(x))


class Branching(Base):
    """Its shards part only for a row that no rehearsal sees."""

    def forward(self, x):
        return self.head(self.hidden(x) if x.max() > 100 else self.norm(self.hidden(x)))


def scripted():
    return torch.jit.script(mlp())


class Step(Base):
    def log_dict(self, values):
        raise AssertionError("the trainer takes this over")

    def __init__(self, kind="plain"):
        super().__init__()
        self.kind = kind

    def training_step(self, batch, batch_idx):
        x, y = batch
        losses = F.cross_entropy(self(x), y, reduction="none")
        loss = losses.mean() if self.kind == "plain" else losses.sum() / (losses > 0).sum()
        self.log("train_loss", loss)
        return 2 * loss + self.head.weight.norm() / 100

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_penalty(model, x, target):
    x = x.detach().requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.tanh().sum(), x, create_graph=True)
    return F.cross_entropy(output, target, reduction="none") + slope.square().sum(1)


def first_phase(model, x, target):
    return F.cross_entropy(model(x), target)


def second_phase(model, x, target):
    return model(x).square().mean(1)

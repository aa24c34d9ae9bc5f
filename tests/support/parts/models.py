"""Models of the kinds that users bring."""

import os
import random
import time

import numpy as np
import torch
from torch import nn


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3), nn.Linear(144, 3)
    )


def plain():
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))


def normed(momentum=0.1):
    return nn.Sequential(nn.BatchNorm1d(6, momentum=momentum), nn.Linear(6, 3))


def in_evaluation_mode():
    return nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 3)).eval()


def in_training_mode():
    return in_evaluation_mode().train()


def lazy():
    return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3))


def parametrized():
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 5))
    return nn.Sequential(first, nn.ReLU(), nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, num_layers=2, dropout=0.2, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.TransformerEncoderLayer(6, 2, 16, 0.1, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.encoder(x).mean(1))


class Noisy(nn.Module):
    """Draws from all three generators, and sleeps for a time that no seed decides."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))

    def forward(self, x):
        if os.urandom(1)[0] < 8:
            time.sleep(0.003)
        return self.layers(x + 0.1 * (torch.randn_like(x) + np.random.normal() + random.random()))


class Heads(nn.Module):
    """Has a head that is never used, one that only rows above 100 use, and a frozen layer."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.rare, self.unused, self.usual = nn.Linear(6, 3), nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x):
        marked, features = x[:, :1] > 100, self.frozen(x).tanh()
        return self.usual(features) + (self.rare(features) * marked if marked.any() else 0)


class Tokens(nn.Module):
    def __init__(self, tied=False, sparse=False, max_norm=None):
        super().__init__()
        self.embedding, self.output = nn.Embedding(7, 4, sparse=sparse, max_norm=max_norm), nn.Linear(4, 7, bias=False)
        if tied:
            self.output.weight = self.embedding.weight

    def forward(self, tokens):
        return self.output(self.embedding(tokens).mean(1).tanh())


class PerToken(Tokens):
    def forward(self, tokens):
        return self.output(self.embedding(tokens)).transpose(1, 2)


class Clamping(nn.Linear):
    def __init__(self, assign):
        super().__init__(6, 3)
        self.assign = assign

    def forward(self, x):
        if self.assign:
            self.weight.data = self.weight.data.clamp(-100, 100)
        else:
            self.weight.data.clamp_(-100, 100)
        return super().forward(x)


class Stateful(nn.Module):
    """Keeps buffers in place and by assignment, calls one BatchNorm twice, and follows the epoch."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(6), nn.Linear(6, 3)
        for name in ("calls", "doubled", "announcements"):
            self.register_buffer(name, torch.zeros(()))
        self.epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch
        self.announcements += 1

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.doubled = 2 * self.calls
        self.norm(2 * x)
        return self.head(self.norm(x)) / self.epoch + 0.01 * self.calls


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.other = nn.Linear(6, 3), nn.Linear(6, 1)

    def forward(self, x, scale=1.0):
        return {"logits": self.head(x * scale), "extra": self.other(x), "note": "not a tensor"}


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 3, dtype=torch.complex64))

    def forward(self, x):
        return (torch.fft.rfft(x) @ self.weight).real


class Failing(nn.Linear):
    """Fails on the row that holds 1000."""

    def __init__(self, how):
        super().__init__(6, 3)
        self.how = how

    def forward(self, x):
        if (x == 1000).any():
            if self.how == "raise":
                raise ZeroDivisionError("the user's own mistake")
            if self.how == "nan":
                return super().forward(x) * torch.nan
            os.kill(os.getpid(), self.how)
        return super().forward(x)


def cap_rows(model, norm=0.5):
    last = list(model.modules())[-1]
    last.weight.data = torch.renorm(last.weight.data, 2, 0, norm)


class OwnLosses(Named):
    """Takes dicts, gives named losses in training, and predictions in evaluation."""

    def forward(self, x, targets):
        outputs = super().forward(x)
        if not self.training:
            return outputs
        chosen = targets == 0
        masked = (outputs["extra"][:, 0] - 1)[chosen].square().sum(), chosen.sum()
        return {"class": nn.functional.cross_entropy(outputs["logits"], targets, reduction="none"), "masked": masked}


class LossBesideLogits(Named):
    """As Hugging Face's models do."""

    def forward(self, x, labels=None):
        logits = super().forward(x)["logits"]
        return {"logits": logits} | ({} if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)})


def segmenter(classes=3):
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, classes, 1))


def deep():
    layers = nn.Linear(6, 200), nn.LayerNorm(200), nn.Dropout(0.1), nn.Linear(200, 200), nn.Linear(200, 200)
    return nn.Sequential(*layers, nn.Linear(200, 3))

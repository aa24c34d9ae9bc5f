"""Models for rows of 1×8×8, with dropout and torch's own initial weights."""

import torch
from torch import nn


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, 3))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(16, 20, 2, batch_first=True, dropout=0.1), nn.Linear(20, 3)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 4, 16))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.head = nn.Embedding(8, 16), nn.Linear(16, 3)
        self.embed, self.body = nn.Linear(8, 16), nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)

    def forward(self, x):
        return self.head(self.body(self.embed(x[:, 0]) + self.places(torch.arange(8))).mean(1))


def stage(before, after):
    return nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(2, after), nn.SiLU()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.middle = nn.Sequential(*stage(1, 4)), nn.Sequential(nn.MaxPool2d(2), *stage(4, 8))
        self.bottom = nn.Sequential(nn.AvgPool2d(2), *stage(8, 8), nn.Dropout2d(0.1), nn.ConvTranspose2d(8, 8, 2, 2))
        self.up = nn.Sequential(*stage(16, 4), nn.Upsample(scale_factor=2, mode="bilinear"))
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        middle = self.middle(top := self.top(x))
        return self.head(torch.cat([top, self.up(torch.cat([middle, self.bottom(middle)], 1))], 1))


class Spectral(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 4), Spectrum())


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x).abs()


class Smoothed(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.copy_(torch.fft.irfft(torch.fft.rfft(parameter.grad)[..., :2], parameter.shape[-1]))
        super().step()


def whiten(model):
    left, _, right = torch.linalg.svd(weight := next(model.parameters()), full_matrices=False)
    weight.copy_(left @ right)

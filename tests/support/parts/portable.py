"""Models for rows of 1×6×6, wide enough for the kernels of different CPUs to part ways."""

import torch
from torch import nn


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, 3))


def cnn():
    stage = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stage, nn.Flatten(), nn.Dropout(0.2), nn.Linear(72, 3))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 20, batch_first=True), nn.Linear(20, 3)
        nn.init.orthogonal_(self.lstm.weight_hh_l0)

    def forward(self, x):
        return self.head(self.lstm(x[:, 0])[0][:, -1])


class Transformer(nn.Module):
    """Also calls the functions that portable mode replaces."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 16), nn.TransformerEncoderLayer(16, 2, 24, batch_first=True))
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        y = self.body(x[:, 0]).mean(1)
        unit = torch.sigmoid(y) * 0.9
        return self.head(y.atan() + unit.sqrt() + unit**0.5 + unit.asin() + unit.acos() / 2)

"""Models of time, as users bring them."""

import torch
from torch import nn

from parallel_trainer import PredictiveCorrective


def frame_model():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Dropout(0.2), nn.Flatten(), nn.LazyLinear(3))


def volume_model():
    return nn.Sequential(nn.Conv3d(3, 2, 3), nn.Flatten(), nn.LazyLinear(3))


class Cell(nn.Module):
    """Its state is one tensor."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.RNNCell(2, 4), nn.Linear(4, 3)

    def forward(self, x, state=None):
        outputs = []
        for step in x.unbind(1):
            state = self.cell(step, state)
            outputs.append(self.head(state))
        return torch.stack(outputs, 1), state


def corrective():
    return PredictiveCorrective(nn.Linear(2, 3), nn.Sequential(nn.Linear(2, 3), nn.Tanh()))

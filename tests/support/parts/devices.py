"""Models that check how a GPU runs them."""

import torch
from torch import nn


class MixedPrecision(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rnn, self.head = nn.Linear(6, 4), nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        steps = self.first(x)
        last = self.rnn(steps, hx=None)[0][:, -1]
        assert x.is_cpu or (steps.dtype, last.dtype) == (torch.bfloat16, torch.float32)
        return self.head(last)

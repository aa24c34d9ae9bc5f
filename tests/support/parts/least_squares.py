"""The problem that Torch7's reference trajectories solve, and a way to feed a loss any outputs."""

import json
from pathlib import Path

import torch
from torch import nn


class Solution(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.module1, self.module2 = nn.Linear(2, 1), nn.Linear(1, 1)
        nn.utils.vector_to_parameters(torch.tensor(start, dtype=torch.float32), self.parameters())

    def forward(self, rows):
        return rows @ nn.utils.parameters_to_vector(self.parameters())


def half_squared_error(output, target):
    return (output - target).square() / 2


def record(model):
    with Path("steps.jsonl").open("a") as file:
        file.write(json.dumps(nn.utils.parameters_to_vector(model.parameters()).tolist()) + "\n")


class Scripted:
    """A metric that gives the next of some values each time."""

    def __init__(self, values):
        self.values = iter([*values, 0])

    def __call__(self, outputs, targets):
        return next(self.values)


class Table(nn.Module):
    """Its outputs are its weights, so one step of SGD at a rate of 1 shows the loss's gradient."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = nn.Parameter(torch.tensor(outputs, dtype=torch.float64))

    def forward(self, rows):
        return self.outputs[rows.long()[..., 0]]

"""Parts that break the promise, each in one way that `verify` must name."""

import os

import numpy as np
import torch
from torch import nn


def noise():
    return int.from_bytes(os.urandom(4)) / 2**32


class Urandom(nn.Module):
    def forward(self, x):
        return x + noise() / 100


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls / 1000)


class Late(nn.Module):
    """Faulty from step 50 on. Its buffer counts the steps in a way that keeps the promise."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += self.training
        return x + noise() / 100 if self.training and self.steps >= 50 else x


class Wrapping(nn.Module):
    """Hands a blameless layer inputs that differ."""

    def __init__(self):
        super().__init__()
        self.inner, self.generator = nn.Tanh(), np.random.default_rng()

    def forward(self, x):
        return self.inner(x + self.generator.normal())


class NoisyBackward(nn.Module):
    def forward(self, x):
        y = x.clone()
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient * noise())
        return y.clone()


def around(layer):
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh())
    model.add_module("culprit", globals()[layer]())
    model.add_module("head", nn.Linear(5, 3))
    return model


def unseeded_weights():
    model = nn.Linear(6, 3)
    nn.init.constant_(model.bias, noise())
    return model


def by_process(inputs, target):
    return inputs + os.getpid() % 997 / 997, target


class Unseeded(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, row):
        return np.random.default_rng([os.getpid(), row]).normal(size=6) + row % 3, row % 3


def noisy_loss(output, target):
    return nn.functional.cross_entropy(output, target) * (1 + noise())


def noisy_constraint(model):
    list(model.parameters())[-1].add_(noise() / 100)


def noisy_metric(outputs, targets):
    return noise()


def in_batch_negatives(output, target):
    return nn.functional.cross_entropy(output @ output.T, torch.arange(len(output)))

"""Models whose forward pass is more than operators, so that a trace would lose something."""

import itertools
import logging
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CALLS = 0
SEEN = []
PRIOR = torch.zeros(8)
SHARED = {"scale": 1.0}


class Around(nn.Module):
    uses = 0

    def __init__(self, what):
        super().__init__()
        self.first, self.last, self.between = nn.Linear(6, 8), nn.Linear(8, 3), globals()[what]
        self.calls, self.scale, self.counter = 0, 1.0, itertools.count()
        self.generator, self.total, self.closure = torch.Generator().manual_seed(1), torch.zeros(()), counting()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        return self.last(self.between(self, self.first(x)).relu())


class Annealed(Around):
    def set_epoch(self, epoch):
        self.scale = 1 / epoch


def counting():
    count = 0

    def next_count():
        nonlocal count
        count += 1
        return count

    return next_count


def scaled(model, x):
    return x * model.scale * SHARED["scale"]


def branch(model, x):
    return x * 2 if x.max() > 2 else x


def hidden_read(model, x):
    return x * torch.tensor([x.detach().max() > 2, 1.0]).sum()


def listed(model, x):
    return x * len([value for value in x[0].tolist() if value > 0])


def product(model, x):
    return x + x.relu().prod(dim=1, keepdim=True)


def selection(model, x):
    return x + x[x > 0].sum() / len(x[x > 0])


def through_numpy(model, x):
    return x * torch.from_numpy(x.detach().numpy() > 0)


def numpy_draw(model, x):
    return x * np.random.uniform(0.5, 1)


def python_draw(model, x):
    return x if random.random() < 0.9 else -x


def late_import(model, x):
    from random import random as draw

    return x * draw()


def own_generator(model, x):
    return x + torch.randn(x.shape, generator=model.generator)


def clock(model, x):
    return x if time.time() else -x


def printing(model, x):
    print("called")
    return x


def printing_if_short(model, x):
    return printing(model, x) if len(x) < 4 else x


def logged(model, x):
    logging.StreamHandler().emit(logging.makeLogRecord({"msg": "called"}))
    return x


def writing(model, x):
    with Path("calls.txt").open("a") as file:
        file.write("called\n")
    return x


def attribute(model, x):
    model.calls += 1
    return x / model.calls


def class_attribute(model, x):
    type(model).uses += 1
    return x / type(model).uses


def global_counter(model, x):
    global CALLS
    CALLS += 1
    return x / CALLS


def appending(model, x):
    SEEN.append(len(x))
    return x / len(SEEN)


def closure(model, x):
    return x / model.closure()


def iterator(model, x):
    return x / (1 + next(model.counter))


def plain_tensor(model, x):
    return x / model.total.add_(1).clone()


def buffer(model, x):
    return x / model.steps.add_(1).clone()


def after_evaluation(model, x):
    if not model.training:
        model.scale = model.scale * 0.9
    return x * model.scale


def catching(model, x):
    try:
        return x * x.max().item()
    except BaseException:
        return x


def checkpointed(model, x):
    return checkpoint(printing, model, x, use_reentrant=False)


def changing_a_global(inputs, target):
    SHARED["scale"] = float(inputs[0, 0].abs())
    return inputs, target


def set_by_the_factory(model, x):
    return x * SHARED["scale"] + PRIOR


def drawing_a_global(in_place):
    if in_place:
        PRIOR.normal_()
    else:
        SHARED["scale"] = 1 + torch.rand(1).item()
    return Around("set_by_the_factory")


def remembered():
    SEEN[:] = [nn.Linear(6, 3)]
    return SEEN[0]


def penalised(output, target):
    return nn.functional.cross_entropy(output, target) + sum(model.weight.abs().sum() for model in SEEN)


def of_two_kinds(info):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh() if info.fold == 3 else nn.ReLU(), nn.Linear(8, 3))


def following_the_model(inputs, target):
    return inputs + SEEN[0].weight.detach()[0], target


def dropping_a_step(inputs, target):
    return inputs[:, : int(torch.randint(3, 6, ()))], target

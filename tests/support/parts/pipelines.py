"""Datasets, collate functions and transforms of the kinds that users bring."""

import json
import os
import random
import traceback

import numpy as np
import torch


class Points(torch.utils.data.Dataset):
    def __init__(self, training, rows=96):
        self.training = training
        self.x = np.random.default_rng(0).normal(size=(rows, 6)) + (np.arange(rows) % 3)[:, None]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + self.training * np.random.normal(size=6) / 10, row % 3


class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, row):
        return [(row + at) % 7 for at in range(2 + row % 5)]


def pad(sentences):
    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sentences)), True, -100)
    return tokens.clamp(min=0), tokens


def as_keywords(items):
    return {"x": torch.stack([x for x, _ in items]), "scale": 0.5}, torch.stack([y for _, y in items])


def is_rehearsal():
    return any("/rehearsal/" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))


def count_rows(inputs, target):
    if not is_rehearsal():
        with open("rows.txt", "a") as file:  # noqa: PTH123
            file.write(f"{len(inputs)}\n")
    return inputs, target


def jitter(inputs, target):
    draws = [random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()]
    if "DRAWS" in os.environ and not is_rehearsal():
        with open(os.environ["DRAWS"], "a") as file:  # noqa: PTH123
            file.write(json.dumps(draws) + "\n")
    return inputs.add_(sum(draws) / 10), target


class OwnGenerator:
    """Ignores the global generators, as Albumentations does."""

    def __init__(self):
        self.generator = np.random.default_rng()

    def set_random_seed(self, seed):
        self.generator = np.random.default_rng(seed)

    def __call__(self, inputs, target):
        return inputs.numpy() + self.generator.normal(size=inputs.shape) / 10, target


def record(event):
    with open("events.txt", "a") as file:  # noqa: PTH123
        file.write(f"{event.kind} {event.fold} {event.epoch}\n")
    if event.history:
        event.history.clear()
    torch.manual_seed(os.getpid())

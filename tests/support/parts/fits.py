"""Functions for `fit`, as people write their own loops."""

import copy
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

CALLS = []


def note(name, text):
    """By system calls that no hook sees, so that the file is no part of the experiment."""
    Path(f"{name}-{os.getpid()}-{time.monotonic_ns()}.note").symlink_to(text)


def strike(moment):
    """Die, once, if the test has asked for this moment."""
    if Path(f"kill-{moment}").exists():
        Path(f"kill-{moment}").unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))


def tensors(rows):
    return torch.as_tensor(rows.inputs), torch.as_tensor(rows.targets)


def train_epoch(model, loader, optimizer):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x + 0.01 * np.random.randn() + 0.01 * random.random()), y).backward()
        optimizer.step()


@torch.no_grad()
def loss_on(model, rows):
    x, y = tensors(rows)
    return F.cross_entropy(model.eval()(x), y).item()


def plain(fold, lr=0.02):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(2):
        train_epoch(model, DataLoader(TensorDataset(*tensors(fold.train)), 16, shuffle=True), optimizer)
        strike("plain")
    return lambda x: model.eval()(torch.as_tensor(x)).softmax(1).detach().numpy()


class Stopper:
    def __init__(self):
        self.waited = 0

    def __call__(self, loss, model):
        self.waited += 1
        if not hasattr(self, "best") or loss < self.best:
            self.best, self.waited, self.model = np.float64(loss), 0, copy.deepcopy(model)


def looping(fold, lr=0.3, epochs=6, keeps="a copy", workers=0):
    """Its best epoch is not its last."""
    train, valid = fold.train.split(0.25)
    model, generator = network(), np.random.default_rng(fold.seed)
    shuffler = torch.Generator().manual_seed(fold.seed)
    options = {"num_workers": workers, "generator": shuffler, "persistent_workers": keeps == "workers"}
    loader = DataLoader(TensorDataset(*tensors(train)), 16, shuffle=True, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    best, losses, stopper = np.inf, [], Stopper()
    endless = (number for number in range(99)) if keeps == "a generator" else None
    log = (fold.dir / "log.txt").open("w")
    loop = fold.epochs(epochs, model, optimizer, scheduler)
    for count, epoch in enumerate(loop) if keeps == "a count" else ((0, own) for own in loop):
        note("epoch", str(epoch))
        train_epoch(model, loader, optimizer)
        model[0].bias.data += 0.01 * (generator.normal() + count + len(CALLS) + (next(endless) if endless else 0))
        CALLS.append(epoch)
        log.write(f"{epoch} ")
        if keeps == "a hook" and epoch == 1:
            model[0].weight.register_hook(torch.neg)
        valid.inputs[0] += 1
        losses.append(loss_on(model, valid))
        scheduler.step(losses[-1])
        stopper(losses[-1], model)
        if losses[-1] < best and epoch < 2:
            best, kept = losses[-1], model.state_dict() if keeps == "a view" else copy.deepcopy(model.state_dict())
            torch.save(kept, fold.dir / "best.pt")
            unsaved = lambda: 0  # noqa: E731
        fold.log(val_loss=np.mean(losses), loss=0.0)
        strike(epoch)
    log.close()
    model.load_state_dict(torch.load(fold.dir / "best.pt") if keeps == "a file" else kept)
    model[0].bias.data += unsaved() if keeps == "a function" else 0
    return stopper.model if keeps == "an object" else model


def two_loops(fold):
    model, loader = network(), DataLoader(TensorDataset(*tensors(fold.train)), 16, shuffle=True)
    for stage, lr in enumerate((0.1, 0.01)):
        optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
        for epoch in fold.epochs(3, model, optimizer):
            train_epoch(model, loader, optimizer)
            strike(3 * stage + epoch)
    return model


def only_logging(fold, lr=0.02, name="loss"):
    model, loader = network(), DataLoader(TensorDataset(*tensors(fold.train)), 16, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(4):
        train_epoch(model, loader, optimizer)
        fold.log(**{name: loss_on(model, fold.train)})
    return model


def shares(fold, noise=0.0):
    chances = np.bincount(np.asarray(fold.train.targets), minlength=3) + noise * np.random.rand(3)
    return lambda inputs: np.tile(chances / chances.sum(), (len(inputs), 1))


def counting(fold):
    CALLS.append(fold.number)
    return shares(fold, noise=len(CALLS))


def by_the_clock(fold):
    np.random.seed(int(time.time()))
    return shares(fold, noise=9)


def on_its_device(fold):
    print(fold.device)
    return shares(fold)


def chatty(fold):
    print("hello")
    os.write(2, b"\r 10%\r100%\n")
    return shares(fold)


def faulty(fold, fault):
    """Only its second fold fails."""
    if fold.number != 2:
        return shares(fold)
    if fault != "ignores its rows":
        shares(fold)
    if fault == "raises":
        raise ValueError("my own mistake")
    if fault == "hangs":
        time.sleep(99)
    if fault == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "exits":
        sys.exit(3)
    if fault == "shares a file":
        torch.save(torch.ones(1), "best.pt")
        torch.load("best.pt")
    outputs = {
        "one row": lambda x: np.ones((1, 3)) / 3,
        "labels": lambda x: np.arange(len(x)) % 3,
        "logits": lambda x: np.asarray(x)[:, :3] * 9,
        "NaN": lambda x: np.full((len(x), 3), np.nan),
    }
    return outputs.get(fault)

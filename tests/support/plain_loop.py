"""The independent reference: ordinary PyTorch on unsplit batches, in float64."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from parallel_trainer.execution.fold_run import FoldRun
from parallel_trainer.storage.files.tensors import write_tensors
from tests.support.lab import read_h5

IN_ORDER = {"train.precision": "float64", "train.shuffle": False}


def start_of(lab, model):
    """Load into `model` the weights that the lab's config starts from."""
    untrained = lab.train(settings={"optimizer": {"name": "sgd", "lr": 0}, "train.epochs": 1})
    weights = load_file(untrained.folder / "weights.safetensors")
    model = model.to(torch.float64)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(weights[name])
    return model


def initial_weights():
    """A hook that has a fold leave its first weights in initial.safetensors."""
    begin = FoldRun._begin

    def noting(run):
        begin(run)
        write_tensors(Path("initial.safetensors"), run.state.flat_model.state_dict())

    FoldRun._begin = noting


def batches_of(done, size=16):
    rows, data = read_h5(done.run / "splits.h5")["fold-1"]["train"], np.load(done.cwd / "data.npz")
    x, y = (torch.from_numpy(data[name][rows]) for name in "xy")
    x, y = (tensor.double() if tensor.is_floating_point() else tensor for tensor in (x, y))
    return list(zip(x.split(size), y.split(size), strict=True))


def plain_loop(model, optimizer, loss, batches, *, epochs=2, per_round=1, before_step=None, after_step=None):
    for _ in range(epochs):
        for first in range(0, len(batches), per_round):
            gradients = []
            for x, y in batches[first : first + per_round]:
                optimizer.zero_grad()
                loss(model(x), y).backward()
                gradients.append([None if p.grad is None else p.grad.to_dense() for p in model.parameters()])
            for gradient in gradients:
                for parameter, value in zip(model.parameters(), gradient, strict=True):
                    parameter.grad = value
                if before_step:
                    before_step()
                optimizer.step()
                if after_step:
                    after_step()
    return model


def distance(done, model):
    ours = load_file(done.folder / "weights.safetensors")
    assert ours.keys() == model.state_dict().keys()
    return float(np.max([(ours[name] - value).abs().max().item() for name, value in model.state_dict().items()]))

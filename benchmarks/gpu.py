"""Rows per second on one GPU, against a plain loop with and without PyTorch's deterministic flags.

python -m benchmarks.gpu ours|loop|deterministic DEVICE
"""

import functools
import json
import os
import sys
import time
from pathlib import Path

import torch

from benchmarks.contenders import ours
from benchmarks.measuring import Figures, in_turn, print_table, python
from benchmarks.workloads import BATCH, EPOCHS, SGD, WORKLOADS, Workload
from parallel_trainer.support.environment import coordinator_environment

WAYS = {"Loop": "loop", "Loop, deterministic": "deterministic", "Ours": "ours"}


def run(scratch: Path, repeats: int, device: str = "cuda") -> None:
    def rates(way: str) -> Figures:
        environment = coordinator_environment() if way == "ours" else None
        return python("-m", "benchmarks.gpu", way, device, cwd=scratch, environment=environment)[0]

    medians = in_turn({name: functools.partial(rates, way) for name, way in WAYS.items()}, repeats)
    rows = [
        [model, *(f"{medians[way][model]:,.0f}" for way in WAYS), f"{rate / medians['Loop, deterministic'][model]:.2f}"]
        for model, rate in medians["Ours"].items()
    ]
    print_table(["Rows per second", *WAYS, "Ours / deterministic"], rows)


def loop(workload: Workload, device: str) -> list[float]:
    """A careful user's loop: the data on the GPU, a fused optimizer, and one wait in each epoch."""
    torch.manual_seed(0)
    x, y = (torch.from_numpy(array).to(device) for array in workload.data())
    model = workload.build().to(device)
    optimizer, ends = torch.optim.SGD(model.parameters(), fused=True, **SGD), []
    for _ in range(EPOCHS):
        for rows in torch.randperm(workload.rows).to(device).view(-1, BATCH):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x.index_select(0, rows)), y.index_select(0, rows))
            loss.backward()
            optimizer.step()
        loss.item()
        ends.append(time.perf_counter())
    return ends


if __name__ == "__main__":
    way, device = sys.argv[1:]
    if way == "deterministic":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    figures = {}
    for name, workload in WORKLOADS.items():
        if device == "cuda":
            workload = workload._replace(batches=100)
        ends = (
            ours(workload, 1, gpus=[0] if device == "cuda" else None).ends if way == "ours" else loop(workload, device)
        )
        figures[name] = workload.rows * (EPOCHS - 1) / (ends[-1] - ends[0])
    print(json.dumps(figures))

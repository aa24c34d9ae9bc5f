"""Trains every workload in one way, and prints rows per second.

python -m benchmarks.contenders ours|loop|ddp N
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.distributed
import torch.multiprocessing
from torch import nn

from benchmarks.workloads import BATCH, EPOCHS, SGD, WORKLOADS, Workload


def ours(workload: Workload, workers: int) -> list[float]:
    """The whole trainer, history and fingerprints included. Returns the time at which each epoch ended."""
    from parallel_trainer.config.loading import ConfigFile, check_config
    from parallel_trainer.experiment.events import Event, Message
    from parallel_trainer.experiment.requests import TrainRequest
    from parallel_trainer.experiment.run import run_experiment

    x, y = workload.data()
    arrays = {"x": x, "y": y, "fold": np.repeat([-1, 1], [workload.rows, BATCH])}
    document = {
        "data": {"path": "<arrays>"},
        "model": f"benchmarks.workloads:{workload.build.__name__}",
        "split": {"column": "fold"},
        "train": {"epochs": EPOCHS, "batch_size": BATCH, "shard_size": BATCH // 2},
        "evaluation": {"every": EPOCHS + 1},
        "optimizer": {"name": "sgd", **SGD},
    }
    ends = []

    def note(message: Message) -> None:
        if isinstance(message, Event) and message.kind == "epoch":
            ends.append(time.perf_counter())

    config = check_config(ConfigFile("benchmark", Path.cwd(), "", document), {})
    result = run_experiment(TrainRequest(config, [1], [1], workers, fresh=True, objects={"<arrays>": arrays}), note)
    assert result.ok, result
    return ends


def loop(workload: Workload, rank: int = 0, ranks: int = 1) -> list[float]:
    """A loop as a careful user writes it: tensors in memory, no DataLoader, a fused optimizer."""
    torch.manual_seed(0)
    x, y = map(torch.from_numpy, workload.data())
    model = workload.build()
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    optimizer, shuffler = torch.optim.SGD(model.parameters(), fused=True, **SGD), torch.Generator().manual_seed(0)
    ends = []
    for _ in range(EPOCHS):
        for rows in torch.randperm(workload.rows, generator=shuffler).view(-1, ranks, BATCH // ranks)[:, rank]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.index_select(0, rows)), y.index_select(0, rows)).backward()
            optimizer.step()
        ends.append(time.perf_counter())
    return ends


def report(train: Callable[[Workload], list[float]], *, quiet: bool = False) -> None:
    rates = {}
    for name, workload in WORKLOADS.items():
        ends = train(workload)
        rates[name] = workload.rows * (EPOCHS - 1) / (ends[-1] - ends[0])
    if not quiet:
        print(json.dumps(rates))


def ddp_rank(rank: int, ranks: int, rendezvous: str) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{rendezvous}/ranks", rank=rank, world_size=ranks)
    report(lambda workload: loop(workload, rank, ranks), quiet=rank > 0)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    way, count = sys.argv[1], int(sys.argv[2])
    if way == "ours":
        report(lambda workload: ours(workload, count))
    elif way == "loop":
        torch.set_num_threads(count)
        report(loop)
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(ddp_rank, (count, folder), count)

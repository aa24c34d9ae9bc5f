"""Trains every workload in one way, and prints rows per second.

python -m benchmarks.contenders ours|portable|loop|ddp N [channels_last|built_in]

`threads` in place of `ours` takes whole batches on N math threads.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed
import torch.multiprocessing
from torch import nn

from benchmarks.workloads import BATCH, EPOCHS, SGD, WORKLOADS, Workload, resnet


class Trained(NamedTuple):
    ends: list[float]  # the time at which each epoch ended
    accuracy: float | None  # on the batch that is held out


def run_ours(
    document: dict[str, Any],
    arrays: dict[str, np.ndarray],
    workers: int,
    emit: Any,
    *,
    sweep: bool,
    gpus: list[int] | None = None,
) -> None:
    """The whole trainer, history and fingerprints included."""
    from parallel_trainer.config.loading import ConfigFile, check_config
    from parallel_trainer.interface.requests import TrainRequest
    from parallel_trainer.sweeps.run import run_experiment

    config = check_config(ConfigFile("benchmark", Path.cwd(), "", {"data": {"path": "<arrays>"}, **document}), {})
    request = TrainRequest(
        config, None if sweep else [1], 1, workers, fresh=True, objects={"<arrays>": arrays}, gpus=gpus
    )
    assert run_experiment(request, emit).ok


def ours(
    workload: Workload,
    workers: int,
    *,
    epochs: int = EPOCHS,
    shard_size: int | None = None,
    gpus: list[int] | None = None,
    built_in: bool = False,
    math_threads: int = 1,
    portable: bool = False,
) -> Trained:
    from parallel_trainer.interface.events import Event, Message

    x, y = workload.data()
    document = {
        "model": f"benchmarks.workloads:{workload.build.__name__}",
        "split": {"column": "fold"},
        "train": {"epochs": epochs, "batch_size": BATCH, "shard_size": shard_size, "math_threads": math_threads},
        "evaluation": {"every": epochs + 1},
        "optimizer": {"name": "sgd", **SGD},
    }
    document["train"]["portable"] = portable
    if built_in:
        document["model"] = {"name": "mlp", "args": {"hidden": list(workload.hidden)}}
    ends, accuracies = [], []

    def note(message: Message) -> None:
        if isinstance(message, Event) and message.result:
            accuracies.append(message.result.metrics["accuracy"])
        elif isinstance(message, Event):
            ends.append(time.perf_counter())

    run_ours(
        document,
        {"x": x, "y": y, "fold": np.repeat([-1, 1], [workload.rows, BATCH])},
        workers,
        note,
        sweep=False,
        gpus=gpus,
    )
    return Trained(ends, next(iter(accuracies), None))


def loop(workload: Workload, rank: int = 0, ranks: int = 1, *, channels_last: bool = False) -> Trained:
    """A loop as a careful user writes it: tensors in memory, no DataLoader, a fused optimizer."""
    torch.manual_seed(0)
    x, y = map(torch.from_numpy, workload.data())
    model = plain = workload.build().to(memory_format=torch.channels_last if channels_last else torch.preserve_format)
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
    with torch.no_grad():
        return Trained(ends, (plain.eval()(x[-BATCH:]).argmax(1) == y[-BATCH:]).double().mean().item())


def report(train: Callable[[Workload], Trained], *, quiet: bool = False, only: str = "") -> None:
    figures = {}
    for name, workload in WORKLOADS.items():
        if {
            "channels_last": len(workload.shape) == 3,
            "built_in": workload.hidden,
            "resnet": workload.build is resnet,
        }.get(only, True):
            ends, figures[f"{name}: accuracy"] = train(workload)
            figures[name] = workload.rows * (EPOCHS - 1) / (ends[-1] - ends[0])
    if not quiet:
        print(json.dumps(figures))


def ddp_rank(rank: int, ranks: int, rendezvous: str, only: str) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{rendezvous}/ranks", rank=rank, world_size=ranks)
    report(lambda workload: loop(workload, rank, ranks, channels_last=bool(only)), quiet=rank > 0, only=only)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    way, count, only = sys.argv[1], int(sys.argv[2]), "".join(sys.argv[3:])
    if way == "ours":
        report(lambda workload: ours(workload, count, built_in=bool(only)), only=only)
    elif way == "portable":
        report(lambda workload: ours(workload, count, portable=True))
    elif way == "threads":
        report(lambda workload: ours(workload, 1, shard_size=BATCH, math_threads=count), only="resnet")
    elif way == "loop":
        torch.set_num_threads(count)
        report(lambda workload: loop(workload, channels_last=bool(only)), only=only)
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(ddp_rank, (count, folder, only), count)

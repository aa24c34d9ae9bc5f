"""What the default cut costs one worker, and what more cores would make of it.

python -m benchmarks.shards
"""

import json
import socket
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import ours
from benchmarks.measuring import Figures, in_turn, print_table, python
from benchmarks.workloads import BATCH, NORMS, SGD, WORKLOADS, Workload, only_exchanges
from parallel_trainer.config.loading import ConfigFile, check_config
from parallel_trainer.data.folds import FoldId
from parallel_trainer.engine import messages
from parallel_trainer.engine.devices import build_flat_model
from parallel_trainer.experiment.experiment import prepare
from parallel_trainer.processes.channel import Channel
from parallel_trainer.support.environment import ALL_WORKERS, coordinator_environment
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.batch import batch_gradients
from parallel_trainer.training.gradients.runner import ShardRunner
from parallel_trainer.training.model.flat_model import private_memory
from parallel_trainer.training.types.exchange import Call, Request, Turn
from parallel_trainer.training.types.reduction import GradientSum, Vectors, mean_gradient
from parallel_trainer.training.types.shards import Clock, Round

_WARM_UP, _STEPS = 6, 14
_LINK = Workload(only_exchanges, (10,), 40)


def fold_of(workload: Workload, train: dict[str, int]) -> Fold:
    (x, y), model = workload.data(), f"benchmarks.workloads:{workload.build.__name__}"
    document = {"data": {"path": "<x>"}, "model": model, "split": {"column": "fold"}, "train": train}
    arrays = {"x": x, "y": y, "fold": np.repeat([-1, 1], [workload.rows, BATCH])}
    checked = check_config(ConfigFile("benchmark", Path.cwd(), "", document), {})
    return replace(prepare(checked, {"<x>": arrays}, print).fold(1, FoldId(1)), tracing="at once")


def stepper(fold: Fold) -> Callable[[], Figures]:
    """Return a function that takes a step, and says where its seconds went."""
    model, (batch,) = build_flat_model(fold, None, private_memory), next(fold.rounds(1))
    runner = ShardRunner(fold, model, Vectors(model.layout), lambda shard: None, Clock())
    optimizer, spare = torch.optim.SGD([model.weights], fused=True, **SGD), torch.zeros_like(model.weights)

    def step() -> Figures:
        turns = []

        def compute(round_: Round, upcoming: Round) -> Any:
            started, sums = time.perf_counter(), runner.gradients(round_, upcoming)
            turns.append(time.perf_counter() - started)
            return sums

        started = time.perf_counter()
        (found,) = batch_gradients(fold, model, compute, [batch], [])
        gradient = mean_gradient(found, model.layout)
        assert gradient is not None
        model.weights.grad = gradient.vector.flat
        optimizer.step()
        model.batch_norms.advance(found.moments, model.buffers.published_array)
        ended = time.perf_counter()
        spare.add_(gradient.vector.flat)
        parts = {"shard": sum(turns) / len(batch), "serial": ended - started - sum(turns)}
        return parts | {"step": ended - started, "add": time.perf_counter() - ended, "turns": len(turns)}

    return step


def message_seconds() -> float:
    """What each further worker costs the coordinator in a turn: its shard goes out, and a request comes back."""
    here, there = map(Channel, socket.socketpair())
    values, node, seconds = [np.zeros((2, 64), np.float32)], GradientSum.leaf(0, {}), []
    node.requests = [Request("moments", Call(0, is_tracked=True), BATCH, values)]
    shard = next(fold_of(_LINK, {"batch_size": BATCH}).rounds(1))[0][0].in_turn(Turn(0, 1, values))
    for _ in range(1000):
        there.send(([(0, messages.pack_sum(node))], 0.0, 0.0))
        started = time.perf_counter()
        here.send((messages.pack_shards([shard]), [], True))
        messages.unpack_sum(here.receive()[0][0][1], None)
        seconds.append(time.perf_counter() - started)
        there.receive()
    return statistics.median(seconds)


def measure() -> Figures:
    """The two cuts take their steps in turn, in one process, so that they meet the same machine."""
    ends = ours(_LINK, 2, shard_size=BATCH // 2).ends
    figures = {"turn": float(np.diff(ends).min()) / _LINK.batches / (2 * NORMS + 2), "message": message_seconds()}
    folds = {
        name: [fold_of(workload, {"batch_size": BATCH} | cut) for cut in ({"shard_size": BATCH}, {})]
        for name, workload in WORKLOADS.items()
    }
    for name, pair in folds.items():
        whole, cut = map(stepper, pair)
        steps = [(whole(), cut()) for _ in range(_WARM_UP + _STEPS)][_WARM_UP:]
        figures[f"{name}: shards"] = len(next(pair[1].rounds(1))[0])
        figures[f"{name}: cost"] = statistics.median(ours["step"] / uncut["step"] for uncut, ours in steps)
        figures[f"{name}: uncut"] = statistics.median(uncut["step"] for uncut, _ in steps)
        figures |= {f"{name}: {key}": statistics.median(own[key] for _, own in steps) for key in steps[0][1]}
    return figures


def projected(own: Figures, turn: float, message: float, workers: int) -> float:
    """Return the rows per second of so many workers with a shard each, over those of one with whole batches."""
    batches = workers / own["shards"]
    handing_over = own["turns"] * (turn + (workers - 2) * message) + (workers - 1) * own["add"]
    seconds = own["shard"] + own["serial"] * batches + handing_over
    return batches * own["uncut"] / seconds


def run(scratch: Path, repeats: int) -> None:
    environment = coordinator_environment() | {ALL_WORKERS: "1"}
    contender = {"ours": lambda: python("-m", "benchmarks.shards", cwd=scratch, environment=environment)[0]}
    figures, rows = in_turn(contender, repeats)["ours"], []
    for name in WORKLOADS:
        own = {key.rpartition(": ")[2]: value for key, value in figures.items() if key.startswith(f"{name}: ")}
        times = [f"{1000 * own[key]:.2f}" for key in ("shard", "serial")]
        counts = int(own["shards"]), 8, 32
        speeds = [f"{projected(own, figures['turn'], figures['message'], count):.1f}×" for count in counts]
        speeds = speeds if own["shards"] > 1 else [""] * len(counts)
        rows.append([name, f"{own['shards']:.0f}", f"{own['cost']:.2f}×", *times, f"{own['turns']:.0f}", *speeds])
    print_table(
        ["Model", "Shards", "One worker's time", "Shard, ms", "Serial, ms", "Turns", "A core each", "8", "32"], rows
    )
    print(f"\nA turn takes {1e3 * figures['turn']:.2f} ms, and {1e3 * figures['message']:.3f} for each further worker.")


if __name__ == "__main__":
    print(json.dumps(measure()))

"""How a run's cost grows: with its epochs, its longest id, its classes and its model."""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import Figures, in_turn, print_table
from benchmarks.memory import peaks, watch

_LARGE = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(8, 7071), nn.ReLU(), nn.Linear(7071, 7071), nn.ReLU(), nn.Linear(7071, 8))
"""

_PLAIN_LOOP = """
import numpy as np, torch
from large import build

torch.set_num_threads(1)
data, model = np.load("rows.npz"), build()
x, y = torch.tensor(data["x"], dtype=torch.float32), torch.tensor(data["y"])
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(2):
    for rows in torch.randperm(128).split(64):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        model(x[128:])
    torch.save([model.state_dict(), optimizer.state_dict()], "plain.pt")
"""


def run(scratch: Path, repeats: int) -> None:
    generator = np.random.default_rng(0)
    np.savez(scratch / "rows.npz", x=generator.normal(size=(256, 8)), y=np.arange(256) % 8)
    rows = [*_epochs(scratch, repeats), *_large_model(scratch)]

    ids = [f"row-{row}" if row else "x" * 5000 for row in range(20_000)]
    table = "".join(f"{name},{generator.normal():.3f},{row % 2}\n" for row, name in enumerate(ids))
    (scratch / "ids.csv").write_text(f"id,x,y\n{table}")
    np.savez(scratch / "classes.npz", x=generator.normal(size=(18_000, 8)), y=np.arange(18_000) % 1000)
    for title, data in {
        "20,000 rows, one with an id of 5,000 characters": {"path": "ids.csv", "targets": "y", "id": "id"},
        "18,000 rows of 1,000 classes, with out-of-fold files": {"path": "classes.npz", "task": "classification"},
    }.items():
        config = {"data": data, "model": "mlp", "train": {"epochs": 1, "batch_size": 512}}
        rows.append([f"Peak memory: {title}", f"{peaks(scratch, config, 'sweep', threads=1)[0]:,.0f} MiB"])
    print_table(["Growth", ""], rows)


def _epochs(scratch: Path, repeats: int) -> list[list[str]]:
    def cost(epochs: int) -> Figures:
        config = {
            "model": {"name": "mlp", "args": {"hidden": [8]}},
            "train": {"epochs": epochs, "batch_size": 128},
            "checkpoint": {"snapshot_every": 1, "every_seconds": 0},
        }
        before, started = _bytes_in(scratch), time.perf_counter()
        peaks(scratch, config, threads=1)
        return {"time": time.perf_counter() - started, "disk": _bytes_in(scratch) - before}

    short, long = in_turn({"short": lambda: cost(500), "long": lambda: cost(5000)}, repeats).values()
    title = "5,000 epochs against 500, each with a snapshot and a checkpoint"
    return [[f"{name.capitalize()}: {title}", f"{long[name] / short[name]:.1f}×"] for name in short]


def _large_model(scratch: Path) -> list[list[str]]:
    (scratch / "large.py").write_text(_LARGE)
    plain, rows = watch([sys.executable, "-c", _PLAIN_LOOP], scratch)[0], []
    for title, epochs, shard_size, threads, out in [
        ("one worker", 2, 64, 1, "one"),
        ("one worker, resumed", 3, 64, 1, "one"),
        ("two workers", 2, 32, 2, "two"),
    ]:
        config: dict[str, Any] = {
            "model": "large.py:build",
            "optimizer": "adam",
            "train": {"epochs": epochs, "batch_size": 64, "shard_size": shard_size},
            "checkpoint": {"every_seconds": 0},
        }
        ours = peaks(scratch, config, threads=threads, out=out)[0]
        figure = f"{ours:,.0f} against a plain loop's {plain:,.0f} MiB: {ours / plain:.2f}×"
        rows.append([f"Peak memory: 50M parameters with Adam and checkpoints, {title}", figure])
    return rows


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))

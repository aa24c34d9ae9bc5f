"""Searches of 81 trials of a user's MLP, as whole processes: in full, with halving, with TPE too, and by Optuna.

Set MNIST to an NPZ file of `x` (N, 28, 28) and `y`, and WINE to UCI's winequality-white.csv.
"""

import json
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import CLI, Figures, print_table, python

TRIALS, FOLDS, EPOCHS, EVERY, BATCH, SEEDS = 81, 3, 30, 2, 64, (0, 1, 2)
PRUNING: dict[str, Any] = {"name": "halving", "factor": 3}
SPACE: dict[str, Any] = {
    "optimizer.lr": {"log_uniform": [1e-4, 1e-1]},
    "optimizer.weight_decay": {"log_uniform": [1e-5, 1e-1]},
    "model.args.hidden": {"choice": [32, 64, 128]},
    "model.args.dropout": {"choice": [0.0, 0.2, 0.4]},
}
_WAYS: dict[str, dict[str, Any]] = {
    "In full": {},
    "Halving": {"pruning": PRUNING},
    "Halving and TPE": {"pruning": PRUNING, "search.method": "tpe", "search.wave": 27},
}


def data_sets(scratch: Path) -> Iterator[Path]:
    if path := os.environ.get("MNIST"):
        x, y = np.load(path)["x"][::2].reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)), np.load(path)["y"][::2]
        np.savez(scratch / "MNIST.npz", x=x.reshape(len(x), -1).astype(np.float32), y=y.astype(np.int64))
        yield scratch / "MNIST.npz"
    if path := os.environ.get("WINE"):
        table = np.loadtxt(path, delimiter=";", skiprows=1, dtype=np.float32)
        np.savez(scratch / "wine.npz", x=table[:, :-1], y=np.unique(table[:, -1], return_inverse=True)[1])
        yield scratch / "wine.npz"


def ours(data: Path, seed: int, settings: dict[str, Any]) -> Figures:
    x, y = np.load(data)["x"], np.load(data)["y"]
    config = {
        "data": {"path": data.name, "normalize": "standard"},
        "model": {
            "name": "benchmarks.workloads:searched_mlp",
            "args": {"inputs": x.shape[1], "classes": int(y.max()) + 1},
        },
        # Optuna's folds, whose held-out rows steer.
        "split": {"folds": FOLDS, "seed": 0, "inner": 0, "group_duplicates": False},
        "train": {"epochs": EPOCHS, "batch_size": BATCH},
        "evaluation": {"every": EVERY, "shard_size": len(x)},
        "optimizer": {"name": "adamw"},
        "search": {"trials": TRIALS, "seed": seed, "space": SPACE},
    }
    (path := data.with_suffix(".yaml")).write_text(json.dumps(config))
    words = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    answer, seconds = python(CLI, "sweep", path, "--threads", 2, "--fresh", "--json", *words, cwd=data.parent)
    epochs = sum(fold["epochs"] for fold in answer["folds"]) / FOLDS
    return {"accuracy": answer["ranking"][0]["mean"], "share": epochs / (TRIALS * EPOCHS), "seconds": seconds}


def peer(data: Path, seed: int) -> Figures:
    (accuracy, epochs), seconds = python("-m", "benchmarks.optuna_peer", data, seed, cwd=data.parent)
    return {"accuracy": accuracy, "share": epochs / (TRIALS * EPOCHS), "seconds": seconds}


def rows_of(data: Path) -> Iterator[list[str]]:
    """Each seed of the search is one run of every way, in turn."""
    runs = [
        {**{way: ours(data, seed, own) for way, own in _WAYS.items()}, "Optuna": peer(data, seed)} for seed in SEEDS
    ]
    for way in runs[0]:
        accuracies = ", ".join(f"{run[way]['accuracy']:.2%}" for run in runs)
        share, seconds = (statistics.median(run[way][key] for run in runs) for key in ("share", "seconds"))
        ratio = statistics.median(run["Optuna"]["seconds"] / run[way]["seconds"] for run in runs)
        yield [f"{data.stem}: {way}", accuracies, f"{share:.0%}", f"{seconds:.1f} s", f"{ratio:.2f}"]


def run(scratch: Path, repeats: int) -> None:
    for data in data_sets(scratch):
        print_table(["Search", "Best accuracy, by seed", "Of all steps", "Time", "× Optuna"], rows_of(data))

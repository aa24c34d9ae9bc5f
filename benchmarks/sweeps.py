"""Whole sweeps, timed as whole processes, against a plain loop, joblib, skorch and Lightning.

The CNN's line needs MNIST: set the variable MNIST to an NPZ file of `x` (N, 28, 28) and `y`.
"""

import functools
import json
import os
import statistics
from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import CLI, Figures, print_table, python
from benchmarks.peers import WORKS, build, load
from benchmarks.products import product_seconds

PEERS = ("loop", "joblib", "skorch", "lightning")
_OUT_OF_THE_RACE = 1.5  # times the fastest peer's first run; such a peer is not run again
_BUILT_IN = {"name": "mlp", "args": {"hidden": [64], "dropout": 0.2}}  # the same network as `dropout_mlp`
# With a plain MLP, the other peers are far behind it.
_AGAINST_JOBLIB = ("Residual", "Tabular", "deep_mlp", "DigitTransformer")
_MOST_BEHIND = 0.015  # in accuracy
_LEAST_ROWS = 256  # whose products are timed at once, since those of fewer are mostly the cost of a call


def config_of(name: str, scratch: Path, mnist: str | None, *, built_in: bool = False) -> Path:
    work = WORKS[name]
    config = {
        "data": {"path": "builtin:digits", "normalize": "standard"},
        "model": _BUILT_IN if built_in else f"benchmarks.workloads:{work.model}",
        "split": {"folds": work.folds},
        "train": {"epochs": work.epochs, "batch_size": work.batch},
        "evaluation": {"every": work.epochs},  # as the peers do
        "optimizer": {"name": "adam"},
        "grid": {"optimizer.lr": work.rates},
    }
    if mnist:
        np.savez(scratch / "mnist.npz", x=np.load(mnist)["x"][:, None], y=np.load(mnist)["y"])
        config["data"]["path"] = "mnist.npz"
    path = scratch / ("built-in.yaml" if built_in else "sweep.yaml")
    path.write_text(json.dumps(config))
    return path


def ours(config: Path) -> Figures:
    answer, seconds = python(CLI, "sweep", config, "--threads", 2, "--fresh", "--json", cwd=config.parent)
    return {"seconds": seconds, "accuracy": max(trial["mean"]["accuracy"] for trial in answer["trials"])}


def peer(way: str, name: str, scratch: Path, mnist: str | None) -> Figures:
    accuracy, seconds = python("-m", "benchmarks.peers", way, name, *[mnist] * bool(mnist), cwd=scratch)
    return {"seconds": seconds, "accuracy": accuracy}


def all_products(name: str, mnist: str | None) -> float:
    work, x = WORKS[name], torch.from_numpy(load(mnist)[0])
    steps = len(work.rates) * work.epochs * (work.folds - 1) * len(x) / work.batch
    batches = max(1, _LEAST_ROWS // work.batch)
    return steps * product_seconds(build(work), x[: work.batch * batches] / x.max()) / batches


def race(name: str, scratch: Path, repeats: int) -> list[str]:
    mnist = os.environ["MNIST"] if name == "mnist" else None
    peers = ["joblib"] if WORKS[name].model in _AGAINST_JOBLIB else PEERS
    ways = [*peers, *["sklearn"] * (name == "digits grid")]
    runners = {way: functools.partial(peer, way, name, scratch, mnist) for way in ways}
    runners["ours"] = functools.partial(ours, config_of(name, scratch, mnist))
    if WORKS[name].model == "dropout_mlp":
        runners["mlp"] = functools.partial(ours, config_of(name, scratch, mnist, built_in=True))
    samples = {way: [runner()] for way, runner in runners.items()}
    limit = _OUT_OF_THE_RACE * min(samples[way][0]["seconds"] for way in peers)
    for _ in range(repeats - 1):
        for way, runner in runners.items():
            if way in ("ours", "mlp") or samples[way][0]["seconds"] <= limit:
                samples[way].append(runner())
    seconds, accuracy = (
        {way: statistics.median(s[key] for s in samples[way]) for way in samples} for key in samples["ours"][0]
    )
    if max(accuracy.values()) - min(accuracy.values()) > _MOST_BEHIND:
        raise SystemExit(f"{name}: the accuracies differ, so the work was not the same: {accuracy}")
    cells = [
        f"{seconds[way]:.1f} s{'*' * (len(samples[way]) < repeats)}, {accuracy[way]:.1%}" if way in samples else ""
        for way in (*PEERS, "sklearn", "ours", "mlp")
    ]
    best = min(seconds[way] for way in peers)
    as_mlp = f" ({best / seconds['mlp']:.2f} as `mlp`)" if "mlp" in seconds else ""
    share = all_products(name, mnist) / (2 * seconds["ours"])
    return [name, *cells, f"{best / seconds['ours']:.2f}{as_mlp}", f"{share:.0%}"]


def run(scratch: Path, repeats: int) -> None:
    names = [name for name in WORKS if name != "mnist" or "MNIST" in os.environ]
    header = [
        "Time, accuracy",
        "Loop",
        "joblib",
        "skorch",
        "Lightning",
        "MLPClassifier",
        "Ours",
        "As `mlp`",
        "Speed-up",
        "Products",
    ]
    print_table(header, (race(name, scratch, repeats) for name in names))
    print("\n* one run: too far behind to be the fastest peer")

"""Rows per second in one fold, with two shards a batch, against a plain loop and DDP."""

import functools
import statistics
from pathlib import Path

from benchmarks.measuring import Figures, in_turn, print_table, python
from parallel_trainer.environment import coordinator_environment

PEERS = {"Loop, 1 thread": ("loop", 1), "Loop, 2 threads": ("loop", 2), "DDP, 2": ("ddp", 2)}
OURS = "Ours, 2 workers"


def run(scratch: Path, repeats: int) -> None:
    def rates(way: str, count: int) -> Figures:
        environment = coordinator_environment() if way == "ours" else None  # as the command line sets it
        return python("-m", "benchmarks.contenders", way, count, cwd=scratch, environment=environment)[0]

    ways = {**PEERS, OURS: ("ours", 2)}
    medians = in_turn({name: functools.partial(rates, *way) for name, way in ways.items()}, repeats)
    ratios = {model: rate / max(medians[peer][model] for peer in PEERS) for model, rate in medians[OURS].items()}
    rows = [
        [model, *(f"{medians[way][model]:,.0f}" for way in ways), f"{ratio:.2f}"] for model, ratio in ratios.items()
    ]
    print_table(["Rows per second", *ways, "Ours / best peer"], rows)
    print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios.values()):.2f}")

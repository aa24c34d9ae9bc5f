"""Rows per second in one fold, with the default shards, against a plain loop and DDP."""

import functools
import statistics
from pathlib import Path

import torch

from benchmarks.measuring import Figures, in_turn, print_table, python, rates_only
from benchmarks.products import product_seconds
from benchmarks.workloads import BATCH, WORKLOADS
from parallel_trainer.support.environment import coordinator_environment

PEERS = {"Loop, 1 thread": ("loop", 1), "Loop, 2 threads": ("loop", 2), "DDP, 2": ("ddp", 2)}
RELAID = {f"{name}, channels last": (*way, "channels_last") for name, way in list(PEERS.items())[1:]}
OURS = "Ours, 2 workers"
BUILT_IN = {"mlp": ("ours", 2, "built_in")}
THREADS = {"math_threads": ("threads", 2)}

_MOST_BEHIND = 0.15  # in accuracy, on 128 rows after a few dozen steps


def run(scratch: Path, repeats: int) -> None:
    def rates(way: str, *arguments: object) -> Figures:
        environment = coordinator_environment() if way == "ours" else None  # as the command line sets it
        return python("-m", "benchmarks.contenders", way, *arguments, cwd=scratch, environment=environment)[0]

    ways = {**PEERS, OURS: ("ours", 2)}
    medians = in_turn(
        {name: functools.partial(rates, *way) for name, way in (ways | RELAID | BUILT_IN | THREADS).items()}, repeats
    )
    ratios, written_out, rows = [], [], []
    for model in rates_only(medians[OURS]):
        best = max(medians[peer][model] for peer in PEERS)
        ratios.append(medians[OURS][model] / best)
        written_out.append(medians["mlp"].get(model, medians[OURS][model]) / best)
        relaid = max(medians[peer].get(model, 0) for peer in RELAID)
        accuracies = [medians[way][f"{model}: accuracy"] for way in ways]
        unequal = " (unequal)" * (max(accuracies) - min(accuracies) > _MOST_BEHIND)
        products = product_seconds(WORKLOADS[model].build(), torch.randn(BATCH, *WORKLOADS[model].shape))
        rows.append(
            [
                model,
                *(f"{medians[way][model]:,.0f}" for way in ways),
                *(f"{medians[OURS][model] / medians[peer][model]:.2f}" for peer in list(PEERS)[1:]),
                f"{ratios[-1]:.2f}" + f" ({written_out[-1]:.2f} as `mlp`)" * (model in medians["mlp"]),
                f"{medians[OURS][model] / relaid:.2f}" if relaid else "",
                f"{min(accuracies):.0%} to {max(accuracies):.0%}{unequal}",
                f"{products / (2 * BATCH / medians[OURS][model]):.0%}",
            ]
        )
    print_table(
        [
            "Rows per second",
            *ways,
            "Ours / 2 threads",
            "/ DDP",
            "/ best peer",
            "/ best with channels last",
            "Accuracies",
            "Products",
        ],
        rows,
    )
    print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")
    print(f"With the built-in mlp for the first two: {statistics.geometric_mean(written_out):.2f}")
    for model, rate in rates_only(medians["math_threads"]).items():
        loop, relaid = (medians[f"Loop, 2 threads{layout}"][model] for layout in ("", ", channels last"))
        print(f"{model} with whole batches on math_threads: 2, against the loop on 2 threads: {rate / loop:.2f}")
        print(f"Against that loop with channels last: {rate / relaid:.2f}")

"""What portable mode costs: rows per second in one fold, with and without it."""

import functools
import statistics
from pathlib import Path

from benchmarks.measuring import Figures, in_turn, print_table, python, rates_only
from parallel_trainer.support.environment import coordinator_environment


def run(scratch: Path, repeats: int) -> None:
    def rates(way: str) -> Figures:
        arguments = "-m", "benchmarks.contenders", way, 2
        return rates_only(python(*arguments, cwd=scratch, environment=coordinator_environment())[0])

    default, portable = in_turn({way: functools.partial(rates, way) for way in ("ours", "portable")}, repeats).values()
    ratios = {model: rate / portable[model] for model, rate in default.items()}
    rows = [
        [model, f"{default[model]:,.0f}", f"{portable[model]:,.0f}", f"{own:.1f}×"] for model, own in ratios.items()
    ]
    rows.append(["Geometric mean", "", "", f"{statistics.geometric_mean(ratios.values()):.1f}×"])
    print_table(["Rows per second, 2 workers", "Default", "Portable", "Time in portable mode"], rows)

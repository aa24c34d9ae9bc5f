"""What portable mode costs: rows per second in one fold, with and without it."""

import functools
from pathlib import Path

from benchmarks.measuring import Figures, in_turn, print_table, python, rates_only
from parallel_trainer.support.environment import coordinator_environment, why_not_portable


def run(scratch: Path, repeats: int) -> None:
    if reason := why_not_portable():
        print(f"Not run: {reason}.")
        return

    def rates(portable: bool) -> Figures:
        environment = coordinator_environment(portable=portable)  # which is all that train.portable changes
        return rates_only(python("-m", "benchmarks.contenders", "ours", 2, cwd=scratch, environment=environment)[0])

    ways = {"default": functools.partial(rates, False), "portable": functools.partial(rates, True)}
    default, portable = in_turn(ways, repeats).values()
    print_table(
        ["Rows per second, 2 workers", "Default", "Portable", "Time in portable mode"],
        [
            [model, f"{rate:,.0f}", f"{portable[model]:,.0f}", f"{rate / portable[model]:.1f}×"]
            for model, rate in default.items()
        ],
    )

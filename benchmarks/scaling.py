"""How time follows the number of workers, and how long the quickest answers take."""

import functools
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.measuring import CLI, Figures, in_turn, print_table, python
from parallel_trainer.support.environment import coordinator_environment


def run(scratch: Path, repeats: int) -> None:
    def training(command: str, workers: int) -> Figures:
        return python("-m", "benchmarks.scaling", command, workers, cwd=scratch, environment=coordinator_environment())[
            0
        ]

    def answer(status: int, *arguments: object) -> Figures:
        started = time.perf_counter()
        assert subprocess.run([sys.executable, CLI, *arguments], capture_output=True).returncode == status
        return {"seconds": time.perf_counter() - started}

    (scratch / "misspelt.yaml").write_text("data: {path: data.h5}\nmodel: mlp\ntrain: {epoch: 3}\n")
    ways = {
        f"{c} {n}": functools.partial(training, c, n)
        for c, n in (("sweep", 1), ("sweep", 2), ("train", 2), ("train", 8))
    }
    ways |= {"help": lambda: answer(0, "--help"), "misspelt": lambda: answer(2, "train", scratch / "misspelt.yaml")}
    seconds = {name: figures["seconds"] for name, figures in in_turn(ways, repeats).items()}
    print_table(
        ["", ""],
        [
            [
                "A sweep of the CNN, 2 workers against 1, training only",
                f"{seconds['sweep 1'] / seconds['sweep 2']:.2f}×",
            ],
            ["8 workers against 2, eight shards a batch, the CNN", f"{seconds['train 2'] / seconds['train 8']:.2f}×"],
            ["`--help`", f"{seconds['help']:.2f} s"],
            ["A config with a misspelt key", f"{seconds['misspelt']:.2f} s"],
        ],
    )


def time_training(command: str, workers: int) -> Figures:
    """Return the seconds from the first fold's start to the last one's end."""
    from benchmarks.contenders import run_ours
    from benchmarks.workloads import Workload, cnn
    from parallel_trainer.interface.events import Event, Planned

    x, y = Workload(cnn, (1, 28, 28), 38).data()
    sizes = {"batch_size": 64, "shard_size": 32} if command == "sweep" else {"batch_size": 128, "shard_size": 16}
    document = {"model": "benchmarks.workloads:cnn", "train": {"epochs": 4, **sizes}}
    times: list[float] = []

    def note(message: Any) -> None:
        if isinstance(message, Planned | Event):
            times.append(time.perf_counter())

    run_ours(document, {"x": x, "y": y}, workers, note, sweep=command == "sweep")
    return {"seconds": times[-1] - times[0]}


if __name__ == "__main__":
    print(json.dumps(time_training(sys.argv[1], int(sys.argv[2]))))

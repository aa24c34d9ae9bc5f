"""The built-in experiment: its whole time, the share that saving and logging take, and its memory."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.measuring import CLI, Figures, in_turn, print_table, python
from parallel_trainer.support.environment import coordinator_environment

COMMAND = ("train", "--fold", "3", "--threads", "8", "--fresh", "--json")


def run(scratch: Path, repeats: int) -> None:
    def whole() -> Figures:
        answer, seconds = python(CLI, *COMMAND, cwd=scratch)
        return {"seconds": seconds, "accuracy": answer["folds"][0]["metrics"]["accuracy"]}

    def watched(epochs: int) -> Figures:
        return python("-m", "benchmarks.built_in", epochs, cwd=scratch, environment=coordinator_environment())[0]

    medians = in_turn({"whole": whole, "watched": lambda: watched(20)}, repeats)
    short, long = medians["watched"], watched(200)
    print_table(
        ["`train --fold 3 --threads 8`", ""],
        [
            ["Whole process", f"{medians['whole']['seconds']:.1f} s"],
            ["Accuracy", f"{medians['whole']['accuracy']:.1%}"],
            ["Checkpoints, fingerprints, history and log, of the training time", f"{short['overhead']:.1%}"],
            ["Memory of all processes after 20 epochs", f"{short['mebibytes']:.0f} MiB"],
            ["After 200 epochs (one run)", f"{long['mebibytes']:.0f} MiB"],
        ],
    )


def watch(epochs: int) -> Figures:
    """Train with a stopwatch on the bookkeeping. A difference of two whole runs would drown in their noise."""
    from parallel_trainer.config.loading import check_config, read_config
    from parallel_trainer.execution.fold_run import FoldRun
    from parallel_trainer.interface.requests import TrainRequest
    from parallel_trainer.sweeps.run import run_experiment
    from parallel_trainer.terminal import Display
    from parallel_trainer.training.loop import train as loop

    command = psutil.Process()
    figures = {"bookkeeping": 0.0, "training": 0.0, "mebibytes": 0.0}

    def timed(function: Callable[..., Any], key: str) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            figures[key] += time.perf_counter() - started
            return result

        return wrapper

    def end(fold_run: FoldRun, original: Callable[[FoldRun], Any] = FoldRun.end) -> Any:
        figures["training"] += time.perf_counter()
        family = [command, *command.children(recursive=True)]
        figures["mebibytes"] = sum(process.memory_full_info().pss for process in family) / 2**20
        Path("figures.json").write_text(json.dumps(figures))  # this is a runner's process
        return original(fold_run)

    def start(fold_run: FoldRun, new_engine: Any, original: Callable[..., None] = FoldRun.start) -> None:
        original(fold_run, new_engine)
        figures["training"] -= time.perf_counter()

    for owner, name in ((FoldRun, "save"), (FoldRun, "_end_epoch"), (FoldRun, "_report"), (loop, "end_epoch")):
        setattr(owner, name, timed(getattr(owner, name), "bookkeeping"))
    FoldRun.start, FoldRun.end = start, end
    config = check_config(read_config(None), {"train.epochs": epochs})
    run_experiment(TrainRequest(config, [3], 1, threads=8, fresh=True), Display())
    figures = json.loads(Path("figures.json").read_text())
    return {"overhead": figures["bookkeeping"] / figures["training"], "mebibytes": figures["mebibytes"]}


if __name__ == "__main__":
    print(json.dumps(watch(int(sys.argv[1]))))

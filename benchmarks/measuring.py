"""What every suite needs: contenders that take turns, each in a new process, and a table."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CLI = ROOT / "cli.py"

Figures = dict[str, float]


def in_turn(contenders: Mapping[str, Callable[[], Figures]], repeats: int) -> dict[str, Figures]:
    """Return each contender's medians. Taking turns spreads a noisy machine's moods over all of them."""
    samples: dict[str, list[Figures]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            samples[name].append(contender())
    return {
        name: {key: statistics.median(s[key] for s in taken) for key in taken[0]} for name, taken in samples.items()
    }


def python(*arguments: object, cwd: Path, environment: Mapping[str, str] | None = None) -> tuple[Any, float]:
    """Run a new interpreter; return the JSON that it prints and its whole time in seconds."""
    variables = {**(environment or os.environ), "PYTHONPATH": str(ROOT)}
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=variables, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{arguments} failed:\n{done.stderr}")
    return json.loads(done.stdout), time.perf_counter() - started


def rates_only(figures: Figures) -> Figures:
    """Leave out the accuracies that a contender reports beside its rows per second."""
    return {name: value for name, value in figures.items() if not name.endswith("accuracy")}


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")

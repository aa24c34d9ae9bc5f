"""Whole commands at the release and in the working tree, in turn."""

import functools
import io
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from benchmarks.measuring import ROOT, Figures, in_turn, print_table

RELEASE = "915b10c"

COMMANDS = {
    "`make train`": ("train --fold 3 --threads 8 --fresh", 0),
    "`--help`": ("--help", 0),
    "A misspelt key": ("train --set train.epocs=1", 2),
    "A sweep of 50 small fits of a user's model": ("sweep small.yaml --fresh", 0),
}

_SMALL = """
data: {path: builtin:digits, normalize: standard}
model: small.py:build
split: {folds: 10}
train: {epochs: 10, batch_size: 32, shard_size: 16}
grid: {optimizer.lr: [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]}
"""
_MODEL = """
from torch import nn
def build(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
"""


def check_out(folder: Path) -> Path:
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def run(scratch: Path, repeats: int) -> None:
    trees = {RELEASE: check_out(scratch / "source"), "Working tree": ROOT}
    (scratch / "small.yaml").write_text(_SMALL)
    (scratch / "small.py").write_text(_MODEL)
    subprocess.run(
        [sys.executable, "-m", "compileall", "-q", *(t / "parallel_trainer" for t in trees.values())], check=True
    )

    def timed(tree: Path, words: str, status: int) -> Figures:
        started = time.perf_counter()
        done = subprocess.run([sys.executable, tree / "cli.py", *words.split()], cwd=scratch, capture_output=True)
        assert done.returncode == status, done.stderr
        return {"seconds": time.perf_counter() - started}

    rows = []
    for title, command in COMMANDS.items():
        is_short = "--fresh" not in command[0]  # and so needs more repeats to rise above the noise
        contenders = {name: functools.partial(timed, tree, *command) for name, tree in trees.items()}
        old, new = (figures["seconds"] for figures in in_turn(contenders, repeats * (5 if is_short else 1)).values())
        rows.append([title, f"{old:.3f} s", f"{new:.3f} s", f"{new / old:.2f}"])
    print_table(["Whole process", *trees, "Ratio"], rows)

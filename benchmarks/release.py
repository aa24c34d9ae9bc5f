"""Whole commands at the release and in the working tree, in turn."""

import functools
import io
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from benchmarks.measuring import ROOT, Figures, in_turn, print_table
from benchmarks.peers import WORKS
from benchmarks.sweeps import config_of

RELEASE = "915b10c"

COMMANDS = {
    "`make train`": ("train --fold 3 --threads 8 --fresh", 0),
    "`--help`": ("--help", 0),
    "A misspelt key": ("train --set train.epocs=1", 2),
}


def check_out(folder: Path) -> Path:
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def run(scratch: Path, repeats: int) -> None:
    trees = {RELEASE: check_out(scratch / "source"), "Working tree": ROOT}
    (scratch / "benchmarks").symlink_to(ROOT / "benchmarks")  # for the sweeps' models
    commands = dict(COMMANDS)
    for name in (name for name in WORKS if name != "mnist"):
        config = config_of(name, scratch, None).rename(scratch / f"{name.replace(' ', '-')}.yaml")
        commands[f'The sweep "{name}"'] = f"sweep {config.name} --threads 2 --fresh", 0
    subprocess.run(
        [sys.executable, "-m", "compileall", "-q", *(t / "parallel_trainer" for t in trees.values())], check=True
    )

    def timed(tree: Path, words: str, status: int) -> Figures:
        started = time.perf_counter()
        done = subprocess.run([sys.executable, tree / "cli.py", *words.split()], cwd=scratch, capture_output=True)
        assert done.returncode == status, done.stderr
        return {"seconds": time.perf_counter() - started}

    rows = []
    for title, command in commands.items():
        is_short = "--fresh" not in command[0]  # and so needs more repeats to rise above the noise
        contenders = {name: functools.partial(timed, tree, *command) for name, tree in trees.items()}
        old, new = (figures["seconds"] for figures in in_turn(contenders, repeats * (5 if is_short else 1)).values())
        rows.append([title, f"{old:.3f} s", f"{new:.3f} s", f"{new / old:.2f}"])
    print_table(["Whole process", *trees, "Ratio"], rows)

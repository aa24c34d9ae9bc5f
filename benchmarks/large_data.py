"""Memory and time as the data grows to 4 GB. It needs 9 GB of disk, and makes each run once."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import psutil

from benchmarks.measuring import CLI, ROOT, Figures, print_table

COLUMNS, BLOCK_ROWS = 4096, 250
LARGE, MIDDLE, LOADED, TINY = 250_000, 25_000, 15_000, 1000  # rows; up to LOADED they are kept in memory

CONFIG = """
data: {path: data.h5, cache: cache, normalize: standard}
model: {name: mlp, args: {hidden: [8]}}
train: {epochs: 1, batch_size: 512, shard_size: 64}
"""


def run(scratch: Path, repeats: int) -> None:
    sizes = TINY, LOADED, MIDDLE, LARGE
    tiny, loaded, middle, large = measured = [train(scratch / str(rows), rows) for rows in sizes]
    print_table(
        ["One epoch on 8 workers", "Whole process, s", "Most private memory in a process, MiB", "All processes, MiB"],
        [
            [f"{mebibytes(rows):,.0f} MiB", f"{f['seconds']:.1f}", f"{f['private']:.0f}", f"{f['all']:,.0f}"]
            for rows, f in zip(sizes, measured, strict=True)
        ],
    )
    print(f"\nTen times the rows take {large['seconds'] / middle['seconds']:.1f}× the time.")
    for name, rows, figures in (("loaded", LOADED, loaded), ("cached", LARGE, large)):
        print(f"Copies of {name} data in memory: {(figures['all'] - tiny['all']) / mebibytes(rows - TINY):.2f}.")


def mebibytes(rows: int) -> float:
    return rows * COLUMNS * 4 / 2**20


def train(folder: Path, rows: int) -> Figures:
    """Time a run, building the cache included, and watch its peak memory."""
    folder.mkdir()
    block = np.random.default_rng(0).normal(size=(BLOCK_ROWS, COLUMNS)).astype(np.float32)
    with h5py.File(folder / "data.h5", "w") as file:
        x = file.create_dataset("x", (rows, COLUMNS), np.float32, chunks=block.shape)
        for start in range(0, rows, BLOCK_ROWS):
            x[start : start + BLOCK_ROWS] = block
        file["y"] = np.arange(rows) % 2
    os.sync()
    (folder / "config.yaml").write_text(CONFIG)
    command = [sys.executable, CLI, "train", "config.yaml", "--threads", "8"]
    figures, started = {"private": 0.0, "all": 0.0}, time.perf_counter()
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env={**os.environ, "PYTHONPATH": ROOT}, stdout=log, stderr=log)
    while process.poll() is None:
        with suppress(psutil.Error, OSError, KeyError):
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            figures["private"] = max(figures["private"], *(anonymous(member.pid) for member in family))
            if len(family) >= 10:  # the coordinator, the template and the workers
                figures["all"] = max(figures["all"], sum(m.memory_full_info().pss for m in family) / 2**20)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.05 if rows <= LOADED else 0.25)
    if process.returncode:
        raise SystemExit((folder / "log.txt").read_text())
    return figures | {"seconds": time.perf_counter() - started}


def anonymous(pid: int) -> float:
    """Return the MiB that no file backs. A mapped file's pages are shared, and the system may drop them."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1024

"""A file with h5py's default gzip chunks: building its cache, and a shuffled epoch from there and from memory."""

import json
import shutil
import time
from pathlib import Path

import h5py
import numpy as np

from benchmarks.measuring import CLI, Figures, in_turn, print_table, python
from parallel_trainer.config.data import Data
from parallel_trainer.data.formats.open import open_arrays

ROWS = 90_000  # of 28×28 float32: 269 MiB, just too large to be loaded by default

CONFIG = """
data: {path: data.h5, cache: cache}
model: {name: mlp, args: {hidden: [32]}}  # small, so that reading is as large a share as it can be
train: {epochs: 3, batch_size: 128}
evaluation: {every: 100}
"""


def run(scratch: Path, repeats: int) -> None:
    generator, path = np.random.default_rng(0), scratch / "data.h5"
    ink = generator.integers(256, size=(ROWS, 28, 28), dtype=np.uint8)
    with h5py.File(path, "w") as file:
        # A fifth of the pixels are lit, as in MNIST.
        file.create_dataset("x", data=np.where(ink > 204, ink / np.float32(255), 0), compression="gzip")
        file["y"] = generator.integers(10, size=ROWS)
    (scratch / "config.yaml").write_text(CONFIG)

    def sequential() -> Figures:
        started = time.perf_counter()
        with h5py.File(path) as file:
            file["x"][()]
        return {"seconds": time.perf_counter() - started}

    def build() -> Figures:
        shutil.rmtree(scratch / "cache", ignore_errors=True)
        started = time.perf_counter()
        with open_arrays(path, "data.path", Data(path=str(path), cache=str(scratch / "cache"))) as file:
            assert isinstance(file.read("x", "data.inputs", preload=None), np.memmap)
        return {"seconds": time.perf_counter() - started}

    def epoch(*settings: str) -> Figures:
        answer = python(CLI, "train", "config.yaml", "--threads", 1, "--fresh", "--json", *settings, cwd=scratch)[0]
        history = (scratch / answer["folds"][0]["weights"]).with_name("history.jsonl").read_text().splitlines()
        return {"seconds": min(json.loads(line)["seconds"]["total"] for line in history)}

    contenders = {
        "One sequential read by h5py": sequential,
        "Building the cache": build,
        "A shuffled epoch from memory": lambda: epoch("--set", "data.preload=true"),
        "A shuffled epoch from the cache": epoch,
    }
    seconds = [figures["seconds"] for figures in in_turn(contenders, repeats).values()]
    ratios = ["", f"{seconds[1] / seconds[0]:.2f}×", "", f"{seconds[3] / seconds[2]:.2f}×"]
    print_table(
        [f"{ROWS:,} rows of 28×28 float32", "Seconds", "Of the line above"],
        zip(contenders, (f"{value:.2f}" for value in seconds), ratios, strict=True),
    )

"""Peak memory: against the number of shards, and against the size of the held-out outputs. One run each."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.measuring import CLI, print_table

_WIDE = """
from torch import nn

class Wide(nn.Linear):
    def __init__(self, copies):
        super().__init__(8, 8)
        self.copies = copies

    def forward(self, x):
        logits = super().forward(x)
        return {"logits": logits, "map": logits.repeat(1, 1 if self.training else self.copies)}

def loss(output, target):
    return nn.functional.cross_entropy(output["logits"], target)

def size(outputs, targets):
    return outputs["map"].abs().mean(1)
"""


def peaks(
    scratch: Path, config: dict[str, Any], command: str = "train", *, threads: int = 2, out: str | None = None
) -> tuple[float, float]:
    (scratch / "memory.yaml").write_text(json.dumps({"data": {"path": "rows.npz"}, "split": {"folds": 2}, **config}))
    folder = ["--out", out] if out else ["--fresh"]
    return watch([sys.executable, str(CLI), command, "memory.yaml", "--threads", str(threads), *folder], scratch)


def watch(arguments: list[str], folder: Path) -> tuple[float, float]:
    """Run a command. Return the most MiB that all its processes held together, and that any one of them held."""
    with (folder / "output.txt").open("w") as output:
        process = psutil.Popen(arguments, cwd=folder, stdout=output, stderr=subprocess.STDOUT)
    together = single = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [one.memory_full_info() for one in (process, *process.children(recursive=True))]
            together, single = max(together, sum(m.pss for m in family)), max(single, *(m.rss for m in family))
        time.sleep(0.02)
    assert process.returncode == 0, (folder / "output.txt").read_text()
    return together / 2**20, single / 2**20


def run(scratch: Path, repeats: int) -> None:
    np.savez(scratch / "rows.npz", x=np.random.default_rng(0).normal(size=(1024, 8)), y=np.arange(1024) % 8)
    (scratch / "wide.py").write_text(_WIDE)
    large = {"model": {"name": "mlp", "args": {"hidden": [5000, 5000]}}}
    few, many = (
        peaks(scratch, large | {"train": {"epochs": 1, "batch_size": 256, "shard_size": n}})[0] for n in (64, 4)
    )
    wide = {
        "loss": "wide.py:loss",
        "metrics": [{"name": "wide.py:size", "per_row": True}],
        "train": {"epochs": 1},
        "evaluation": {"shard_size": 4},
        "split": {"holdout": 0.5},
    }
    small, huge = (
        peaks(scratch, wide | {"model": {"name": "wide.py:Wide", "args": {"copies": n}}}, "sweep")[1]
        for n in (1, 2**17)
    )
    print_table(
        ["Peak memory", ""],
        [
            [
                "25M parameters on 2 workers, 64 shards against 4",
                f"{many:,.0f} against {few:,.0f} MiB: {many / few:.2f}×",
            ],
            ["Added to any process by 2 GiB of held-out outputs", f"{huge - small:,.0f} MiB"],
        ],
    )

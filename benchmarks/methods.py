"""What a whole-batch loss costs in time, and what frozen weights cost in disk and memory."""

import functools
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measuring import CLI, ROOT, Figures, in_turn, print_table, python

_PARTS = """
import torch
from torch import nn
from torch.nn import functional

def cnn():
    widths = [(3, 32), (32, 64), (64, 64)]
    blocks = [layer for a, b in widths for layer in (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1024, 32))

def mlp(width):
    hidden = nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 32))

def per_row(output, target):
    return functional.cross_entropy(output, target, reduction="none")

def contrastive(output, target):
    unit, itself = functional.normalize(output), torch.eye(len(output), dtype=torch.bool)
    alike = (target[:, None] == target) & ~itself
    logs = (unit @ unit.T / 0.1).masked_fill(itself, -1e4).log_softmax(1)
    return -(logs * alike).sum(1) / alike.sum(1).clamp(min=1)
"""
_MODELS = {
    "CNN on 3×32×32": ("images.npz", {"name": "parts.py:cnn"}, 4),
    "MLP, 1,024 wide": ("rows.npz", {"name": "parts.py:mlp", "args": {"width": 1024}}, 8),
    "MLP, 128 wide": ("rows.npz", {"name": "parts.py:mlp", "args": {"width": 128}}, 60),
}
_PLAIN_LORA = """
import sys, torch
sys.path += sys.argv[1:]
import lora, text
model, collate, rows = lora.build().train(), text.Tokenize(), text.reviews()
optimizer = torch.optim.AdamW(model.parameters())
torch.set_num_threads(1)
for first in [*range(0, 48, 8)] * 10:
    inputs, labels = collate(rows[first : first + 8])
    torch.nn.functional.cross_entropy(model(**inputs).logits, labels).backward()
    optimizer.step()
print(sum(weights.nbytes for weights in model.parameters() if not weights.requires_grad))
"""


def timed(scratch: Path, data: str, model: dict, epochs: int, loss: dict) -> Figures:
    config = {
        "data": {"path": data},
        "model": model,
        "loss": loss,
        "metrics": [],
        "train": {"epochs": epochs, "batch_size": 128},
    }
    (scratch / "timed.yaml").write_text(json.dumps(config))
    answer, seconds = python(CLI, "train", "timed.yaml", "--threads", 2, "--fresh", "--json", cwd=scratch)
    history = (scratch / answer["folds"][0]["weights"]).with_name("history.jsonl").read_text().splitlines()
    return {"command": seconds, "epochs": sum(json.loads(line)["seconds"]["total"] for line in history)}


def whole_batch(scratch: Path, repeats: int) -> None:
    draw, labels = np.random.default_rng(0).random, np.arange(5120) % 10
    np.savez(scratch / "images.npz", x=draw((5120, 3, 32, 32), np.float32), y=labels)
    np.savez(scratch / "rows.npz", x=draw((5120, 64), np.float32), y=labels)
    (scratch / "parts.py").write_text(_PARTS)
    losses = {"rows": {"name": "parts.py:per_row"}, "whole": {"name": "parts.py:contrastive", "whole_batch": True}}
    rows = []
    for name, case in _MODELS.items():
        found = in_turn({key: functools.partial(timed, scratch, *case, loss) for key, loss in losses.items()}, repeats)
        rows.append([name, *(f"{found['whole'][key] / found['rows'][key]:.2f}×" for key in ("command", "epochs"))])
    print_table(["Time of a whole-batch loss against one per row", "The command", "Its epochs"], rows)


def private_peak(arguments: list[object], folder: Path) -> tuple[float, str]:
    """Run a command. Return the most bytes that one of its processes had to itself, and what it printed."""
    with (folder / "output.txt").open("w") as output:
        process = psutil.Popen(
            [sys.executable, *map(str, arguments)], cwd=folder, stdout=output, stderr=subprocess.DEVNULL
        )
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, *(one.memory_full_info().uss for one in (process, *process.children(recursive=True))))
        time.sleep(0.05)
    assert process.returncode == 0, arguments
    return peak, (folder / "output.txt").read_text()


def frozen(scratch: Path) -> None:
    examples, rows = ROOT / "examples", []
    plain, printed = private_peak(["-c", _PLAIN_LORA, examples / "lora", examples / "text"], scratch)
    for once in ("false", "true"):
        sweep = [CLI, "sweep", examples / "lora/lora.yaml", "--threads", 3, "--out", once]
        peak, _ = private_peak([*sweep, "--set", f"checkpoint.frozen_once={once}"], scratch)
        size = sum(path.stat().st_size for path in (scratch / once).rglob("*") if path.is_file())
        memory = f"{peak / 2**20:,.0f} against {plain / 2**20:,.0f} MiB: {peak / plain:.2f}×"
        rows.append([f"`frozen_once: {once}`", f"{size / 2**20:,.0f} MiB: {size / int(printed):.2f} copies", memory])
    print_table(["Five LoRA folds on 3 workers", "The run folder", "Private memory against a plain loop"], rows)


def run(scratch: Path, repeats: int) -> None:
    whole_batch(scratch, repeats)
    print()
    frozen(scratch)

"""Has a release write the folders beside this file. Run it with that release's checkout as PYTHONPATH."""

import json
import os
import re
import runpy
import shutil
from pathlib import Path

from parallel_trainer.environment import PINNED

os.environ.update(PINNED)

import numpy as np

from parallel_trainer.config import yaml_text
from tests.support.lab import ROOT, Lab, signal_after

HERE = Path(__file__).resolve().parent
SCRATCH = Path("/tmp/parallel-trainer-stored")

COMMON = {
    "data": {"path": "data.npz"},
    "model": "net.py:Net",
    "split": {"folds": 2},
    "train": {"epochs": 2, "batch_size": 8, "shard_size": 4},
    "optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9},
}
GRID = {"grid": {"optimizer.lr": [0.02, 0.1]}}

NET = """from torch import nn


class Net(nn.Sequential):
    def __init__(self, info):
        super().__init__(nn.Linear(info.input_shape[0], 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))
"""
ROWS = '''import random

import numpy as np


class Rows:
    """It draws from two generators of its own, so the digest of its items depends on which gets which seed."""

    def __init__(self, path):
        arrays = np.load(path)
        self.x, self.y = arrays["x"], arrays["y"]
        self.shift = random.Random()
        self.noises = [np.random.RandomState()]

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        noise = self.noises[0].randint(-4, 5, 4) + self.shift.getrandbits(2)
        return (self.x[row] + noise / 64).astype(np.float32), self.y[row]
'''
FROZEN = """import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        table = (torch.arange(2**18) % 7 - 3).view(-1, 8) / 4  # 1 MiB, exact on any CPU
        self.base = nn.Embedding.from_pretrained(table, freeze=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(torch.tanh(x @ self.base.weight[:4]))
"""


def arrays(rows, seed):
    y = np.arange(rows) % 3
    x = np.eye(3, 4)[y] + np.random.RandomState(seed).randint(-6, 7, (rows, 4)) / 8
    return {"x": x.astype(np.float32), "y": y}


def table(rows, seed):
    lines = ["name,length,width,site,species"]
    for row, (x, y) in enumerate(zip(*arrays(rows, seed).values(), strict=True)):
        width = "" if row % 11 == 5 else x[1]
        site = "north" if x[2] > 0.25 else "south"
        lines.append(f"bird {row},{x[0]},{width},{site},{['tern', 'gull', 'skua'][y]}")
    return "\n".join(lines) + "\n"


def project(name, settings, files):
    (SCRATCH / name).mkdir(parents=True)
    lab = Lab(SCRATCH / name)
    lab.write("config.yaml", yaml_text.dump(COMMON | settings))
    for file, text in files.items():
        lab.write(file, text)
    (lab.path / "data.npz").unlink()
    if "data.csv" not in files:
        np.savez(lab.path / "data.npz", **arrays(36, 0))
        np.savez(lab.path / "new.npz", **arrays(6, 1))
    return lab


def store(lab, new, *choice):
    lab.command("predict", "run", new, "--output", "predicted.csv", *choice)
    for path in [*lab.path.rglob(".*"), *lab.path.rglob("__pycache__")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    record = json.loads((lab.path / "run/run.json").read_text())
    record["system"] = "Linux"
    record["packages"] = {name: record["packages"][name] for name in ("h5py", "numpy", "torch")}
    (lab.path / "run/run.json").write_text(json.dumps(record, indent=1) + "\n")
    for folder in filter(Path.exists, [lab.path / "exported", lab.path / "run/frozen"]):
        shutil.make_archive(folder, "gztar", folder.parent, folder.name)
        shutil.rmtree(folder)
    shutil.copytree(lab.path, HERE / lab.path.name)


def store_names(lab):
    """Of the environment's variables, only those in the docs are public."""
    module = runpy.run_path(HERE.parents[1] / "compatibility/public_names.py")
    documented = set(re.findall(r"\w+", "".join(page.read_text() for page in ROOT.glob("docs/*.md"))))
    names = {
        name: detail
        for name, detail in module["public_names"]().items()
        if not name.startswith("environment ") or name.split()[1] in documented
    }
    for line in [
        "inspect run",
        "runs .",
        "clean run --dry-run",
        "test run --trial best",
        "predict run new.csv --trial best --output again.csv",
        "export run --trial best --output again",
        "assess run --baselines none",
        "report run --baselines none",
        "compare run --trial 1 --trial 2",
        "diff run run",
        "replay run",
        "train config.yaml --trial 1 --out run",
        "sweep config.yaml --out run",
    ]:
        words = line.split()
        names.update(module["json_fields"](f"json {words[0]}", lab.command(*words, "--json").json))
    (HERE / "names.json").write_text(json.dumps(names, indent=0, sort_keys=True) + "\n")


data = {"path": "data.csv", "targets": "species", "id": "name", "normalize": "standard"}
settings = {"data": data, "split": {"folds": 2, "test": 0.25}, "checkpoint": {"snapshot_every": 1}, **GRID}
lab = project("sweep", settings, {"net.py": NET, "data.csv": table(36, 0), "new.csv": table(6, 1)})
lab.sweep(out="run")
lab.command("export", "run", "--trial", "best", "--output", "exported")
store(lab, "new.csv", "--trial", "best")
store_names(lab)

settings = {
    "model": {"name": "mlp", "args": {"hidden": [4], "dropout": 0.25}},
    "search": {"trials": 3, "space": {"optimizer.lr": {"log_uniform": [0.01, 0.3]}}},
    "pruning": {"name": "halving", "factor": 2, "min_epochs": 1},
    "evaluation": {"rank_by": "loss"},
}
lab = project("halving", settings, {})
lab.sweep(out="run")
store(lab, "new.npz", "--trial", "best")

data = {"dataset": {"name": "rows.py:Rows", "args": {"path": "data.npz"}}}
lab = project("nested", {"data": data, "split": {"folds": 2, "nested": 2}, **GRID}, {"net.py": NET, "rows.py": ROWS})
lab.sweep(out="run")
store(lab, "new.npz", "--trial", "best")

lab = project("frozen", {"checkpoint": {"frozen_once": True}}, {"net.py": FROZEN})
lab.train("--fold", 1, out="run")
lab.train("--fold", 2, out="run", hook=signal_after(4), status=130)
undisturbed = lab.train("--fold", 2, out="undisturbed")
shutil.copy(undisturbed.folder / "weights.safetensors", lab.path / "fold-2-undisturbed.safetensors")
shutil.rmtree(undisturbed.run)
store(lab, "new.npz", "--fold", 1)

shutil.rmtree(SCRATCH)

"""Five kinds of model in portable mode, on data that is the same everywhere. Their fingerprints are stored."""

import json

import numpy as np

from tests.support.exact_cases import bell_shaped
from tests.support.lab import ROOT, part

STORED = json.loads((ROOT / "tests/stored/portable.json").read_text())

# 105 steps, with scaling, clipping, a schedule, and a metric that picks the reported epoch.
_COMMON = {
    "data": {"path": "data.npz", "normalize": "standard"},
    "split": {"folds": 3, "inner": 0.125},
    "train": {"epochs": 15, "batch_size": 8, "portable": True, "shard_size": 8},
    "optimizer": {"name": "adamw", "lr": 0.003, "clip_norm": 1.0},
    "schedule": {"name": "cosine", "warmup": 0.1},
    "metrics": ["log_loss"],
    "evaluation": {"monitor": "log_loss", "report": "best"},
}
MODELS = {
    "MLP": _COMMON | {"model": part("portable:mlp"), "train.shard_size": 4},
    "ResNet-8": _COMMON | {"model": {"name": "resnet", "args": {"channels": [4, 8, 16], "dropout": 0.1}}},
    "LSTM": _COMMON | {"model": part("portable:Lstm")},
    "transformer": _COMMON | {"model": part("portable:Transformer")},
    "U-Net": _COMMON | {"model": part("portable:UNet"), "data.targets": "masks", "data.task": "classification"},
}


def arrays():
    y = np.arange(96) % 3
    x = (bell_shaped((3, 1, 8, 8), 0)[y] + bell_shaped((96, 1, 8, 8), 1)).numpy()
    return {"x": x, "y": y, "masks": np.digitize(x[:, 0], [-1, 1])}

"""A sweep of the user's own function, against the same function under joblib. Whole processes.

python -m benchmarks.own_fit ours|ours-epochs|joblib
"""

import functools
import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import Figures, in_turn, print_table, python

FOLDS, RATES, EPOCHS = 4, [1e-3, 3e-3, 1e-2], 60
WAYS = {"joblib": "joblib", "ours": "fit", "ours-epochs": "fit, with fold.epochs and fold.log"}


def train(x: np.ndarray, y: np.ndarray, lr: float, fold: Any = None) -> Callable[[np.ndarray], np.ndarray]:
    import torch
    from torch import nn

    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))
    optimizer, inputs, targets = torch.optim.Adam(model.parameters(), lr), torch.tensor(x), torch.tensor(y)
    epochs: Iterable[int] = fold.epochs(EPOCHS, model, optimizer) if fold else range(EPOCHS)
    for _ in epochs:
        for rows in torch.randperm(len(x)).split(16):
            loss = nn.functional.cross_entropy(model(inputs[rows]), targets[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if fold:
            fold.log(loss=loss)
    return lambda new: model.eval()(torch.tensor(new)).softmax(1).detach().numpy()


def fit(fold: Any, lr: float, saves: bool) -> Callable[[np.ndarray], np.ndarray]:
    return train(fold.train.inputs, fold.train.targets, lr, fold if saves else None)


def under_joblib(x: np.ndarray, y: np.ndarray) -> Figures:
    from joblib import Parallel, delayed
    from sklearn.model_selection import StratifiedKFold

    def scored(rows: np.ndarray, held_out: np.ndarray, lr: float) -> tuple[float, float]:
        started = time.perf_counter()
        right = train(x[rows], y[rows], lr)(x[held_out]).argmax(1) == y[held_out]
        return right.mean(), time.perf_counter() - started

    pairs = list(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(x, y))
    accuracies, seconds = np.transpose(Parallel(2)(delayed(scored)(*pair, lr) for lr in RATES for pair in pairs))
    return {"accuracy": accuracies.mean(), "fit": np.median(seconds)}


def ours(x: np.ndarray, y: np.ndarray, *, saves: bool) -> Figures:
    import parallel_trainer as pt

    config = {"split": {"folds": FOLDS}, "fit": {"args": {"saves": saves}}, "grid": {"fit.args.lr": RATES}}
    result = pt.sweep(config, fit=fit, data=(x, y), threads=2, fresh=True, progress=False)
    return {"accuracy": float(np.mean([fold.metrics["accuracy"] for fold in result.folds]))}


def run(scratch: Path, repeats: int) -> None:
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    np.savez(scratch / "digits.npz", x=(x / 16).astype(np.float32), y=y)

    def timed(way: str) -> Figures:
        figures, seconds = python("-m", "benchmarks.own_fit", way, cwd=scratch)
        return figures | {"seconds": seconds}

    found = in_turn({way: functools.partial(timed, way) for way in WAYS}, repeats)
    peer = found["joblib"]
    print_table(
        [f"{FOLDS * len(RATES)} fits of {peer['fit']:.1f} s", "Time", "× joblib's", "Accuracy"],
        [
            [WAYS[way], f"{own['seconds']:.1f} s", f"{own['seconds'] / peer['seconds']:.2f}", f"{own['accuracy']:.1%}"]
            for way, own in found.items()
        ],
    )


if __name__ == "__main__":
    data = np.load("digits.npz")
    way = under_joblib if sys.argv[1] == "joblib" else functools.partial(ours, saves=sys.argv[1] == "ours-epochs")
    print(json.dumps(way(data["x"], data["y"])))

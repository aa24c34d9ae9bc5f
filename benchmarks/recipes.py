"""The recipes, the sequence models and some examples on public data, each beside a trivial baseline.

python -m benchmarks.recipes DATA [NAME …]

DATA holds, under the names below, arrays and frames made from the sets that docs/results.md cites.
"""

import csv
import runpy
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, LeaveOneGroupOut, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import parallel_trainer as pt
from benchmarks.measuring import ROOT, print_table
from parallel_trainer.objectives.metrics import Weighted, interpolated_map
from parallel_trainer.objectives.scored_rows import ScoredRows

CONFIGS, EXAMPLES = ROOT / "configs", ROOT / "examples"
Rows = Iterator[list[str]]


def score(config: Any, settings: dict[str, Any], metric: str, scratch: Path) -> tuple[str, pt.RunResult]:
    result = pt.sweep(config, set=settings, out=tempfile.mkdtemp(dir=scratch), progress=False)
    assert result.ok, result.folds
    (trial,) = result.trials
    return f"{metric} {trial.mean[metric]:.3f} ± {trial.std[metric]:.3f}", result


def commonest(labels: np.ndarray) -> float:
    return np.unique(labels, return_counts=True)[1].max() / len(labels)


def regimes(data: Path, scratch: Path) -> Rows:
    words = len(np.load(data / "text/sick.npz")["vocab"])
    settings = {
        "data": {"path": data / "text/sick.npz", "inputs": ["x1", "x2"]},
        "model.name": "recipes/embeddings.py:SentencePairs",
        "model.args": {"words": words},
    }
    result = score(CONFIGS / "regimes.yaml", settings, "auc", scratch)[1].trials[0]
    yield ["regimes, SICK", f"test auc {result.test_mean['auc']:.3f} ± {result.test_std['auc']:.3f}", "0.500"]


def toolbox(data: Path, scratch: Path) -> Rows:
    path = data / "images/mnist_5k.npz"
    figure = score(CONFIGS / "toolbox.yaml", {"data.path": path}, "accuracy", scratch)[0]
    yield ["toolbox, MNIST", figure, f"{commonest(np.load(path)['y']):.3f}"]


def chunks(data: Path, scratch: Path) -> Rows:
    path = data / "images/cifar10_2k"
    settings = {"data.path": path, "data.transform": "flip_and_crop"}
    figure = score(CONFIGS / "chunks.yaml", settings, "top-1 error", scratch)[0]
    yield ["chunks, CIFAR-10", figure, f"{1 - commonest(np.array([p.parent.name for p in path.glob('*/*')])):.3f}"]


def pose(data: Path, scratch: Path) -> Rows:
    path = data / "keypoints/mouse_openfield.npz"
    settings = {
        "data": {"path": path, "inputs": {"image": "x"}, "targets": {"joints": "y"}, "normalize": "standard"},
        "model.args.stride": 2,
        "optimizer.lr": 3e-3,
    }
    joints = np.load(path)["y"]
    rooted = joints - joints[:, :1]
    mean_pose = np.linalg.norm(rooted - rooted.mean(axis=0), axis=2).mean()
    yield ["pose, mouse", score(CONFIGS / "pose.yaml", settings, "mpjpe", scratch)[0], f"{mean_pose:.3f}"]


def lay_out_camvid(source: Path, scratch: Path) -> None:
    """Number each clip's frames from 1, and write its labels as HDF5."""
    with (source / "labels.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: (row["clip"], int(row["frame"])))
    with h5py.File(scratch / "labels.h5", "w") as labels:
        for clip in {row["clip"] for row in rows}:
            own = [row for row in rows if row["clip"] == clip]
            labels[clip] = [[int(row[name]) for name in ("car", "pedestrian", "bicyclist")] for row in own]
            (scratch / "frames" / clip).mkdir(parents=True)
            for number, row in enumerate(own, 1):
                shutil.copy(source / row["path"], scratch / "frames" / clip / f"frame{number:04d}.jpg")


def chances(result: pt.RunResult) -> str:
    """Return the mAP of random scores, over folds and for each."""
    draw, each = np.random.default_rng(0).random, []
    for fold in result.folds:
        with h5py.File(fold.predictions) as file:
            labels = file["targets"][()]
        each.append(
            np.mean(
                [interpolated_map(Weighted(ScoredRows("multilabel", draw(labels.shape), labels))) for _ in range(200)]
            )
        )
    return f"{np.mean(each):.3f} ({', '.join(f'{value:.2f}' for value in each)})"


def video(data: Path, scratch: Path) -> Rows:
    lay_out_camvid(data / "video/camvid", scratch)
    sequences = {"labels": scratch / "labels.h5", "crop": [112, 144], "flip": True}
    settings = {"data.path": scratch / "frames", "split.folds": 5, "model.args.zoom": 2}
    models = {
        "single frame": {"sequences": sequences | {"per_step": True}},
        "predictive-corrective": {
            "sequences": sequences | {"length": 2, "reinitialise_every": 2},
            "model.name": "video.py:Corrective",
            "train.batch_size": 8,
            "train.shard_size": 4,
        },
    }
    for name, own in models.items():
        figure, result = score(EXAMPLES / "video/video.yaml", settings | own, "interpolated_map", scratch)
        by_clip = ", ".join(f"{fold.metrics['interpolated_map']:.2f}" for fold in result.folds)
        yield [f"{name}, CamVid", f"{figure} ({by_clip})", chances(result)]
    yield from video_without_the_trainer(data / "video/camvid")


def video_without_the_trainer(source: Path) -> Rows:
    """Logistic regression on the frozen backbone's features. With frames mixed, it has seen part of every clip."""
    frames = pd.read_csv(source / "labels.csv")
    labels, clips = frames[["car", "pedestrian", "bicyclist"]].to_numpy(), frames["clip"].to_numpy()
    x = torch.tensor(np.stack([Image.open(source / path) for path in frames.path])).permute(0, 3, 1, 2).float()
    x = (x - x.mean((0, 2, 3), keepdim=True)) / x.std((0, 2, 3), keepdim=True)
    backbone = torch.nn.Sequential(*runpy.run_path(str(EXAMPLES / "video/video.py"))["resnet18"](zoom=2)).eval()
    with torch.no_grad():
        features = torch.cat(list(map(backbone, x.split(16)))).numpy()
    model = make_pipeline(StandardScaler(), OneVsRestClassifier(LogisticRegression(C=0.01, max_iter=300)))
    splits = {
        "by clip": LeaveOneGroupOut().split(clips, groups=clips),
        "frames mixed": KFold(5, shuffle=True, random_state=0),
    }
    for name, split in splits.items():
        scores = cross_val_predict(model, features, labels, cv=split, method="predict_proba")
        each = [
            interpolated_map(Weighted(ScoredRows("multilabel", scores[clips == c], labels[clips == c])))
            for c in set(clips)
        ]
        yield [f"frozen features, CamVid, {name}", f"{np.mean(each):.3f} ± {np.std(each, ddof=1):.3f}", ""]


def gan(data: Path, scratch: Path) -> Rows:
    figure, result = score(EXAMPLES / "gan/gan.yaml", {}, "told_apart", scratch)
    yield ["gan, digits", figure, f"{result.trials[0].mean['told_apart/baseline']:.3f}"]


def lora(data: Path, scratch: Path) -> Rows:
    settings = {"data.dataset.args.path": data / "text/cr.npz"}
    figure = score(EXAMPLES / "lora/lora.yaml", settings, "accuracy", scratch)[0]
    yield ["lora, reviews", figure, f"{commonest(np.load(data / 'text/cr.npz')['y']):.3f}"]


def vowels(data: Path, scratch: Path) -> Rows:
    path = data / "sequences/japanese_vowels.npz"
    config = {
        "data": {"path": path, "inputs": ["x", "lengths"], "normalize": "standard"},
        "model": "lstm",
        "train": {"epochs": 20, "batch_size": 32},
        "optimizer": {"lr": 0.005},
    }
    yield ["lstm, Japanese vowels", score(config, {}, "accuracy", scratch)[0], f"{commonest(np.load(path)['y']):.3f}"]


def watch(data: Path, scratch: Path) -> Rows:
    path = data / "sequences/watch_windows.npz"
    config = {
        "data": {"path": path, "normalize": "standard"},
        "model": "cnn",
        "train": {"epochs": 20, "batch_size": 32},
    }
    for name, settings in (("by window", {}), ("by subject", {"data.groups": "subject"})):
        figure = score(config, settings, "accuracy", scratch)[0]
        yield [f"cnn, smartwatch, split {name}", figure, f"{commonest(np.load(path)['y']):.3f}"]


RECIPES: list[Callable[[Path, Path], Rows]] = [regimes, toolbox, chunks, pose, video, vowels, watch, gan, lora]

if __name__ == "__main__":
    folder, names = Path(sys.argv[1]).absolute(), sys.argv[2:]
    with tempfile.TemporaryDirectory() as temporary:
        chosen = [recipe for recipe in RECIPES if recipe.__name__ in names or not names]
        print_table(
            ["", "Over folds", "Baseline"], (row for recipe in chosen for row in recipe(folder, Path(temporary)))
        )

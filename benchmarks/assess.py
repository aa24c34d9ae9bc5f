"""How often the intervals of `assess` cover a known truth, how long it takes, and the estimator beside skorch."""

import functools
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit

from benchmarks.measuring import CLI, Figures, in_turn, print_table, python
from parallel_trainer.analysis.intervals import estimates
from parallel_trainer.config.data import Task
from parallel_trainer.config.schema import Config, Metric
from parallel_trainer.data.targets import Targets
from parallel_trainer.data.units import blocks_in_time
from parallel_trainer.objectives import metrics
from parallel_trainer.storage.results.bootstrap import Resampler, scorer_of, values_of
from parallel_trainer.storage.results.held_out import Predicted
from parallel_trainer.training.fold.trial import Scoring

_STUDIES, _ROWS, _GROUP_SIZE, _FOLDS = 1000, 400, 10, 5
_POPULATION = 2_000_000
_METRICS = {
    "classification": ["accuracy", "roc_auc", "average_precision", "f1", "sensitivity", "precision", "brier"],
    "regression": ["rmse", "r2"],
}

Study = Callable[[Task, int, np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""Draws a fixed model's outputs for so many rows, and their truth."""


def shifted(shifts: Callable[[int, np.random.Generator], np.ndarray]) -> Study:
    """Each row's truth is shifted in a way that the model does not know."""

    def study(task: Task, rows: int, draw: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        signal = 1.5 * draw.normal(size=rows)
        real = signal + shifts(rows, draw)
        return signal, (draw.random(rows) < expit(real)) * 1 if task == "classification" else real + draw.normal(
            size=rows
        )

    return study


def rare(positives: int, distance: float) -> Study:
    """So many of each 400 rows are positive, and their outputs lie `distance` deviations above the others'."""

    def study(task: Task, rows: int, draw: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        truth = (np.arange(rows) % (_ROWS // positives) == 0) * 1
        return distance * (draw.normal(size=rows) + distance * (truth - 0.5)), truth

    return study


def predicted(task: Task, outputs: np.ndarray, truth: np.ndarray) -> tuple[Predicted, Scoring]:
    listed = [(Metric(name=name), getattr(metrics, name)) for name in _METRICS[task]]
    scoring = Scoring(Config.model_validate({"data": {"path": "rows"}, "model": "mlp"}), Targets(task, (), 1), listed)
    rows = np.arange(len(truth))
    own = Predicted(rows, rows * _FOLDS // len(rows), None, truth, np.ones(len(rows)), None, None)
    return own.with_outputs(outputs[:, None], scoring, None), scoring


def coverage(study: Study, units: np.ndarray | None = None, tasks: tuple[Task, ...] = tuple(_METRICS)) -> Figures:
    """`units` labels the rows that are resampled as one. A study without an interval counts as a miss."""
    covered = {}
    for task in tasks:
        draw = np.random.default_rng(0)
        population, scoring = predicted(task, *study(task, _POPULATION, draw))
        truth, hits = values_of([population], [scorer_of(population, scoring)]), dict.fromkeys(_METRICS[task], 0)
        for _ in range(_STUDIES):
            own = predicted(task, *study(task, _ROWS, draw))[0]
            intervals = estimates(
                Resampler(own.rows, units, _ROWS), [own], functools.partial(scorer_of, scoring=scoring)
            )
            for name, found in intervals.items():
                hits[name] += found.low is not None and found.low <= truth[name] <= found.high
        covered |= {name: count / _STUDIES for name, count in hits.items()}
    return covered


def print_coverage() -> None:
    rows = np.arange(_ROWS)
    by_group = shifted(lambda count, draw: 1.5 * draw.normal(size=count // _GROUP_SIZE).repeat(_GROUP_SIZE))
    in_time = shifted(lambda count, draw: lfilter([0.9], [1, -0.8], draw.normal(size=count)))
    cases = {
        "Independent rows": coverage(shifted(lambda count, draw: np.zeros(count))),
        "40 groups": coverage(by_group, rows // _GROUP_SIZE),
        "The same, if `data.groups` is left out": coverage(by_group),
        "Rows in time, correlated by 0.8": coverage(in_time, blocks_in_time(rows, _ROWS)),
    }
    for positives, distance in itertools.product((5, 10, 20), (1, 3)):
        name = f"{positives} positives, a {'weak' if distance == 1 else 'strong'} model"
        cases[name] = coverage(rare(positives, distance), tasks=("classification",))
    names = [name for own in _METRICS.values() for name in own]
    shown = ([case, *(f"{own[name]:.1%}" if name in own else "" for name in names)] for case, own in cases.items())
    print_table(["Coverage", *names], shown)


def assess_seconds(scratch: Path, rows: int) -> Figures:
    return {"seconds": python(CLI, "assess", f"run-{rows}", "--baselines", "none", "--json", cwd=scratch)[1]}


def speed(scratch: Path, repeats: int) -> list[list[str]]:
    draw, sizes = np.random.default_rng(0), (10_000, 100_000, 1_000_000)
    for rows in sizes:
        x = draw.normal(size=(rows, 20)).astype(np.float32)
        np.savez(scratch / "rows.npz", x=x, y=(draw.logistic(size=rows) < x[:, :4].sum(axis=1)) * 1)
        model, data = {"name": "mlp", "args": {"hidden": [16]}}, (scratch / "rows.npz").rename(scratch / f"{rows}.npz")
        config = {"data": {"path": data.name}, "model": model, "train": {"epochs": 1, "batch_size": 512}}
        (scratch / "config.yaml").write_text(json.dumps(config))
        python(CLI, "sweep", "config.yaml", "--out", f"run-{rows}", "--json", cwd=scratch)
    found = in_turn({rows: functools.partial(assess_seconds, scratch, rows) for rows in sizes}, repeats)
    return [
        [f"`assess` on {rows:,} rows of 20 columns, without baselines", f"{own['seconds']:.1f} s"]
        for rows, own in found.items()
    ]


def beside_skorch(repeats: int) -> list[list[str]]:
    """Each has been fitted once already. Both train the same layers with AdamW, on all rows and one thread."""
    import skorch
    import torch
    from sklearn.datasets import load_breast_cancer
    from sklearn.preprocessing import scale
    from torch import nn

    from parallel_trainer import TrainerClassifier

    def network() -> nn.Module:
        return nn.Sequential(nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2))

    def seconds(estimator: object) -> Figures:
        started = time.perf_counter()
        estimator.fit(scale(x).astype(np.float32), y)
        return {"seconds": time.perf_counter() - started}

    torch.set_num_threads(1)
    (x, y), rows = load_breast_cancer(return_X_y=True), []
    theirs = {"criterion": nn.CrossEntropyLoss, "optimizer": torch.optim.AdamW, "lr": 1e-3, "batch_size": 32}
    theirs |= {"train_split": None, "callbacks": "disable", "optimizer__fused": True, "iterator_train__shuffle": True}
    for epochs in (5, 30):
        contenders = {
            "skorch": skorch.NeuralNetClassifier(network, max_epochs=epochs, verbose=0, **theirs),
            "the `mlp`": TrainerClassifier(epochs=epochs),
            "your own model": TrainerClassifier(network, epochs=epochs),
        }
        fits = {name: functools.partial(seconds, own) for name, own in contenders.items()}
        in_turn(fits, 1)
        found = in_turn(fits, 3 * repeats)
        times = [f"{own['seconds'] / found['skorch']['seconds']:.2f}× with {name}" for name, own in found.items()]
        rows.append([f"A second `fit` of {epochs} epochs on 569 rows, against skorch's time", ", ".join(times[1:])])
    return rows


def run(scratch: Path, repeats: int) -> None:
    print_coverage()
    print()
    print_table(["Time", ""], [*speed(scratch, repeats), *beside_skorch(repeats)])

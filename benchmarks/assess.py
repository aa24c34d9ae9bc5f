"""How often the intervals of `assess` cover a known truth, how long it takes, and the estimator beside skorch."""

import functools
import json
import time
from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.measuring import CLI, Figures, in_turn, print_table, python
from parallel_trainer.config.data import Task
from parallel_trainer.config.schema import Config, Metric
from parallel_trainer.data.targets import Targets
from parallel_trainer.objectives import metrics
from parallel_trainer.storage.results.bootstrap import Resampler, scorer_of, values_of
from parallel_trainer.storage.results.held_out import Predicted
from parallel_trainer.training.fold.trial import Scoring

_STUDIES, _ROWS, _GROUP_SIZE, _FOLDS = 1000, 400, 10, 5
_METRICS = {"classification": ["accuracy", "roc_auc", "f1", "sensitivity", "brier"], "regression": ["rmse", "r2"]}


def study(task: Task, rows: int, spread: float, draw: np.random.Generator) -> tuple[Predicted, Scoring]:
    """A fixed model's predictions. Each group shifts its rows' truth, in a way that the model does not know."""
    signal, groups = 1.5 * draw.normal(size=rows), np.arange(rows) // _GROUP_SIZE
    shifted = signal + spread * draw.normal(size=groups[-1] + 1)[groups]
    truth = (draw.random(rows) < expit(shifted)) * 1 if task == "classification" else shifted + draw.normal(size=rows)
    listed = [(Metric(name=name), getattr(metrics, name)) for name in _METRICS[task]]
    scoring = Scoring(Config.model_validate({"data": {"path": "rows"}, "model": "mlp"}), Targets(task, (), 1), listed)
    predicted = Predicted(np.arange(rows), groups % _FOLDS, None, truth, np.ones(rows), None, groups)
    return predicted.with_outputs(signal[:, None], scoring, None), scoring


def coverage(spread: float, *, by_group: bool) -> dict[str, float]:
    covered = {}
    for task, names in _METRICS.items():
        draw = np.random.default_rng(0)
        population, scoring = study(task, 2_000_000, spread, draw)
        truth, hits = values_of([population], [scorer_of(population, scoring)]), dict.fromkeys(names, 0)
        for _ in range(_STUDIES):
            own = study(task, _ROWS, spread, draw)[0]
            resampler = Resampler(own.rows, own.groups if by_group else None, _ROWS)
            for name, found in resampler.estimates([own], functools.partial(scorer_of, scoring=scoring)).items():
                hits[name] += found.low <= truth[name] <= found.high
        covered |= {name: count / _STUDIES for name, count in hits.items()}
    return covered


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
    cases = {
        "Independent rows": coverage(0, by_group=False),
        "40 groups": coverage(1.5, by_group=True),
        "The same, if `data.groups` is left out": coverage(1.5, by_group=False),
    }
    names = [name for own in _METRICS.values() for name in own]
    print_table(["Coverage", *names], ([case, *(f"{own[name]:.1%}" for name in names)] for case, own in cases.items()))
    print()
    print_table(["Time", ""], [*speed(scratch, repeats), *beside_skorch(repeats)])

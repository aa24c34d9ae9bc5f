"""A whole cross-validation as users of other tools write it, with their best ordinary settings.

python -m benchmarks.peers WAY WORK [MNIST.npz] prints the best rate's mean accuracy.
"""

import json
import sys
from typing import Any, NamedTuple

import numpy as np


class Work(NamedTuple):
    folds: int
    rates: tuple[float, ...]
    epochs: int
    batch: int
    model: str  # in `workloads`


_RATES = (3e-4, 5e-4, 1e-3, 2e-3, 3e-3)
WORKS = {
    "digits grid": Work(10, _RATES, 40, 32, "dropout_mlp"),
    "custom forward": Work(10, _RATES, 40, 32, "Residual"),
    "BatchNorm and embeddings": Work(10, _RATES, 40, 32, "Tabular"),
    "three layers of 256": Work(4, _RATES[:3], 60, 128, "deep_mlp"),
    "transformer": Work(3, _RATES[2:4], 12, 64, "DigitTransformer"),
    "mnist": Work(5, (1e-3,), 4, 64, "cnn"),
}


def load(path: str | None) -> tuple[np.ndarray, np.ndarray]:
    if path:
        return np.load(path)["x"][:, None].astype(np.float32), np.load(path)["y"].astype(np.int64)
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return x.astype(np.float32), y


def standardised(x: np.ndarray, train: np.ndarray) -> np.ndarray:
    return (x - x[train].mean()) / x[train].std()


def build(work: Work) -> Any:
    from benchmarks import workloads

    return getattr(workloads, work.model)()


def plain_fit(x: np.ndarray, y: np.ndarray, split: Any, lr: float, work: Work, threads: int) -> float:
    import torch

    torch.set_num_threads(threads)
    inputs, targets, model = torch.from_numpy(standardised(x, split[0])), torch.from_numpy(y), build(work)
    train, held_out = map(torch.from_numpy, split)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    for _ in range(work.epochs):
        for rows in train[torch.randperm(len(train))].split(work.batch):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs.index_select(0, rows)), targets[rows]).backward()
            optimizer.step()
    with torch.no_grad():
        return (model.eval()(inputs[held_out]).argmax(1) == targets[held_out]).double().mean().item()


def lightning_fit(x: np.ndarray, y: np.ndarray, split: Any, lr: float, work: Work, threads: int) -> float:
    import lightning
    import torch

    torch.set_num_threads(threads)
    inputs, targets = torch.from_numpy(standardised(x, split[0])), torch.from_numpy(y)
    train, held_out = map(torch.from_numpy, split)

    class Batches:
        def __iter__(self) -> Any:
            return ((inputs[rows], targets[rows]) for rows in train[torch.randperm(len(train))].split(work.batch))

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = build(work)

        def training_step(self, batch: Any) -> torch.Tensor:
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), lr, fused=True)

    module = Module()
    lightning.Trainer(max_epochs=work.epochs, accelerator="cpu", barebones=True).fit(module, Batches())
    with torch.no_grad():
        return (module.model.eval()(inputs[held_out]).argmax(1) == targets[held_out]).double().mean().item()


def run(way: str, work: Work, path: str | None) -> float:
    from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_validate

    x, y = load(path)
    splits = list(StratifiedKFold(work.folds, shuffle=True, random_state=0).split(x, y))
    fits = [(x, y, split, lr, work) for lr in work.rates for split in splits]
    threads = 2 if path else 1  # a second thread only slows the small model down
    if way in ("loop", "lightning"):
        scores = [(plain_fit if way == "loop" else lightning_fit)(*fit, threads) for fit in fits]
    elif way == "joblib":
        from joblib import Parallel, delayed

        scores = Parallel(n_jobs=2)(delayed(plain_fit)(*fit, 1) for fit in fits)
    elif way == "skorch":
        import skorch
        import torch

        options = {"optimizer": torch.optim.Adam, "optimizer__fused": True, "train_split": None, "callbacks": "disable"}
        options |= {"max_epochs": work.epochs, "batch_size": work.batch, "iterator_train__shuffle": True}
        nets = (
            skorch.NeuralNetClassifier(build(work), criterion=torch.nn.CrossEntropyLoss, lr=lr, **options)
            for lr in work.rates
        )
        scaled = standardised(x, splits[0][0])
        scores = [cross_validate(net, scaled, y, cv=splits, n_jobs=2, scoring="accuracy")["test_score"] for net in nets]
    else:
        from sklearn.neural_network import MLPClassifier

        net = MLPClassifier([64], batch_size=work.batch, max_iter=work.epochs, n_iter_no_change=work.epochs)
        search = GridSearchCV(net, {"learning_rate_init": work.rates}, cv=splits, n_jobs=2, refit=False)
        return search.fit(standardised(x, splits[0][0]), y).best_score_
    return np.reshape(scores, (len(work.rates), -1)).mean(axis=1).max()


if __name__ == "__main__":
    print(json.dumps(float(run(sys.argv[1], WORKS[sys.argv[2]], next(iter(sys.argv[3:]), None)))))

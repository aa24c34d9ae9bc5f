"""A search as Optuna's users write it: TPE and Hyperband over a plain loop, in two processes that share a journal.

python -m benchmarks.optuna_peer DATA.npz SEED prints the best mean accuracy, and the epochs of all trials together.
"""

import json
import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import torch
from sklearn.model_selection import StratifiedKFold

from benchmarks.search import BATCH, EPOCHS, EVERY, FOLDS, PRUNING, SPACE, TRIALS
from benchmarks.workloads import searched_mlp

PROCESSES = 2


def folds_of(path: str) -> list[list[torch.Tensor]]:
    x, y = np.load(path)["x"], np.load(path)["y"]
    folds = []
    for train, held_out in StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(x, y):
        spread = x[train].std(axis=0)
        scaled = (x - x[train].mean(axis=0)) / np.where(spread > 0, spread, 1)
        folds.append([torch.from_numpy(a) for a in (scaled[train], y[train], scaled[held_out], y[held_out])])
    return folds


def objective(trial: optuna.Trial, folds: list[list[torch.Tensor]]) -> float:
    """The folds go in step, so that the pruner sees their mean."""
    lr = trial.suggest_float("lr", *SPACE["optimizer.lr"]["log_uniform"], log=True)
    decay = trial.suggest_float("decay", *SPACE["optimizer.weight_decay"]["log_uniform"], log=True)
    hidden = trial.suggest_categorical("hidden", SPACE["model.args.hidden"]["choice"])
    dropout = trial.suggest_categorical("dropout", SPACE["model.args.dropout"]["choice"])
    models = [searched_mlp(x.shape[1], int(y.max()) + 1, hidden, dropout) for x, y, _, _ in folds]
    optimizers = [torch.optim.AdamW(model.parameters(), lr, weight_decay=decay, fused=True) for model in models]
    for epoch in range(1, EPOCHS + 1):
        for model, optimizer, (x, y, _, _) in zip(models, optimizers, folds, strict=True):
            model.train()
            for rows in torch.randperm(len(x)).split(BATCH):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x.index_select(0, rows)), y[rows]).backward()
                optimizer.step()
        if epoch % EVERY == 0:
            with torch.no_grad():
                right = [model.eval()(x).argmax(1) == y for model, (_, _, x, y) in zip(models, folds, strict=True)]
            trial.report(accuracy := float(np.mean([own.double().mean() for own in right])), epoch)
            if epoch < EPOCHS and trial.should_prune():
                raise optuna.TrialPruned
    return accuracy


def study_in(journal: Path, seed: int) -> optuna.Study:
    return optuna.create_study(
        storage=optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(journal))),
        sampler=optuna.samplers.TPESampler(seed=seed, constant_liar=True),
        pruner=optuna.pruners.HyperbandPruner(EVERY, EPOCHS, PRUNING["factor"]),
        study_name="benchmark",
        direction="maximize",
        load_if_exists=True,
    )


def work(journal: Path, seed: int, folds: Any) -> None:
    stop = optuna.study.MaxTrialsCallback(TRIALS, states=None)
    study_in(journal, seed).optimize(lambda trial: objective(trial, folds), callbacks=[stop])


def main(path: str, seed: int) -> None:
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        study, folds = study_in(journal := Path(scratch, "journal.log"), seed), folds_of(path)
        fork = multiprocessing.get_context("fork").Process
        workers = [fork(target=work, args=(journal, PROCESSES * seed + at, folds)) for at in range(PROCESSES)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        print(json.dumps([study.best_value, sum(trial.last_step or 0 for trial in study.trials)]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

"""folds.csv: a run's folds, for another tool to be scored on."""

from pathlib import Path

import numpy as np

from parallel_trainer.data.splitting.folds import FoldId, Splits
from parallel_trainer.storage.csv_file import write_csv

_NEVER_HELD_OUT = -1  # as in scikit-learn's PredefinedSplit


def write_folds(path: Path, splits: Splits, ids: np.ndarray | None, id_name: str | None) -> None:
    """A row has a line for each fold that holds it out, and that fold trains on all other rows that are listed.

    Where it does not, as in a time series, a column `train_K` says on which.
    """
    folds = {number: splits.folds[FoldId(number)] for number in range(1, splits.count + 1)}
    held_out = np.concatenate([own.held_out for own in folds.values()])
    numbers = np.repeat(list(folds), [len(own.held_out) for own in folds.values()])
    is_used = np.zeros(1 + max(side.max(initial=0) for own in folds.values() for side in vars(own).values()), bool)
    for own in folds.values():
        is_used[own.train] = is_used[own.inner] = is_used[own.held_out] = True
    others = np.setdiff1d(np.flatnonzero(is_used), held_out)
    rows, numbers = np.r_[held_out, others], np.r_[numbers, np.full(len(others), _NEVER_HELD_OUT)]
    order = np.argsort(rows, kind="stable")
    columns = {"row": rows[order], "fold": numbers[order]}
    if ids is not None:
        columns[f"{id_name}_" if id_name in columns else id_name or "id"] = ids[rows[order]]
    if any(sum(map(len, vars(own).values())) < is_used.sum() for own in folds.values()):
        columns |= {f"train_{n}": np.isin(rows[order], np.r_[own.train, own.inner]) * 1 for n, own in folds.items()}
    write_csv(path, columns)

"""`init` and `sweep`, unedited, against the defaults of other libraries on the same five folds and columns.

TABLES names a folder with a CSV for each of `_TABLES`; docs/tables.md has their sources. ONLY picks some by name.
PEERS adds `realmlp` and `tabm`, which need pytabkit, and SEARCH=1 the search that `init` offers.
"""

import json
import os
import re
import resource
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.measuring import CLI, print_table, python

_TABLES = {  # the target, and how pandas reads the file
    "phoneme": ("6", {"header": None}),
    "abalone": ("9", {"header": None}),
    "insurance": ("charges", {}),
    "churn": ("Exited", {}),
    "bank": ("y", {"sep": ";"}),
    "titanic": ("Survived", {}),
    "winequality-white": ("quality", {"sep": ";"}),
    "sonar": ("61", {"header": None}),
    "horse-colic": ("24", {"header": None, "na_values": "?"}),
    "credit_data": ("Status", {}),
    "mlc_churn": ("churn", {}),
    "Computers": ("price", {}),
    "HMDA": ("deny", {}),
    "OJ": ("Purchase", {}),
}
_PEERS = {  # the module, the classes' common start, and the arguments
    "catboost": ("catboost", "CatBoost", {"verbose": False, "allow_writing_files": False, "thread_count": 1}),
    "lightgbm": ("lightgbm", "LGBM", {"verbose": -1, "n_jobs": 1}),
    "realmlp": ("pytabkit", "RealMLP_TD_", {"n_threads": 1}),
    "tabm": ("pytabkit", "TabM_D_", {"n_threads": 1}),
}


class _Result(NamedTuple):
    error: float
    cpu_seconds: float


def _timed(*arguments: object, cwd: Path) -> tuple[Any, float]:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    printed, _ = python(*arguments, cwd=cwd)
    return printed, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def _error(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Log loss of probabilities, or RMSE of values, over all rows."""
    if predicted.ndim == 1:
        return float(np.sqrt(np.mean((predicted - truth) ** 2)))
    return float(-np.log(predicted[np.arange(len(truth)), truth].clip(1e-15)).mean())


def _compare(name: str, scratch: Path) -> dict[str, _Result]:
    path, (target, options) = Path(os.environ["TABLES"], f"{name}.csv").absolute(), _TABLES[name]
    table = pd.read_csv(path, **options)
    table = table.rename(columns=lambda at: str(at + 1)) if "header" in options else table
    config = scratch / f"{name}.yaml"
    python(CLI, "init", path, "--target", target, "--output", config, "--json", cwd=scratch)
    _, seconds = _timed(CLI, "sweep", config, "--out", scratch / name, "--json", cwd=scratch)
    held_out = pd.read_csv(scratch / name / "trial-1/out-of-fold.csv")
    data = json.loads((scratch / name / "trial-1/config.json").read_text())["data"]
    is_of_classes = data["task"] == "classification"
    truth = held_out.target.map(data["classes"].index).to_numpy() if is_of_classes else held_out.target.to_numpy()
    ours = held_out.filter(like="probability_") if is_of_classes else held_out.prediction
    found = {"ours": _Result(_error(truth, ours.to_numpy()), seconds)}

    inputs = table.iloc[held_out.row][data["inputs"]].reset_index(drop=True)
    for column in data["categorical"]:
        inputs[column] = inputs[column].astype(str).fillna("").astype("category")
    pd.to_pickle((inputs, truth, held_out.fold.to_numpy(), is_of_classes), scratch / "given.pickle")
    for peer in ["catboost", "lightgbm", *os.environ.get("PEERS", "").split()]:
        found[peer] = _Result(*_timed("-m", __name__, peer, cwd=scratch))
    if "SEARCH" in os.environ:
        config.write_text(re.sub(r"(?m)^# (?=grid:|evaluation:|  )", "", config.read_text()))
        _, seconds = _timed(CLI, "sweep", config, "--out", scratch / f"{name}-search", "--json", cwd=scratch)
        assessed, _ = python(
            CLI, "assess", f"{name}-search", "--trial", "ensemble", "--baselines", "none", "--json", cwd=scratch
        )
        found["search and ensemble"] = _Result(assessed["score"]["value"], seconds)
    print(name, {side: tuple(own) for side, own in found.items()}, file=sys.stderr, flush=True)
    return found


def _cross_validate(peer: str) -> float:
    inputs, truth, folds, is_of_classes = pd.read_pickle("given.pickle")
    module, start, arguments = _PEERS[peer]
    kind = getattr(__import__(module), start + ("Classifier" if is_of_classes else "Regressor"))
    named = {"cat_features": list(inputs.select_dtypes("category"))} if peer == "catboost" else {}
    predicted = np.zeros((len(truth), truth.max() + 1) if is_of_classes else len(truth))
    for fold in np.unique(folds):
        own = folds == fold
        x = inputs.fillna(inputs[~own].median(numeric_only=True)) if module == "pytabkit" else inputs
        model = kind(**arguments, **named).fit(x[~own], truth[~own])
        if is_of_classes:
            predicted[np.ix_(own, model.classes_)] = model.predict_proba(x[own])
        else:
            predicted[own] = model.predict(x[own])
    return _error(truth, predicted)


def run(scratch: Path, repeats: int) -> None:
    """The errors do not vary, so each table runs once."""
    if "TABLES" not in os.environ:
        print("Left out, since TABLES is not set.")
        return
    names = os.environ.get("ONLY", "").split() or list(_TABLES)
    found = {name: _compare(name, scratch) for name in names}
    sides = list(found[names[0]])
    ratios = {name: [own[side].error / own["catboost"].error for side in sides] for name, own in found.items()}
    rows = [[name, *(f"{ratio:.3f}" for ratio in own)] for name, own in ratios.items()]
    rows.append(
        ["Geometric mean", *(f"{statistics.geometric_mean(own):.3f}" for own in zip(*ratios.values(), strict=True))]
    )
    rows.append(["CPU seconds", *(f"{sum(own[side].cpu_seconds for own in found.values()):.0f}" for side in sides)])
    print_table(["Error over CatBoost's", *sides], rows)


if __name__ == "__main__":
    print(_cross_validate(sys.argv[1]))

"""Coverage and calibration on fresh rows, beside MAPIE; and an ensemble's score and permutation tests on pure noise.

TABLES names a folder with churn.csv, abalone.csv and insurance.csv (docs/tables.md has their sources).
Without it, only the noise runs.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from scipy import stats
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

import parallel_trainer as pt
from benchmarks.measuring import print_table

_TABLES = {"churn": ("Exited", ["RowNumber"]), "abalone": ("8", []), "insurance": ("charges", [])}
_SEARCHES, _STUDIES, _PERMUTATIONS = 6, 30, 9


class _Given(RegressorMixin, BaseEstimator):
    """Its inputs are its predictions."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> "_Given":
        self.n_features_in_, self.classes_ = x.shape[1], np.arange(x.shape[1])
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x[:, 0]


class _GivenChances(ClassifierMixin, _Given):
    def predict(self, x: np.ndarray) -> np.ndarray:
        return x.argmax(axis=1)

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return x


def _fresh_rows(scratch: Path, name: str) -> list[str]:
    target, dropped = _TABLES[name]
    table = pd.read_csv(Path(os.environ["TABLES"], f"{name}.csv"), header=None if target.isdecimal() else 0)
    table = table.rename(columns=str).drop(columns=dropped).sample(frac=1, random_state=0)
    known, fresh = table[: len(table) * 6 // 10], table[len(table) * 6 // 10 :]
    truth, is_churn = fresh[target].to_numpy(), name == "churn"
    data = {"targets": target, "normalize": "standard"}
    weighted = {"loss": {"name": "cross_entropy", "args": {"weight": [1, 4]}}}
    config = (
        {"data": data, **weighted}
        if is_churn
        else {"data": data | {"task": "regression", "normalize_targets": "standard"}}
    )
    run = pt.sweep(config, model="mlp", data=known, out=scratch / name, progress=False)
    held_out, ours = pd.read_csv(run.run / "trial-1/out-of-fold.csv"), pt.predict(run, fresh, coverage=0.9)
    if not is_churn:
        seen = held_out[["prediction"]].to_numpy()
        peer = SplitConformalRegressor(_Given().fit(seen, truth), 0.9, prefit=True).conformalize(seen, held_out.target)
        ends = peer.predict_interval(ours.predictions[:, None])[1][..., 0]
        apart = np.abs(ends - np.column_stack([ours.low, ours.high])).max() / (ours.high - ours.low).mean()
        return [name, f"{((ours.low <= truth) & (truth <= ours.high)).mean():.1%}", f"{apart:.2%} of the width", ""]
    seen = held_out.filter(like="probability").to_numpy()
    peer = SplitConformalClassifier(_GivenChances().fit(seen, truth), 0.9, prefit=True).conformalize(
        seen, held_out.target
    )
    apart = (peer.predict_set(ours.probabilities)[1][..., 0] != ours.sets).any(axis=1).mean()
    means = [own.probabilities[:, 1].mean() for own in (ours, pt.predict(run, fresh, calibrate=True))]
    calibration = f"{means[0]:.3f}, calibrated {means[1]:.3f}, true {truth.mean():.3f}"
    return [name, f"{ours.sets[np.arange(len(truth)), truth].mean():.1%}", f"{apart:.2%} of the sets", calibration]


def _ensembles_on_noise(scratch: Path) -> list[str]:
    scores = []
    for seed in range(_SEARCHES):
        draw = np.random.default_rng(seed)
        space = {"optimizer.lr": {"log_uniform": [1e-3, 1e-1]}}
        config = {"search": {"trials": 24, "space": space}, "train": {"epochs": 5}, "metrics": ["roc_auc"]}
        data = draw.normal(size=(400, 8)), np.arange(400) % 2
        run = pt.sweep(config, model="mlp", data=data, out=scratch / f"noise-{seed}", progress=False)
        scores.append((run.ranking[0].mean, pt.assess(run, trial="ensemble", baselines=[]).score.value))
    return [f"{np.mean(own):.3f} ± {stats.sem(own):.3f}" for own in zip(*scores, strict=True)]


def _p_values_on_noise(scratch: Path) -> list[str]:
    """Subjects differ from each other, and their labels tell nothing."""
    found, subjects = [], np.arange(80) // 4
    for seed in range(_STUDIES):
        draw = np.random.default_rng(seed)
        x, path = draw.normal(size=(20, 4))[subjects] + draw.normal(size=(80, 4)), scratch / f"study-{seed}.npz"
        np.savez(path, x=x, y=subjects % 2, subject=subjects)
        config, fit = {"split": {"folds": 3}, "metrics": ["log_loss"]}, "sklearn.linear_model:LogisticRegression"
        run = pt.sweep(config, fit=fit, data=path, groups="subject", out=scratch / f"study-{seed}", progress=False)
        found.append(pt.assess(run, permutations=_PERMUTATIONS, baselines=[]).permutation_test.p)
    counts = np.bincount((np.rint(np.array(found) * (_PERMUTATIONS + 1)).astype(int) - 1) // 2, minlength=5)
    return [str(counts.tolist()), f"{np.mean(found):.2f}", f"{stats.chisquare(counts).pvalue:.2f}"]


def run(scratch: Path, repeats: int) -> None:
    if "TABLES" in os.environ:
        header = ["Table", "Covered, of a goal of 90%", "Differs from MAPIE by", "Mean probability"]
        print_table(header, [_fresh_rows(scratch, name) for name in _TABLES])
    print_table(["On noise, roc_auc of the winner", "Of the ensemble"], [_ensembles_on_noise(scratch)])
    print_table(
        ["p-values on noise, by fifths", "Mean (0.55 if uniform)", "Test of uniformity"], [_p_values_on_noise(scratch)]
    )

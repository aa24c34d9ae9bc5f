"""Seeds are one model, an ensemble is scored on folds that did not choose it, and the folds choose a final length."""

import statistics

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

from parallel_trainer.storage.results.ensemble import Chosen
from parallel_trainer.storage.run.folder import RunFolder
from tests.support.lab import blobs, read_h5, signal_after
from tests.support.slow import slow

STOPPING = {"early_stopping.patience": 2, "evaluation.report": "best", "train.epochs": 30, "optimizer.lr": 0.1}


def held_out(run, trial):
    return read_h5(run / f"trial-{trial}/out-of-fold.h5")


def predicted(lab, run, *flags):
    lab.command("predict", run, "new.npz", "--output", "new.h5", *flags)
    return read_h5(lab.path / "new.h5")["probabilities"]


def test_seeds_are_one_model_in_predict_test_and_the_out_of_fold_file(lab):
    new = {name: values[96:] for name, values in blobs(150).items()} | {"x": blobs(150)["x"][96:] + 0.01}
    np.savez(lab.path / "new.npz", **new)
    lab.config({"grid.seed": [1, 2], "metrics": ["log_loss"], "split.folds": 2})
    run = lab.sweep().run
    mean = predicted(lab, run)
    assert mean == pytest.approx((predicted(lab, run, "--trial", 1) + predicted(lab, run, "--trial", 2)) / 2, abs=1e-12)
    tested = lab.command("test", run, "--data", "new.npz", "--json").json["mean"]
    assert (tested["models"], tested["test_metrics"]["log_loss"]) == (4, pytest.approx(log_loss(new["y"], mean), 1e-5))
    both = (held_out(run, 1)["probabilities"] + held_out(run, 2)["probabilities"]) / 2
    assert pd.read_csv(run / "out-of-fold.csv").filter(like="probability").to_numpy() == pytest.approx(both, abs=1e-6)
    scored = lab.command("test", run, "--json").json["mean"]["metrics"]
    assert scored["log_loss"] == pytest.approx(log_loss(blobs()["y"], both), 1e-5)


def caruana(candidates, truth):
    taken, best = [], (np.inf, None)
    for _ in range(25):
        losses = [
            log_loss(truth, np.mean([candidates[at] for at in [*taken, new]], axis=0)) for new in range(len(candidates))
        ]
        taken.append(int(np.argmin(losses)))
        if min(losses) < best[0] - 1e-9:
            best = min(losses), np.bincount(taken, minlength=len(candidates)) / len(taken)
    return best[1]


def test_an_ensemble_is_the_greedy_choice_and_each_fold_is_scored_by_the_others_choice(lab):
    data = blobs() | {"x": blobs()["x"] + np.random.default_rng(1).normal(size=(96, 6)).astype(np.float32)}
    lab.data(**data)
    np.savez(lab.path / "new.npz", x=data["x"][:9] + 1)
    grid = {"optimizer.lr": [0.03, 0.3], "model.args.hidden": [[3], [16]]}
    lab.config({"grid": grid, "metrics": ["log_loss"], "split.folds": 2, "train.shard_size": 16})
    run, y = lab.sweep().run, data["y"]
    each = np.array([softmax(held_out(run, n)["outputs"].astype(float), axis=1) for n in (1, 2, 3, 4)])
    weights, members = caruana(each, y), Chosen(RunFolder(run), "ensemble").members
    assert len(members) > 1 and members == pytest.approx({n: w for n, w in enumerate(weights, 1) if w})
    expected = sum(weight * predicted(lab, run, "--trial", trial) for trial, weight in members.items())
    assert predicted(lab, run, "--trial", "ensemble") == pytest.approx(expected, abs=1e-12)
    folds, honest = held_out(run, 1)["folds"], np.zeros_like(each[0])
    for fold in (1, 2):
        honest[folds == fold] = np.tensordot(
            caruana(each[:, folds != fold], y[folds != fold]), each[:, folds == fold], 1
        )
    score = lab.command("assess", run, "--trial", "ensemble", "--baselines", "none", "--json").json["score"]
    assert (score["method"], score["value"]) == ("ensemble", pytest.approx(log_loss(y, honest), 1e-5))
    compared = lab.command("compare", run, "--trial", "best", "--trial", "ensemble", "--json").json
    assert compared["b"]["mean"] == pytest.approx(score["value"], 1e-5)
    assert "takes one" in lab.command("replay", run, "--trial", "ensemble", status=2).stderr
    finals = lab.train("--trial", "ensemble", "--fold", "all", out=run.name).json["folds"]
    assert sorted(fold["trial"] for fold in finals) == sorted(members)


def test_the_final_model_takes_every_row_for_the_median_of_the_folds_best_epochs(lab):
    lab.config(STOPPING)
    final = lab.train("--fold", "all", out="run")
    best = [fold["best_epoch"] for fold in lab.sweep(out="run").json["folds"]]
    assert final.fold["epochs"] == statistics.median(best) < 30 and not final.fold["optimistic"]
    lab.config({"train.epochs": final.fold["epochs"], "optimizer.lr": 0.1})
    assert lab.train("--fold", "all").fold["fingerprint"] == final.fold["fingerprint"]
    assert lab.command("replay", final.run, "--fold", "all", "--json").json["fingerprint"] == final.fold["fingerprint"]


@slow
def test_the_final_model_follows_folds_that_are_stopped_or_trained_further(lab):
    lab.config({"evaluation.report": "best", "train.epochs": 4})
    expected = lab.train("--fold", "all").fold
    lab.train("--fold", "all", out="run", threads=2, hook=signal_after(5), status=130)
    assert lab.train("--fold", "all", out="run", settings={"train.epochs": 2}).fold["epochs"] == 2 < expected["epochs"]
    assert lab.train("--fold", "all", out="run", threads=3).fold["fingerprint"] == expected["fingerprint"]

"""A bagged fold is the mean of members that share out its training rows to stop on, wherever it is used."""

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy.special import softmax
from sklearn.metrics import log_loss

import parallel_trainer as pt
from parallel_trainer.data.folds import FoldId
from parallel_trainer.storage.run.folder import RunFolder
from tests.support.lab import blobs, history_of, read_h5
from tests.support.slow import one_in, slow

BAG = {
    "split": {"folds": 2, "bag": 3},
    "early_stopping.patience": 1,
    "train": {"epochs": 8, "batch_size": 16},
    "optimizer.lr": 0.1,
    "metrics": ["log_loss"],
}
ROWS = np.arange(96)


def members(run, fold=1, trial=1):
    return sorted(run.glob(f"trial-{trial}/fold-{fold}-member-*"))


def weights(run):
    return [{name: own.tobytes() for name, own in load_file(at / "weights.safetensors").items()} for at in members(run)]


@pytest.mark.parametrize("kind", ["stratified", "group", "time_series"])
def test_members_share_out_the_training_rows(lab, kind):
    lab.data(**blobs(), group=ROWS // 4)
    lab.config(BAG | {"split.kind": kind, "train.epochs": 1} | ({"data.groups": "group"} if kind == "group" else {}))
    folds = RunFolder(lab.train().run).splits().folds
    whole, each = folds[FoldId(1)], [folds[FoldId(1, member=number)] for number in (1, 2, 3)]
    inner = np.concatenate([own.inner for own in each])
    assert len(set(inner)) == len(inner)
    for own in each:
        assert set(own.train) | set(own.inner) <= set(whole.train) and not set(own.train) & set(own.inner)
        if kind == "time_series":
            assert own.train.max() < own.inner.min()
        else:
            assert sorted(inner) == sorted([*own.train, *own.inner]) == whole.train.tolist()
            assert kind != "group" or not set(own.train // 4) & set(own.inner // 4)


def test_a_fold_is_the_mean_of_its_members_in_every_command(lab):
    lab.config(BAG)
    done, y = lab.sweep(threads=2), blobs()["y"]
    run, first = done.run, done.json["folds"][0]
    each = [read_h5(own / "predictions.h5") for own in members(run)]
    rows, mean = each[0]["rows"], np.mean([softmax(own["outputs"].astype(float), axis=1) for own in each], axis=0)
    assert len(each) == 3 and "Stacked: 6 of 6" in done.stderr
    assert first["metrics"]["log_loss"] == pytest.approx(log_loss(y[rows], mean), 1e-5)
    assert first["epochs"] == max(history_of(own)[-1]["epoch"] for own in members(run))
    assert read_h5(run / "trial-1/out-of-fold.h5")["probabilities"][rows] == pytest.approx(mean, abs=1e-6)
    assert pt.predict(run, blobs()["x"], fold=1).probabilities[rows] == pytest.approx(mean, abs=1e-6)
    assert pt.test(run).folds[0].metrics["log_loss"] == pytest.approx(first["metrics"]["log_loss"], 1e-6)
    alone = lab.train("--debug")
    assert (alone.fold["fingerprint"], alone.history) == (first["fingerprint"], history_of(run / "trial-1/fold-1"))
    assert lab.command("replay", run, "--threads", 1, "--json").json["fingerprint"] == done.json["fingerprint"]
    lab.command("report", run)


def test_held_out_rows_reach_no_member(lab):
    lab.config(BAG | {"split.kind": "kfold"})
    before, data = lab.train(), blobs()
    rows = before.predictions["rows"]
    data["x"][rows] *= -3
    data["y"][rows] = (data["y"][rows] + 1) % 3
    lab.data(**data)
    after = lab.train()
    assert weights(after.run) == weights(before.run) and after.fold["metrics"] != before.fold["metrics"]


def test_a_lost_member_alone_is_trained_again_and_others_are_reused(lab):
    lab.config(BAG)
    done = lab.sweep(out="runs/first")
    reused = lab.sweep(out="runs/second")
    assert not reused.trained and reused.json["fingerprint"] == done.json["fingerprint"]
    (members(done.run)[1] / "result.json").unlink()
    (done.run / "trial-1/fold-1/result.json").unlink()
    assert lab.sweep(out="runs/first").bits() == reused.bits()


@pytest.mark.parametrize(
    "settings",
    one_in(
        5,
        [
            {"grid": {"optimizer.lr": [0.001, 0.1, 0.3]}, "pruning": {"name": "halving", "factor": 2}},
            {"search": {"method": "tpe", "trials": 3, "wave": 2, "space": {"optimizer.lr": {"uniform": [0.01, 0.3]}}}},
            {"grid": {"optimizer.lr": [0.01, 0.1]}, "split.nested": 2},
            {"grid": {"seed": [1, 2]}, "split.test": 0.2},
            {"data.preprocess": "sklearn.decomposition:PCA"},
        ],
    ),
)
def test_searches_of_bags_have_one_result(lab, settings):
    lab.config(BAG | settings)
    done = lab.sweep()
    assert lab.sweep(threads=3).bits() == done.bits()
    assert lab.command("replay", done.run, "--threads", 2, "--json").json["fingerprint"] == done.json["fingerprint"]
    assert pt.predict(done.run, blobs()["x"], trial="best").probabilities.shape == (96, 3)


@slow
def test_a_bag_is_verified_and_gives_a_final_model_and_a_warm_start(lab):
    lab.config(BAG)
    lab.command("verify", "config.yaml")
    run = lab.sweep().run
    assert weights(lab.train(settings={"warm_start.path": str(run), "optimizer.lr": 0}).run) == weights(run)
    final = lab.train("--fold", "all")
    assert len(members(final.run, "all")) == 3
    assert pd.Series(pt.predict(final.run, blobs()["x"]).predictions == blobs()["y"]).mean() > 0.8


def test_what_cannot_be_bagged_is_refused(lab):
    lab.config(BAG)
    assert "Remove split.inner, or split.bag" in lab.refusal(settings={"split.inner": 0.2})
    assert "evaluation.outputs is false" in lab.refusal(settings={"evaluation.outputs": False, "metrics": []})
    assert "split.bag" in lab.refusal(settings={"split.bag": 60})

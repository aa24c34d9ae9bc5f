"""Weights, ids, inputs by keyword, and targets that are several, named or scaled."""

import csv
import json

import numpy as np
import pytest

from tests.support.lab import blobs, read_h5
from tests.support.sources import load

X, Y = blobs().values()
W, IDS = np.arange(96) % 4, np.array([f"p{row:03}" for row in range(96)])

TWO_HEADS = """
import torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
    def forward(self, *, shift, features):
        out = super().forward(features)
        return {"kind": out[:, :3], "size": out[:, 3] + shift}
def loss(output, target):
    kind = torch.nn.functional.cross_entropy(output["kind"], target["kind"], reduction="none")
    return {"kind": kind, "size": (output["size"] - target["size"]) ** 2}
"""


def test_weights_are_part_of_the_digest_and_ids_are_not(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y, w=W, v=W + 1, name=IDS)
    plain, named, weighted, other = (
        load(tmp_path / "a.npz", **keys).description
        for keys in ({}, {"id": "name"}, {"weights": "w"}, {"weights": "v"})
    )
    assert (plain.weights, plain.ids, named.ids.tolist()) == (None, None, IDS.tolist())
    assert weighted.weights.dtype == np.float64 and weighted.weights.tolist() == W.tolist()
    assert plain.digest == named.digest
    assert len({plain.digest, weighted.digest, other.digest}) == 3


@pytest.mark.parametrize(
    ("weights", "words"),
    [(W - 1, "is -1 in row 0"), (W * 0, "0 in every row"), (IDS, "holds text"), (np.where(W, W, np.nan), "NaN")],
)
def test_bad_weights_are_refused(lab, weights, words):
    lab.data(x=X, y=Y, w=weights)
    assert words in lab.refusal(settings={"data.weights": "w"})


def test_ids_reach_predictions_under_the_users_name(lab):
    lab.data(x=X, y=Y, patient=IDS)
    run = lab.sweep(settings={"data.id": "patient"}).run
    assert [line["patient"] for line in csv.DictReader((run / "trial-1/out-of-fold.csv").open())] == IDS.tolist()
    assert read_h5(run / "trial-1/out-of-fold.h5")["ids"].astype(str).tolist() == IDS.tolist()
    np.savez(lab.path / "new.npz", x=X[5:8], patient=IDS[5:8])
    np.savez(lab.path / "bare.npz", x=X[5:8])
    for name, heading, first in (("new", "patient", ["p005", "p006", "p007"]), ("bare", "row", ["0", "1", "2"])):
        lab.command("predict", run, f"{name}.npz", "--output", "out.csv")
        assert [line[0] for line in csv.reader((lab.path / "out.csv").open())] == [heading, *first]


def test_a_list_of_targets_is_one_matrix(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, a=X[:, 0] > 0, b=X[:, 1:3] > 0)
    targets = load(tmp_path / "a.npz", targets=["a", "b"]).description.targets
    assert targets.task == "multilabel"
    np.testing.assert_array_equal(targets.values, X[:, :3] > 0)


def test_mappings_give_keywords_and_a_dict_of_targets(lab):
    lab.data(x=X, s=X[:, 0], y=Y, z=X[:, 1])
    lab.write("net.py", TWO_HEADS)
    data = {"data.inputs": {"features": "x", "shift": "s"}, "data.targets": {"size": "z", "kind": "y"}}
    lab.config({**data, "model": "net.py:Net", "loss": "net.py:loss"})
    done = lab.check_promise(threads=(3,))
    rows = done.predictions["rows"]
    assert done.predictions["targets"]["kind"].tolist() == Y[rows].tolist()
    lab.command("predict", done.run, "data.npz", "--output", "out.h5")
    predicted = read_h5(lab.path / "out.h5")["predictions"]["size"]
    np.testing.assert_allclose(predicted[rows], done.predictions["outputs"]["size"], atol=1e-6)
    assert "a function of your own" in lab.refusal(settings={"loss": "mse"})


def test_scaled_targets_are_scored_in_the_users_units(lab):
    y = 1e6 + 1e3 * X[:, 0].astype(float)
    lab.data(x=X, y=y)
    lab.config({"data.normalize_targets": "standard", "train.epochs": 10})
    done = lab.check_promise(threads=(3,))
    rows, outputs = done.predictions["rows"], done.predictions["outputs"][:, 0]
    assert done.predictions["targets"].tolist() == y[rows].tolist()
    assert done.fold["metrics"]["rmse"] == pytest.approx(np.sqrt(np.mean((outputs - y[rows]) ** 2)))
    assert done.fold["metrics"]["rmse"] < y.std() / 2
    scaling = json.loads((done.folder / "preprocessing.json").read_text())["target_scaling"]
    assert scaling["mean"] == pytest.approx([np.delete(y, rows).mean()], rel=1e-12)
    lab.command("predict", done.run, "data.npz", "--output", "out.h5")
    np.testing.assert_allclose(read_h5(lab.path / "out.h5")["predictions"][rows], outputs, rtol=1e-8)


def test_a_run_that_keeps_no_outputs_still_lists_its_rows(lab):
    run = lab.sweep(settings={"evaluation.outputs": False}).run
    assert read_h5(run / "trial-1/out-of-fold.h5").keys() == {"rows", "folds"}

"""`diff` names the one thing that changed; `replay` needs only the folder and the data; `--expect` pins a result."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.lab import blobs, signal_after

NET = """from torch import nn
from sizes import WIDTH

def build():
    return nn.Sequential(nn.Linear(6, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, 3))
"""

LATE = """
def late():
    model = build()
    model.set_epoch = lambda epoch: setattr(model[2], "p", {} if epoch > 2 else 0.2)
    return model
"""


@pytest.fixture
def own(lab):
    lab.write("net.py", NET)
    lab.write("sizes.py", "WIDTH = 5\n")
    lab.config({"model": "net.py:build"})
    return lab


def changes(found):
    return {kind: found[kind] for kind in ("config", "data", "code", "platform") if found[kind]}


def test_equal_runs_have_no_difference(own):
    own.sweep(out="a")
    own.train("--fold", 2, out="b", threads=2)
    found = own.command("diff", "a", "b", "--json").json
    assert (changes(found), [(fold["fold"], fold["same"]) for fold in found["folds"]]) == ({}, [("2", True)])
    assert "both runs" in own.command("diff", "a", "b", "--fold", 1, status=2).stderr


def test_runs_that_differ_only_in_a_logged_value_are_not_said_to_part(own):
    own.train(out="a")
    own.train(out="b", settings={"metrics": ["f1"]})
    assert "the same weights and outputs, but other logged" in own.command("diff", "a", "b", status=1).stdout


@pytest.mark.parametrize("kind", ["config", "data", "code"])
def test_the_one_changed_thing_is_named(own, kind):
    first, data = own.train(out="a"), blobs()
    row = int(np.setdiff1d(np.arange(96), first.predictions["rows"])[7])
    data["x"][row, 3] += 1
    change, expected = {
        "config": (lambda: own.config({"model": "net.py:build", "optimizer.eps": 0.1}), "optimizer.eps: 1e-08 → 0.1"),
        "data": (lambda: own.data(**data), f"the data's values changed in the inputs: row {row}; column 3"),
        "code": (
            lambda: own.write("net.py", NET.replace("0.2", "0.3")),
            f"net.py:5\n- {NET.splitlines()[4]}\n+ {NET.splitlines()[4].replace('0.2', '0.3')}",
        ),
    }[kind]
    change()
    second = own.train(out="b")
    found = own.command("diff", "a", "b", "--json", status=1).json
    assert changes(found) == {kind: [expected]}
    (fold,) = found["folds"]
    assert fold["first_epoch"] == 1
    tensors = {tensor["name"]: tensor for tensor in fold["tensors"]}
    gap = np.abs(first.weights["0.weight"].astype(float) - second.weights["0.weight"])
    assert (tensors["0.weight"]["largest"], tensors["0.weight"]["differing"]) == (gap.max(), np.count_nonzero(gap))
    assert "1.num_batches_tracked" not in tensors
    assert expected.splitlines()[0] in own.command("diff", "a", "b", status=1).stdout


def test_diff_finds_a_late_parting_other_shapes_and_another_platform(own):
    for name, rate in (("a", 0.2), ("b", 0.5)):
        own.write("net.py", NET + LATE.format(rate))
        own.train(out=name, settings={"model": "net.py:late", "train.epochs": 4})
    assert own.command("diff", "a", "b", "--json", status=1).json["folds"][0]["first_epoch"] == 3
    own.write("sizes.py", "WIDTH = 4\n")
    own.train(out="c")
    record = json.loads((own.path / "c/run.json").read_text())
    own.write("c/run.json", json.dumps(record | {"platform": record["platform"] | {"torch": "9.9"}}))
    shown = own.command("diff", "b", "c", status=1).stdout
    for words in ("the initial weights differ", "shape (5, 6) → (4, 6)", "→ 9.9", "train.epochs: 4 → 2"):
        assert words in shown


def test_replay_needs_only_the_folder_and_the_data(own, tmp_path_factory):
    own.data(**blobs(seed=2))
    own.train("--fold", "all", out="earlier")
    own.data(**blobs())
    own.config({"model": "net.py:build", "grid": {"seed": [1, 2]}, "warm_start": {"path": "earlier", "fold": "all"}})
    swept, away = own.sweep("--folds", "1,2", out="run").json, tmp_path_factory.mktemp("away")
    for name in ("run", "data.npz"):
        shutil.move(own.path / name, away / name)
    shutil.rmtree(own.path / "earlier")
    for name in ("net.py", "sizes.py", "config.yaml"):
        (own.path / name).unlink()
    before = {path: path.stat().st_mtime_ns for path in away.rglob("*")}
    assert "--data" in own.command("replay", away / "run", status=2).stderr
    done = own.command("replay", away / "run", "--data", away / "data.npz", "--expect", swept["fingerprint"], "--json")
    assert "Running the code recorded in" in done.stderr
    assert [fold["fingerprint"] for fold in done.json["folds"]] == [fold["fingerprint"] for fold in swept["folds"]]
    assert {path: path.stat().st_mtime_ns for path in away.rglob("*")} == before
    own.data(**blobs(seed=1))
    assert "not those" in own.command("replay", away / "run", status=2).stderr


@pytest.mark.parametrize(
    "edited", ["history.jsonl", "result.json", "../../summary.json", "weights.safetensors", "../../code/net.py"]
)
def test_replay_notices_an_edited_record(own, edited):
    trained = own.train(out="run")
    path = trained.folder / edited
    if edited == "weights.safetensors":
        save_file({name: np.zeros_like(value) for name, value in load_file(path).items()}, path)
    elif edited.endswith(".py"):
        path.write_text(NET.replace("0.2", "0.3"))
    else:
        path.write_text(path.read_text().replace(trained.fold["fingerprint"], "0" * 64))
    shown = own.command("replay", "run", status=1).stdout
    words = {".jsonl": "epoch 2: fingerprint", ".json": f"{path.name}: fingerprint"}
    assert words.get(path.suffix, "weights.safetensors") in shown


def test_replay_refuses_a_run_with_nothing_finished(lab):
    lab.train(out="run", hook=signal_after(3), status=130)
    assert "no finished fold" in lab.command("replay", "run", status=2).stderr


def test_expect_fails_on_any_other_fingerprint(lab):
    one, all_folds = lab.train(out="run").json["fingerprint"], lab.sweep(out="run").json["fingerprint"]
    assert lab.train("--expect", one[:12].upper(), threads=2).json["as_expected"]
    assert lab.sweep("--expect", all_folds, out="run").json["as_expected"]
    wrong = lab.sweep("--expect", one, out="run", status=1)
    assert (wrong.json["as_expected"], f"but got {all_folds}" in wrong.stderr) == (False, True)
    assert "Expected" in lab.command("replay", "run", "--fold", 1, "--expect", all_folds, status=1).stdout
    assert "first 8" in lab.refusal("--expect", "")

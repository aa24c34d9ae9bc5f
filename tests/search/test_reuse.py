"""A fold that another run has trained is not trained again, and one that it has not is never taken for it."""

import json
import shutil
import signal

import numpy as np
import pytest
from sklearn.metrics import f1_score

from parallel_trainer.storage.fold import copies as fold_copy
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from tests.support.faults import on_call
from tests.support.lab import blobs, crash, history_of, part, read_h5, signal_after

NET = '''
from torch import nn
from sizes import WIDTH

def build():
    """A small network."""
    return nn.Sequential(nn.Linear(6, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, 3))
'''
SPREAD = "def spread(outputs, targets):\n    return outputs.std()\n"
SEARCH = {"trials": 10, "space": {"optimizer.lr": {"log_uniform": [1e-3, 1e-1]}}}


@pytest.fixture
def lab(lab):
    lab.write("net.py", NET)
    lab.write("sizes.py", "WIDTH = 5\n")
    lab.config({"model": "net.py:build", "split.folds": 2, "train.shard_size": 16})
    return lab


def edit(lab, name, old, new):
    text = (lab.path / name).read_text()
    assert old in text
    lab.write(name, text.replace(old, new))


def origins(done):
    return [fold["reused_from"] for fold in done.json["folds"]]


def like_a_fresh_run(lab, settings=None):
    done = lab.sweep(out=None, settings=settings)
    assert done.bits() == lab.sweep(settings=settings).bits()
    return done


@pytest.mark.parametrize(
    ("before", "after", "new_trials"),
    [
        ({"grid": {"optimizer.lr": [0.01, 0.03]}}, {"grid": {"optimizer.lr": [0.003, 0.01, 0.03]}}, [1]),
        ({"grid": {"seed": [1, 2]}}, {"grid": {"seed": [1, 2, 3]}}, [3]),
        ({"search": SEARCH}, {"search": SEARCH | {"trials": 20}}, range(11, 21)),
        ({}, {"grid": {"model": ["net.py:build", part("models:plain")]}}, [2]),
    ],
    ids=["a grid value", "a seed", "more draws", "another model"],
)
def test_only_the_new_trials_are_trained(lab, before, after, new_trials):
    first = lab.sweep(out=None, settings=before)
    done = like_a_fresh_run(lab, after)
    assert done.trained == {(trial, fold) for trial in new_trials for fold in "12"}
    assert origins(done) == [None if fold["trial"] in new_trials else first.json["run"] for fold in done.json["folds"]]
    assert f"Reusing {len(first.json['folds'])} finished folds from {first.json['run']}" in done.stderr


def test_comments_and_layout_do_not_count_but_a_line_of_code_and_a_data_value_do(lab):
    first = lab.sweep(out=None)
    edit(lab, "net.py", "A small network.", "A network.")
    edit(lab, "net.py", "nn.Dropout(0.2), ", "\n        nn.Dropout(.20),  # a fifth\n")
    again = like_a_fresh_run(lab)
    assert again.run == first.run and "2 of 2 folds already finished" in again.stderr
    scored = like_a_fresh_run(lab, {"evaluation.rank_by": "loss"})
    assert scored.run != first.run and not scored.trained

    edit(lab, "sizes.py", "5", "6")
    assert origins(lab.sweep(out=None)) == [None, None]
    data = blobs()
    data["x"][7, 2] += 1e-3
    lab.data(**data)
    assert origins(lab.sweep(out=None)) == [None, None]


def test_a_new_metric_is_scored_from_the_saved_models(lab):
    lab.config({"model": part("models:Stateful"), "split": {"folds": 2, "test": 0.25}, "evaluation.report": "best"})
    lab.sweep(out=None)
    lab.write("scores.py", SPREAD)
    settings = {"metrics": ["f1", "scores.py:spread"]}
    done, fresh = lab.sweep(out=None, settings=settings), lab.sweep(settings=settings)
    assert not done.trained
    assert (done.json["fingerprint"], done.json["trials"]) == (fresh.json["fingerprint"], fresh.json["trials"])
    saved = read_h5(done.run / "trial-1/fold-1/predictions.h5")
    expected = f1_score(saved["targets"], saved["outputs"].argmax(1), average="macro")
    assert done.json["folds"][0]["metrics"]["f1"] == pytest.approx(expected)
    for line in history_of(done.run / "trial-1/fold-1"):
        assert line["absent"] == ["f1", "spread"]
        assert line["validation"] == {"loss": line["validation"]["loss"], "f1": None, "spread": None}
    lab.command("diff", done.run, fresh.run)
    lab.command("replay", done.run, "--threads", 1)

    edit(lab, "scores.py", "std()", "var()")
    longer = lab.sweep("--epochs", 3, out=None, settings=settings)
    assert longer.json["fingerprint"] == lab.sweep("--epochs", 3, settings=settings).json["fingerprint"]
    assert [line.get("absent") for line in history_of(longer.run / "trial-1/fold-1")][1:] == [["f1", "spread"], None]


def test_a_metric_that_steers_counts_with_its_code(lab):
    lab.write("scores.py", SPREAD)
    metrics = [{"name": "scores.py:spread", "better": "lower"}]
    steering = {"metrics": metrics, "evaluation.monitor": "spread", "evaluation.report": "best"}
    lab.sweep(out=None, settings=steering | {"evaluation.monitor": "loss"})
    assert origins(lab.sweep(out=None, settings=steering)) == [None, None]
    edit(lab, "scores.py", "outputs.std()", "-outputs.std()")
    assert origins(lab.sweep(out=None, settings=steering)) == [None, None]


@pytest.mark.parametrize(
    "effect", ["import torch\ntorch.set_flush_denormal(True)", "import sizes\nx = vars(sizes).clear"]
)
def test_a_file_that_may_do_more_than_define_counts_for_every_part(lab, effect):
    lab.sweep(out=None)
    lab.write("scores.py", f"{effect}\n{SPREAD}")
    assert origins(lab.sweep(out=None, settings={"metrics": ["scores.py:spread"]})) == [None, None]


def test_two_files_of_one_name_are_told_apart(lab):
    for folder, rate in (("a", "0.2"), ("b", "0.5")):
        (lab.path / folder).mkdir()
        lab.write(f"{folder}/net.py", NET.replace("from sizes import WIDTH", "WIDTH = 5").replace("0.2", rate))
    lab.sweep(out=None, settings={"grid": {"model": ["a/net.py:build", "b/net.py:build"]}})
    like_a_fresh_run(lab, {"grid": {"model": ["b/net.py:build", "a/net.py:build"], "seed": [1, 2]}})


def test_a_file_that_is_first_imported_in_training_counts_and_is_copied(lab):
    lab.write("late.py", "SCALE = 2\n")
    late = "    def set_epoch(self, epoch):\n        self.scale = __import__('late').SCALE if epoch > 1 else 1\n"
    forward = "    def forward(self, x):\n        return super().forward(x) * (self.scale if self.training else 1)\n"
    lab.write("net.py", f"import torch\nclass Net(torch.nn.Linear):\n{late}{forward}")
    lab.config({"model": {"name": "net.py:Net", "args": {"in_features": 6, "out_features": 3}}, "split.folds": 2})
    lab.sweep(out=None)
    done = lab.sweep(out=None, settings={"metrics": ["f1"]})
    assert not done.trained and (done.run / "code/late.py").exists()
    lab.write("late.py", "SCALE = 3\n")
    assert origins(lab.sweep(out=None, settings={"metrics": ["log_loss"]})) == [None, None]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"platform": {"cpu": "another"}}, "its platform is another"),
        ({"platform_changes": [{}]}, "its platform changed on the way"),
        ({"platform": {"numerics": "1"}}, "its platform is another"),
        ({"packages": {"scikit_learn": "1", "h5py": "0.1"}}, "packages have changed (h5py: 0.1"),
        ({"format": 99}, "it cannot be read"),
    ],
    ids=str,
)
def test_a_run_from_other_surroundings_is_not_used(lab, change, reason):
    lab.write("sizes.py", "import h5py\nWIDTH = 5\n")
    record = (first := lab.train(out="first")).run / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    done = lab.train("--reuse", "first")
    assert f"Nothing is reused from first: {reason}" in done.stderr
    assert done.bits() == first.bits() and origins(done) == [None]


def test_a_checkpoint_is_taken_up_and_each_folder_stands_alone(lab):
    lab.sweep(out=None, hook=signal_after(8), status=130, settings={"train.metrics": True})
    (first,) = (lab.path / "runs").glob("config-*")
    edit(lab, "config.yaml", "evaluation:", "evaluation:\n  rank_by: loss")
    done = like_a_fresh_run(lab, {"train.metrics": True})
    assert "Reusing 1 finished fold and 1 checkpoint" in done.stderr and "fold-2 after 2 of 6 steps" in done.stderr
    for file in first.rglob("*.safetensors"):
        file.write_bytes(b"spoilt")
    assert lab.sweep(out=None, settings={"train.metrics": True}).bits() == done.bits()
    shutil.rmtree(first)
    like_a_fresh_run(lab, {"train.metrics": True, "train.epochs": 3})


def test_a_check_stays_a_check(lab):
    first = lab.sweep(out=None)
    edit(lab, "net.py", "def build", "# A comment.\ndef build")
    assert origins(lab.sweep(out="runs/named")) == [None, None]
    assert origins(lab.sweep("--reuse", first.json["run"])) == [first.json["run"]] * 2
    lab.sweep("--fresh", out=None, hook=signal_after(1), status=130)
    assert origins(lab.sweep(out=None)) == [None, None]  # it goes on in the fresh folder
    assert "--fresh" in lab.refusal("--fresh", "--reuse", "runs")
    assert "not a folder" in lab.refusal("--reuse", "nowhere")


def test_what_the_key_cannot_see_is_caught_by_the_fingerprints(lab):
    np.zeros(3, np.float32).tofile(lab.path / "bias.bin")  # which torch opens in C++
    bias = "0 if self.training else torch.from_file('bias.bin', size=3)"  # and which no gradient shows
    forward = f"    def forward(self, x):\n        return super().forward(x) + ({bias})\n"
    lab.write("net.py", f"import numpy, torch\nclass Net(torch.nn.Linear):\n{forward}")
    lab.config({"model": {"name": "net.py:Net", "args": {"in_features": 6, "out_features": 3}}, "split.folds": 2})
    lab.sweep(out=None)
    np.arange(3, dtype=np.float32).tofile(lab.path / "bias.bin")
    done = like_a_fresh_run(lab, {"metrics": ["f1"]})
    assert "do not give their recorded results here" in done.stderr and origins(done) == [None, None]


@pytest.mark.parametrize(
    "settings", [{"loss": "own.py:loss"}, {"evaluation": {"monitor": "score", "report": "best"}}], ids=str
)
def test_nothing_is_reused_once_a_file_that_the_loss_or_a_steering_metric_reads_has_changed(lab, settings):
    loss = "def loss(z, y):\n    return torch.nn.functional.cross_entropy(z, y) * float(open('scale.txt').read())\n"
    lab.write("own.py", f"import torch\n{loss}def score(z, y):\n    return loss(z, y)\n")
    if "evaluation" in settings:
        settings = settings | {"metrics": [{"name": "own.py:score", "better": "lower"}]}
    lab.write("scale.txt", "1")
    lab.train(out="first", settings=settings)
    lab.write("scale.txt", "-1")
    done = lab.train("--reuse", "first", settings=settings)
    assert (
        "scale.txt, which the code reads, changed" in done.stderr and done.bits() == lab.train(settings=settings).bits()
    )


def test_damaged_files_are_not_taken(lab):
    first = lab.sweep(out="first")
    (first.run / "trial-1/fold-1/weights.safetensors").write_bytes(b"")
    for file in Checkpoints(first.run / "trial-1/fold-2").files():
        file.write_bytes(file.read_bytes()[:-9])
    before = {path: path.read_bytes() for path in first.run.rglob("*") if path.is_file()}
    done = lab.sweep("--reuse", "first")
    assert done.json["fingerprint"] == first.json["fingerprint"] and not done.trained
    assert before == {path: path.read_bytes() for path in first.run.rglob("*") if path.is_file()}


@pytest.mark.parametrize("call", [(fold_copy, "write_json", 1), (Checkpoints, "save", 2)], ids=lambda call: call[1])
def test_a_kill_while_folds_are_copied_changes_nothing(lab, call):
    first = lab.sweep(out="first")
    lab.sweep("--reuse", "first", out="second", hook=on_call(*call, crash), status=-signal.SIGKILL)
    done = lab.sweep("--reuse", "first", out="second", threads=2)
    assert done.bits() == first.bits() and not done.trained


def test_test_takes_any_metrics(lab):
    run = lab.sweep().run
    lab.write("scores.py", SPREAD)
    metrics = ["f1", "scores.py:spread"]
    tested = lab.command("test", run, "--json", "--set", f"metrics={json.dumps(metrics)}")
    assert tested.json["trials"] == lab.sweep(settings={"metrics": metrics}).json["trials"]
    assert "does not apply to classification" in lab.command("test", run, "--set", "metrics=rmse", status=2).stderr

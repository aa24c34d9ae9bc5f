"""`test`, `predict` and `export`."""

import csv
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import softmax

from parallel_trainer.inference import export
from tests.support.lab import PARTS, blobs, part, read_h5
from tests.support.slow import slow

X, Y = blobs().values()
LABELS = np.array(["ant", "bee", "cow"])


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("threads", [1, 3])
def test_test_gives_the_metrics_and_fingerprints_of_training_and_writes_nothing(lab, threads):
    settings = {
        "model": part("models:Noisy"),
        "split.test": 0.2,
        "data.normalize": "standard",
        "evaluation.report": "best",
    }
    trained = lab.sweep(settings=settings)
    before = files_in(trained.run)
    tested = lab.command("test", trained.run, "--threads", threads, "--json").json
    for key in ("fingerprint", "metrics", "test_metrics"):
        assert [fold[key] for fold in tested["folds"]] == [fold[key] for fold in trained.json["folds"]]
    assert files_in(trained.run) == before


def test_test_scores_a_snapshot_or_the_best_epoch(lab):
    trained = lab.train(settings={"train.epochs": 9, "optimizer.lr": 0.3, "checkpoint.snapshot_every": 4})
    assert trained.fold["best_epoch"] < 9
    for epoch, number in ((4, 4), ("best", trained.fold["best_epoch"])):
        fold, line = lab.command("test", trained.run, "--epoch", epoch, "--json").fold, trained.history[number - 1]
        assert (fold["metrics"], fold["fingerprint"]) == (line["validation"], line["fingerprint"])
    assert "snapshot_every" in lab.command("test", trained.run, "--epoch", 10, status=2).stderr


def test_test_follows_moved_data_refuses_changed_data_and_scores_other_data(lab):
    trained = lab.train()
    (lab.path / "data.npz").rename(lab.path / "moved.npz")
    assert "--set data.path" in lab.command("test", trained.run, status=2).stderr
    assert (
        lab.command("test", trained.run, "--set", "data.path=moved.npz", "--json").fold["metrics"]
        == trained.fold["metrics"]
    )
    rows = trained.predictions["rows"]
    lab.data(x=X[rows], y=Y[rows])
    assert "not those" in lab.command("test", trained.run, status=2).stderr
    assert (
        lab.command("test", trained.run, "--data", "data.npz", "--json").fold["test_metrics"] == trained.fold["metrics"]
    )


def test_the_recorded_code_is_used_once_the_original_has_changed(lab):
    shutil.copy(PARTS / "models.py", lab.path / "nets.py")
    trained = lab.train(settings={"model": "nets.py:plain"})
    lab.write("nets.py", "raise SystemExit")
    assert lab.command("test", trained.run, "--json").fold["fingerprint"] == trained.fold["fingerprint"]
    assert not list(trained.run.rglob("*.pyc"))


def test_predict_averages_the_folds_each_with_its_own_preprocessing(lab):
    lab.data(x=X, y=LABELS[Y])
    trained = lab.sweep(settings={"data.normalize": "standard", "model.args": {"hidden": []}})
    (lab.path / "data.npz").unlink()
    new = blobs(50, seed=1)["x"]
    np.savez(lab.path / "new.npz", x=new)
    expected = []
    for number, sides in enumerate(list(read_h5(trained.run / "splits.h5").values())[:3], 1):
        weights, seen = load_file(trained.run / f"trial-1/fold-{number}/weights.safetensors"), X[sides["train"]]
        expected.append(softmax((new - seen.mean(0)) / seen.std(0) @ weights["0.weight"].T + weights["0.bias"], axis=1))

    for name, more in (("one.h5", ["--threads", 1]), ("three.h5", ["--threads", 3]), ("fold.csv", ["--fold", 2])):
        lab.command("predict", trained.run, "new.npz", "--output", name, *more)
    assert (lab.path / "one.h5").read_bytes() == (lab.path / "three.h5").read_bytes()
    np.testing.assert_allclose(read_h5(lab.path / "one.h5")["probabilities"], np.mean(expected, axis=0), atol=1e-6)
    with (lab.path / "fold.csv").open() as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == LABELS[expected[1].argmax(1)].tolist()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["predict", "run", "narrow.npz", "--output", "p.csv"], "shapes [(2,)]"),
        (["predict", "run", "data.npz", "--output", "p.txt"], "ends in .csv"),
        (["predict", "run", "same.h5", "--output", "same.h5"], "would be lost"),
        (["predict", "run", "data.npz", "--output", "p.csv", "--fold", 2], "not finished fold 2"),
        (["test", "run", "--set", "seed=2"], "would change the run"),
        (["test", "."], "not a run folder"),
        (["export", "run", "--output", "run"], "not an empty folder"),
    ],
)
def test_bad_input(lab, arguments, words):
    lab.train(out="run")
    np.savez(lab.path / "narrow.npz", x=X[:, :2])
    assert words in lab.command(*arguments, status=2).stderr


TOKENS = {"x": np.arange(96 * 5).reshape(96, 5) % 7, "y": np.arange(96) % 7}
EXPORTS = {
    "mlp": ({"x": X, "y": LABELS[Y]}, {"data.normalize": "standard", "model.args.activation": "gelu"}),
    "one_output": ({"x": X, "y": Y == 0}, {"loss": "binary_cross_entropy", "train.precision": "float64"}),
    "regression": ({"x": X[:, 0], "y": X[:, 1]}, {}),
    "cnn": (blobs(shape=(5, 5, 3)), {"model": "cnn", "data.normalize": "standard"}),
    "resnet": (blobs(shape=(2, 9)), {"model": {"name": "resnet", "args": {"channels": [4, 8], "blocks": 2}}}),
    "tied": (TOKENS, {"model": {"name": part("models:Tokens"), "args": {"tied": True}}}),
    "sparse": (TOKENS, {"model": {"name": part("models:Tokens"), "args": {"sparse": True}}}),
    "lazy": ({"x": X, "y": Y}, {"model": part("models:lazy")}),
    "field": ({"x": X, "y": X[:, :3] > 0}, {"model": {"name": part("models:Named"), "output": "logits"}}),
}
PLAIN_PYTORCH = """
import json, runpy, sys
import numpy as np
for package in ("parallel_trainer", "pydantic", "pandas", "h5py", "xxhash", "PIL", "sklearn", "scipy", "ruamel"):
    sys.modules[package] = None
answers = {}
for name in sys.argv[1:]:
    predictions, probabilities = runpy.run_path(f"{name}/load.py")["predict"](np.load(f"{name}.npz")["x"])
    answers[name] = predictions.tolist(), None if probabilities is None else probabilities.tolist()
    sys.modules.pop("exported_model", None)
print(json.dumps(answers))
"""


@slow
def test_exported_models_predict_alike_without_this_package(lab):
    def without_proof():
        """It would start an interpreter for each export. One checks them all below."""
        export.prove = lambda *arguments: None

    for name, (data, settings) in EXPORTS.items():
        np.savez(lab.path / f"{name}.npz", **data)
        run = lab.sweep("--folds", "1-2", settings={"data.path": f"{name}.npz", "model.name": "mlp", **settings}).run
        lab.command("export", run, "--output", name, hook=without_proof)
        lab.command("predict", run, f"{name}.npz", "--output", f"{name}.h5")
        shutil.rmtree(run)
    for name, (predictions, probabilities) in json.loads(lab.python("-c", PLAIN_PYTORCH, *EXPORTS).stdout).items():
        ours = read_h5(lab.path / f"{name}.h5")
        if probabilities is None:
            np.testing.assert_allclose(predictions, ours["predictions"], atol=1e-5)
        else:
            np.testing.assert_allclose(probabilities, ours["probabilities"], atol=1e-5, err_msg=name)
            assert np.array(predictions).astype(str).tolist() == ours["predictions"].astype(str).tolist()

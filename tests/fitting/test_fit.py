"""A fold that is the user's function gives what a plain loop would, keeps the promise, and fails alone."""

import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import parallel_trainer as pt
from parallel_trainer.data.folds import FoldId
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.seeds import Purpose, entropy
from tests.support.lab import blobs, read_h5
from tests.support.parts import fits

DATA = blobs()


def seed_of(fold):
    return entropy(1, Purpose.FIT, fold, 0) % 2**31


def training_rows(done, fold=1):
    return RunFolder.open(done.run).splits().folds[FoldId(fold)].train


def test_its_predictions_are_those_of_a_plain_loop_on_any_workers_and_after_a_kill(lab):
    lab.fit("plain")
    done = lab.train("--fold", 2)
    rows, held_out = training_rows(done, 2), done.predictions["rows"]
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(seed_of(2))
    predict = fits.plain(SimpleNamespace(train=SimpleNamespace(inputs=DATA["x"][rows], targets=DATA["y"][rows])))
    np.testing.assert_array_equal(done.predictions["outputs"], expected := predict(DATA["x"][held_out]))
    assert done.fold["metrics"]["loss"] == pytest.approx(log_loss(DATA["y"][held_out], expected), rel=1e-6)
    whole = lab.sweep(out="run")
    assert whole.json["folds"][1]["fingerprint"] == done.fold["fingerprint"]
    lab.write("kill-plain", "")
    killed = lab.sweep(threads=3)
    assert "SIGKILL" in killed.stderr and killed.bits() == whole.bits()
    assert "3 of 3 folds already finished" in lab.sweep(out="run").stderr


def test_a_global_cannot_make_a_result_follow_the_workers(lab):
    lab.fit("counting")
    assert lab.sweep().bits() == lab.sweep(threads=3).bits()


FAULTS = {
    "raises": "ValueError: my own mistake",
    "hangs": "made no progress for 1 s",
    "one row": "one prediction for each row",
    "crashes": "was killed by SIGKILL",
    "labels": "a column for each of fold.classes",
    "exits": "sys.exit(3)",
    "shares a file": 'fold.dir / "best.pt"',
    "logits": "set fit.returns to logits",
    "NaN": "NaN or infinity for row",
    "ignores its rows": "never looked at fold.train",
    "nothing": "fit returned nothing",
}


def test_a_fault_fails_its_own_fold_and_the_others_go_on(lab):
    lab.fit("faulty", {"grid": {"fit.args.fault": list(FAULTS)}, "workers.timeout_seconds": 1})
    folds = lab.sweep("--folds", "1-2", threads=2, status=1).json["folds"]
    assert [fold["status"] for fold in folds] == ["finished", "failed"] * len(FAULTS)
    for fold, words in zip(folds[1::2], FAULTS.values(), strict=True):
        assert words in fold["error"]


def test_prints_are_shown_by_line_and_kept_and_leave_the_json_alone(lab):
    lab.fit("chatty")
    done = lab.sweep()
    assert "fold 2 | hello\nfold 2 | 100%\n" in done.stderr and "10%\r" not in done.stderr
    assert (done.run / "trial-1/fold-2/output.log").read_text().startswith("hello\n")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer.lr": 0.1, "train.epochs": 20}, "optimizer.lr, train.epochs have no effect beside fit"),
        ({"model": "mlp"}, "model has no effect"),
        ({"data.normalize": "standard"}, "data.normalize has no effect"),
        ({"fit.args.rate": 1}, 'has no argument "rate"'),
        ({"fit": "sklearn.svm:LinearSVC"}, "CalibratedClassifierCV"),
        ({"fit": {"name": "sklearn.naive_bayes:GaussianNB", "args": {"depth": 1}}}, "does not take its arguments"),
    ],
)
def test_what_cannot_work_is_refused_before_training(lab, settings, words):
    lab.fit("plain", settings)
    assert words in lab.refusal(out="run") and not (lab.path / "run").exists()


def test_an_estimator_is_seeded_and_weighted_and_gets_the_users_labels(lab):
    labels, weights = np.array(["c", "a", "b"])[DATA["y"]], np.arange(96) % 4 + 1.0
    lab.data(x=DATA["x"], y=labels, w=weights)
    arguments = {"n_estimators": 3, "class_weight": {"a": 2, "b": 1, "c": 1}}
    lab.fit("sklearn.ensemble:RandomForestClassifier", {"data.weights": "w"}, **arguments)
    done = lab.train()
    rows = training_rows(done)
    forest = RandomForestClassifier(**arguments, random_state=seed_of(1)).fit(
        DATA["x"][rows], labels[rows], weights[rows]
    )
    np.testing.assert_array_equal(
        done.predictions["outputs"], forest.predict_proba(DATA["x"][done.predictions["rows"]])
    )


SEEING = """
import json, numpy as np
def fit(fold):
    train, valid = fold.train.split(0.3)
    seen = {"rows": fold.train.rows.tolist(), "train": train.rows.tolist(), "valid": valid.rows.tolist()}
    seen |= {"kinds": train.inputs.dtypes.map(lambda own: own.kind).to_dict(), "target": train.targets.iloc[0]}
    (fold.dir / "seen.json").write_text(json.dumps(seen | {"amounts": train.inputs["amount"].tolist()}))
    return lambda table: (table["note"].str.len() + table["amount"]).to_numpy() % 2 / 2
"""


def table(rows=60):
    numbers = np.arange(rows)
    columns = {
        "amount": numbers,
        "note": [f"free text {n}" for n in numbers],
        "share": np.where(numbers % 5, 0.5, None),
    }
    return pd.DataFrame(columns | {"who": numbers // 3, "sick": np.where(numbers % 2, "yes", "no")})


@pytest.mark.parametrize("settings", [{"data.groups": "who"}, {"split.kind": "time_series"}], ids=["groups", "time"])
def test_it_gets_a_table_as_it_is_and_no_other_rows_and_its_split_is_like_the_folds(lab, settings):
    table().to_csv(lab.path / "t.csv", index=False)
    lab.write("seeing.py", SEEING)
    lab.fit("seeing.py:fit", {"data": {"path": "t.csv", "targets": "sick"}, "split.test": 0.2} | settings)
    done = lab.train("--fold", 3)
    seen = json.loads((done.folder / "files/seen.json").read_text())
    assert seen["rows"] == training_rows(done, 3).tolist() == sorted(seen["train"] + seen["valid"])
    assert seen["amounts"] == seen["train"] and seen["target"] in ("yes", "no")
    assert {"amount": "i", "note": "O", "share": "f"}.items() <= seen["kinds"].items() and "sick" not in seen["kinds"]
    if "data.groups" in settings:
        assert not {row // 3 for row in seen["train"]} & {row // 3 for row in seen["valid"]}
    else:
        assert max(seen["train"]) < min(seen["valid"])


def test_one_column_is_refused_where_it_may_be_either_class(lab):
    table().assign(sick=["healthy", "disease"] * 30).to_csv(lab.path / "t.csv", index=False)
    lab.write("seeing.py", SEEING)
    lab.fit("seeing.py:fit", {"data": {"path": "t.csv", "targets": "sick"}})
    assert "either class" in lab.refusal()


def test_columns_and_rows_go_by_their_labels(lab, forked_api):
    frame = pd.DataFrame(DATA["x"], index=np.arange(96)[::-1] * 2).add_prefix("x")
    labels = pd.Series(np.array(["1", "2", "10"])[DATA["y"]], index=frame.index)

    def fit(fold, gives):
        model = LogisticRegression().fit(fold.train.inputs, fold.train.targets)
        return {
            "the estimator": model,
            "its decisions": model.predict,
            "an array": lambda new: model.predict_proba(new),
            "a table": lambda new: pd.DataFrame(model.predict_proba(new), new.index, model.classes_).iloc[::-1, ::-1],
        }[gives]

    config = {"grid": {"fit.args.gives": ["the estimator", "its decisions", "an array", "a table"]}}
    folds = pt.sweep(config, fit=fit, data=(frame, labels), folds=[1], out=lab.path / "run", threads=1).folds
    assert len({fold.fingerprint for fold in folds}) == 1 and folds[0].metrics["accuracy"] > 0.7


@pytest.mark.parametrize("last", ["Identity", "Sigmoid"])
def test_a_modules_small_outputs_are_read_by_its_last_layer(lab, last):
    lab.data(**blobs(classes=2))
    lab.write(
        "small.py",
        "from torch import nn\n"
        "def fit(fold):\n"
        "    layer = nn.Linear(6, 1)\n"
        "    layer.weight.data[:], layer.bias.data[:] = 0, 0.25\n"
        f"    return nn.Sequential(layer, nn.{last}())\n",
    )
    lab.fit("small.py:fit", {"train.strict": False})
    np.testing.assert_allclose(lab.train().predictions["outputs"][:, -1], 1 / (1 + np.exp(-0.25)), rtol=1e-6)


@pytest.mark.parametrize("trainer", ["fit", "model"])
def test_a_test_set_without_targets_gives_the_mean_of_the_folds_and_seeds(lab, trainer):
    np.savez(lab.path / "new.npz", x=DATA["x"][:5])
    settings = {"split.test": "new.npz", "grid": {"seed": [1, 2]}}
    lab.fit("shares", settings, noise=9) if trainer == "fit" else lab.config(settings)
    done = lab.sweep()
    each = [read_h5(path)["outputs"] for path in done.run.glob("trial-*/fold-*/test-predictions.h5")]
    each = each if trainer == "fit" else [torch.tensor(own).softmax(1).numpy() for own in each]
    written = pd.read_csv(done.run / "submission.csv")
    assert len(each) == 6 and "submission.csv" in done.stderr and done.json["folds"][0]["test_metrics"] is None
    np.testing.assert_allclose(written.filter(like="probability"), np.mean(each, axis=0), rtol=1e-5)


def test_folds_are_reused_and_scored_anew_unless_the_test_rows_are_others(lab):
    lab.fit("looping", epochs=2)
    first, settings = lab.train(out=None), {"metrics": ["accuracy", "brier"]}
    for note in lab.path.glob("*.note"):
        note.unlink()
    second = lab.train(out=None, settings=settings)
    assert second.fold["reused_from"] and not list(lab.path.glob("*.note"))
    assert second.fold["fingerprint"] == first.fold["fingerprint"] and "brier" in second.fold["metrics"]
    assert (second.folder / "files/best.pt").exists()
    np.savez(lab.path / "new.npz", x=DATA["x"][:5])
    assert not lab.train(out=None, settings={"split.test": "new.npz"}).fold["reused_from"]


def test_the_other_commands_take_its_run_or_say_what_they_cannot_do(lab):
    lab.fit("only_logging", {"grid": {"fit.args.lr": [0.02, 0.001]}})
    done = lab.sweep(out="run")
    found = lab.command("assess", "run", "--json", "--baselines", "linear,run/trial-2/out-of-fold.csv").json
    assert [own["verdict"][:10] for own in found["baselines"].values()] == ["The model "] * 2
    lab.command("report", "run", "--baselines", "none")
    assert "loss, by epoch" in (lab.path / "run/report.html").read_text()
    assert lab.command("compare", "run", "run", "--trial", 1, "--trial", 2, "--json").json["difference"] < 0
    assert lab.command("replay", "run", "--threads", 1, "--expect", done.json["fingerprint"], "--json").json["ok"]
    for words in ("inspect run", "runs .", "clean run", "diff run run"):
        lab.command(*words.split())
    for words in ("predict run data.npz --output new.csv", "export run --output out", "test run"):
        assert "set split.test" in lab.command(*words.split(), "--trial", 1, status=2).stderr


def test_a_table_of_another_tools_predictions_is_assessed_as_the_run_that_made_it(lab):
    lab.fit("plain")
    lab.sweep(out="run")
    shutil.copy(lab.path / "run/trial-1/out-of-fold.csv", lab.path / "other.csv")
    ours, theirs = (
        lab.command("assess", own, "--json", "--baselines", "constant").json for own in ("run", "other.csv")
    )
    for name, values in ours["metrics"].items():
        assert theirs["metrics"][name] == pytest.approx(values, rel=1e-5)
    lab.command("report", "other.csv")
    assert "Another tool" in (lab.path / "other.html").read_text()
    pd.read_csv(lab.path / "other.csv").drop(columns="fold").to_csv(lab.path / "other.csv", index=False)
    assert "needs the columns fold" in lab.command("assess", "other.csv", status=2).stderr


@pytest.mark.parametrize("name", ["by_the_clock", "looping"])
def test_verify_passes_a_loop_and_catches_the_clock(lab, name):
    lab.fit(name)
    found = lab.command("verify", "config.yaml", "--json", status=int(name == "by_the_clock")).json
    if name == "looping":
        assert len(found["scenarios"]) == 4 and not found["warnings"]
    else:
        assert "clock" in found["cause"]["cure"]

"""Durations, vectors, spreadsheets' errors, missing targets and sparse matrices give the clean file's result."""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from scipy import sparse
from sklearn import metrics

from parallel_trainer import TrainerClassifier
from parallel_trainer.config.data import Data
from parallel_trainer.data.formats.open import open_arrays
from parallel_trainer.quickstart.guess_roles import guess_roles
from parallel_trainer.runtime import table
from parallel_trainer.support.errors import InputError
from tests.support.lab import blobs, read_h5
from tests.support.sources import load

X, Y = blobs().values()
WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, double_precision=15),
    "fixed.h5": lambda frame, path: frame.to_hdf(path, key="df"),
    "table.h5": lambda frame, path: frame.to_hdf(path, key="df", format="table"),
}


def loaded(folder, name, frame, **data):
    WRITERS[name](frame, folder / name)
    return load(folder / name, **data)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "fixed.h5", "table.h5"])
def test_a_duration_is_its_seconds(tmp_path, name):
    seconds = np.array([90.5, np.nan, -3600, 3 * 86_400])
    frame = pd.DataFrame(
        {"wait": pd.to_timedelta(seconds, "s"), "days": pd.to_timedelta(range(4), "D"), "y": [0, 1] * 2}
    )
    np.testing.assert_array_equal(loaded(tmp_path, name, frame).inputs[0].values.T, [seconds, 86_400 * np.arange(4)])


@pytest.mark.parametrize("name", ["fixed.h5", "table.h5"])
@pytest.mark.parametrize("index", [["tag"], ["patient", "tag"]], ids=len)
def test_a_store_keeps_its_named_index(tmp_path, name, index):
    frame = pd.DataFrame({"tag": list("abcd"), "patient": [7, 7, 5, 5], "a": X[:4, 0], "y": [0, 1] * 2})
    source = loaded(tmp_path, name, frame.set_index(index), id="tag", groups="patient")
    assert (source.description.ids.tolist(), source.description.groups.tolist()) == (list("abcd"), [7, 7, 5, 5])
    assert source.inputs[0].names == ["a"]


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_a_column_of_vectors_is_its_numbers(tmp_path, name):
    labels = np.eye(3)[Y] + np.eye(3)[0] > 0
    frame = pd.DataFrame({"e": [None, *X[1:].round(2).tolist()], "other": X.tolist(), "y": (labels * 1).tolist()})
    for data in ({"inputs": "e"}, {"exclude": ["other"]}):
        source = loaded(tmp_path, name, frame, **data)
        np.testing.assert_allclose(source.inputs[0].values, np.r_[np.full((1, 6), np.nan), X[1:].round(2)])
        assert source.description.targets.task == "multilabel"


def test_a_spreadsheets_errors_are_missing_and_a_long_cell_is_read(tmp_path):
    (tmp_path / "t.csv").write_text(f"a,note,y\n1.5,x,0\n#DIV/0!,{'word ' * 30_000},1\n#REF!,z,0\n2,v,1\n")
    source = load(tmp_path / "t.csv", exclude=["note"])
    np.testing.assert_array_equal(source.inputs[0].values[:, 0], [1.5, np.nan, np.nan, 2])
    assert source.description.notes == ['#DIV/0!, #REF! in column "a" counts as missing.'] and not source.warnings


def test_aligned_numbers_may_be_followed_by_a_tab(tmp_path):
    (tmp_path / "t.data").write_text("".join(f'{at}.5   {at % 2}   ?   7\t"car {at % 2}"\n' for at in range(8)))
    assert load(tmp_path / "t.data", targets="2").inputs[0].names == ["1", "3", "4", "5"]


def test_a_table_past_the_limits_is_refused(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text(",".join(map("c{}".format, range(70_000))) + "\n")
    with pytest.raises(InputError, match="70,000 columns, and the limit for a table is 65,536"):
        load(tmp_path / "t.csv")
    monkeypatch.setattr(table, "MAX_CELLS", 500)
    with pytest.raises(InputError, match="672 cells"):
        loaded(tmp_path, "t.parquet", pd.DataFrame(X).add_prefix("x").assign(y=Y))


@pytest.mark.parametrize("y", [np.array([*"abc"])[Y], X[:, 0]], ids=["classes", "values"])
def test_rows_without_a_target_are_left_out(lab, y):
    frame, lacking = pd.DataFrame(X).add_prefix("x").assign(y=y), np.arange(96) % 8 == 0
    frame[~lacking].to_csv(lab.path / "clean.csv", index=False)
    frame.assign(y=frame.y.mask(lacking)).to_csv(lab.path / "t.csv", index=False)
    done, clean = (lab.train(settings={"data.path": name}) for name in ("t.csv", "clean.csv"))
    assert done.fold["fingerprint"] == clean.fold["fingerprint"] and "for want of a target: 12 rows" in done.stderr


def test_several_targets_are_trained_and_scored_where_they_are_known(lab):
    y = X[:, :2] * [3, 50] + [0, 100]
    y[::4, 0] = y[1::4, 1] = np.nan
    lab.data(x=X, y=y)
    lab.config({"data.normalize_targets": "standard", "metrics": ["rmse", "r2"], "split": {"folds": 2}})
    done = lab.check_promise()
    truth, outputs = done.predictions["targets"], done.predictions["outputs"]
    pairs = [
        (true[known], given[known]) for true, given, known in zip(truth.T, outputs.T, ~np.isnan(truth.T), strict=True)
    ]
    spread = np.nanstd(y[read_h5(done.run / "splits.h5")["fold-1"]["train"]], axis=0)
    right = [np.mean([f(*pair) for pair in pairs]) for f in (metrics.root_mean_squared_error, metrics.r2_score)]
    assert list(done.fold["metrics"].values()) == pytest.approx(
        [np.nanmean(((truth - outputs) / spread) ** 2), *right], rel=1e-5
    )
    assert lab.command("assess", lab.sweep().run, "--json", "--baselines", "linear").json["baselines"]["linear"][
        "metrics"
    ]


def test_a_column_that_training_saw_no_two_values_of_is_not_used(tmp_path):
    late = np.arange(96) >= 60
    frame = pd.DataFrame({"a": X[:, 0], "empty": np.where(late, 1e6, np.nan), "same": np.where(late, 1e6, 3), "y": Y})
    source = loaded(tmp_path, "t.csv", frame, normalize="standard")
    inputs = source.assemble(source.fetch(np.arange(96), False, 0), source.fit(np.arange(60)), torch.float32)[0]
    assert inputs[:, 0].all() and not inputs[:, 1:].any()


def test_predict_names_a_column_or_a_row_without_any_value(lab):
    pd.DataFrame({"a": X[:, 0], "kind": np.array([*"pq"])[Y % 2], "y": Y}).to_csv(lab.path / "t.csv", index=False)
    words = "predict", lab.train(settings={"data.path": "t.csv"}).run, "new.csv", "--output", "p.csv", "--json"
    for text, said in (("a,kind\n1,\n0,\n", 'a value for "kind"'), ("a,kind\n1,p\n-,?\n0,q\n", "1 row (1, from 0)")):
        lab.write("new.csv", text)
        assert said in lab.command(*words).json["warnings"][-1]


def test_an_estimator_takes_sparse_rows_and_levels_that_are_mostly_numbers():
    fits = [TrainerClassifier(epochs=1).fit(x, Y).predict_proba(x) for x in (X, sparse.csr_matrix(X))]
    np.testing.assert_array_equal(*fits)
    children = pd.DataFrame({"children": np.array(["0", "1", "2", "3+"])[np.arange(96) % 4]})
    assert TrainerClassifier(epochs=5, lr=0.01).fit(children, y := children.children == "1").score(children, y) == 1


def test_init_knows_a_repeating_id_under_any_name(tmp_path):
    draw, patient = np.random.default_rng(0), np.arange(240) // 4
    code, sick = draw.permutation(9000)[patient], draw.integers(2, size=60)[patient]
    age, noise = draw.integers(20, 80, 240), draw.normal(size=240)

    def groups(y, **columns):
        pd.DataFrame({"a": noise, **columns, "y": y}).to_csv(tmp_path / "t.csv", index=False)
        with open_arrays(tmp_path / "t.csv", "data.path") as file:
            return guess_roles(file, Data(path="t.csv", targets="y")).settings.get("groups")

    assert groups(sick, rec=code) == groups(sick, rec=[f"0{own}_S_{own}" for own in code]) == "rec"
    assert groups(noise > 0, RID=code) == "RID"
    assert groups(noise > 0, paid=age) is groups(age > 50, age=age) is groups(sick, a=code * 0.1, rec=code) is None


def test_a_saved_sparse_matrix_is_its_values(tmp_path):
    sparse.save_npz(tmp_path / "x.npz", sparse.csr_array(X * (X > 0)))
    with open_arrays(tmp_path / "x.npz", "data.path") as file:
        np.testing.assert_array_equal(file.read("x", "data.inputs"), X * (X > 0))


def test_init_judges_a_column_by_its_values(lab):
    draw = np.random.default_rng(0)
    measured = {
        "body_mass_index": X[:, 0],
        "NO2": X[:, 1],
        "customers": draw.integers(20, 60, 96),
        "price_index": draw.permutation(9000)[:96],
    }
    frame = pd.DataFrame(
        {"take": [f"rec-{at // 4}" for at in range(96)], **measured, "y": np.array(["rare", "usual", "usual"])[Y]}
    )
    frame.to_csv(lab.path / "t.csv", index=False)
    lab.command("init", "t.csv", "--target", "y")
    data = yaml.safe_load((lab.path / "t.yaml").read_text())["data"]
    assert (data["groups"], data["positive"]) == ("take", "rare") and not {"id", "exclude"} & data.keys()

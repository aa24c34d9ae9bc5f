"""Rows that belong together stay on one side of every split, and a split in time follows the dates."""

import itertools

import numpy as np
import pandas as pd
import pytest

from parallel_trainer.data.row_hashes import RowHashes, group_keys, hashes_of
from parallel_trainer.storage.run.folder import RunFolder
from tests.support.lab import blobs

X, Y = blobs(48).values()
TWICE, ORIGINAL = {"x": np.r_[X, X], "y": np.r_[Y, Y]}, np.arange(96) % 48
EVERY_CUT = {"folds": 3, "test": 0.2, "inner": 0.2, "nested": 2}
DATASET = "import numpy\ndef rows(): return list(zip(*numpy.load('data.npz').values()))\n"


def sides_of(done):
    """Yield the test set with each fold's three sides."""
    splits = RunFolder(done.run).splits()
    return ([splits.test, own.train, own.inner, own.held_out] for own in splits.folds.values())


def stay_together(done, labels):
    return all(
        sum(len(set(labels[side])) for side in own) == len(set(labels[np.concatenate(own)])) for own in sides_of(done)
    )


@pytest.mark.parametrize("settings", [{}, {"split.kind": "kfold"}, {"data": {"dataset": "rows.py:rows"}}], ids=str)
def test_copies_of_a_row_stay_together(lab, settings):
    lab.data(**TWICE)
    lab.write("rows.py", DATASET)
    lab.config({"split": EVERY_CUT} | settings)
    done = lab.train()
    assert stay_together(done, ORIGINAL) and "48 rows with the very inputs" in done.stderr
    assert not stay_together(lab.train(settings={"split.group_duplicates": False}), ORIGINAL)


def test_copies_join_their_groups_and_are_resampled_as_one(lab):
    lab.data(**TWICE, group=np.arange(96) // 2)
    done = lab.train(settings={"split": EVERY_CUT, "data.groups": "group"})
    assert stay_together(done, ORIGINAL // 2)
    words = "--baselines", "none", "--no-importance", "--json"
    assert "resamples of 48 groups" in " ".join(lab.command("assess", lab.sweep().run, *words).json["notes"])


def test_rows_in_time_are_resampled_in_blocks(lab):
    run = lab.sweep(settings={"split": {"kind": "time_series", "folds": 2}}).run
    found = lab.command("assess", run, "--baselines", "none", "--no-importance", "--json").json
    assert "resamples of 8 groups" in " ".join(found["notes"])  # 64 rows are held out


def test_given_folds_are_kept_and_marked(lab):
    lab.data(**TWICE, fold=np.arange(96) // 48)
    done = lab.train(settings={"split": {"column": "fold"}})
    assert done.predictions["rows"].tolist() == list(range(48))
    assert "kept as given, but 96 held-out rows" in done.json["warnings"][0]


@pytest.mark.parametrize(
    ("name", "is_copied"),
    [("oversampled", True), ("sparse words", True), ("few categories", False), ("doses", False), ("a blank", False)],
)
def test_only_what_is_far_beyond_chance_counts_as_copies(name, is_copied):
    draw = np.random.default_rng(0)
    words, dose = draw.random((200, 3000)) < 0.003, np.arange(600) % 30
    x = {
        "oversampled": np.r_[draw.normal(size=(500, 4)), draw.normal(size=(5, 4)).repeat(100, axis=0)],
        "sparse words": np.r_[words, words[:20]],
        "few categories": draw.integers(4, size=(500, 5)),
        "doses": np.stack([dose, np.log1p(dose)], axis=1),
        "a blank": np.r_[draw.normal(size=(300, 4)), np.zeros((200, 4))],
    }[name]
    assert (RowHashes(hashes_of(x), [x]).originals() is not None) == is_copied


def test_a_group_is_known_however_it_is_spelt():
    alike = ["P7", "p7", " P7 ", "P 7", "P7.", "P-7", "p_007", "Ｐ７"]  # noqa: RUF001
    assert len(set(group_keys(np.array(alike)))) == 1
    assert group_keys(np.array([7])) == group_keys(np.array([7.0])) == group_keys(np.array(["007"]))
    different = ["P7", "P70", "P1-11", "P11-1", "7", "-7", "1.1", "1.10", "0", "Q7"]
    assert len(set(group_keys(np.array(different)))) == len(different)


def test_groups_that_are_spelt_in_two_ways_stay_together(lab):
    patient = np.arange(96) // 4
    lab.data(**blobs(), patient=[f"P{own} " if at % 2 else f"p{own}" for at, own in enumerate(patient)])
    assert stay_together(lab.train(settings={"split": EVERY_CUT, "data.groups": "patient"}), patient)


def dated(lab, days, form="%Y-%m-%d", **more):
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).strftime(form)
    pd.DataFrame({"a": blobs()["x"][:, 0], "day": dates, "y": blobs()["y"], **more}).to_csv(
        lab.path / "t.csv", index=False
    )
    data = {"path": "t.csv", "inputs": ["a"]}
    lab.config({"data": data, "model": "mlp", "split": {"kind": "time_series"} | EVERY_CUT})


def follow(done, days):
    in_turn = ([train, inner, held_out, test] for test, train, inner, held_out in sides_of(done))
    filled = ([days[side] for side in own if len(side)] for own in in_turn)
    return all(a.max() < b.min() for own in filled for a, b in itertools.pairwise(own))


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y %H:%M", "%Y%m%d"])
def test_rows_out_of_order_are_refused_until_their_column_is_named(lab, form):
    dated(lab, days := np.arange(96) % 32, form)  # three shops, one below another
    assert "not in the order of their dates (day)" in lab.refusal()
    assert follow(lab.train(settings={"split.time": "day"}), days)
    assert follow(lab.train(settings={"split.time": False}), np.arange(96))


def test_months_an_index_and_given_folds_are_checked_too(lab):
    dated(lab, np.arange(96) % 32 * 31, "%Y-%m")
    assert "not in the order of their dates (day)" in lab.refusal()
    frame = pd.read_csv(lab.path / "t.csv")
    frame[["a", "y"]].set_axis(pd.to_datetime(frame.day.to_numpy())).to_parquet(lab.path / "t.parquet")
    assert "not in the order of their dates (index)" in lab.refusal(settings={"data.path": "t.parquet"})
    dated(lab, np.arange(96)[::-1])
    rows = np.arange(96)
    np.savez(lab.path / "folds.npz", train_idx=[rows[:32], rows[32:64]], test_idx=[rows[32:64], rows[64:]])
    assert "trains on later dates" in lab.refusal(settings={"split": {"path": "folds.npz"}})
    lab.train(settings={"split": {"path": "folds.npz", "ordered": False}})


@pytest.mark.parametrize("days", [np.arange(96) // 2, np.arange(96)[::-1]], ids=["several a day", "newest first"])
def test_rows_in_the_order_of_one_of_their_dates_need_no_setting(lab, days):
    dated(lab, days, born=np.random.default_rng(0).choice(["1980-02-03", "1975-11-30"], 96))
    assert follow(lab.train(), days)

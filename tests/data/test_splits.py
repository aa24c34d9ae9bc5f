"""Folds, with leaks made hard to commit."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import model_selection
from sklearn.metrics import roc_auc_score

from parallel_trainer.config.keys import with_settings
from parallel_trainer.config.loading import ConfigFile, check_config
from parallel_trainer.config.schema import Config
from parallel_trainer.data.folds import ALL, FoldId
from parallel_trainer.data.loading import load_source
from parallel_trainer.data.splits import draw_splits, resolve_split
from parallel_trainer.experiment.experiment import prepare
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.support.errors import InputError
from tests.support.lab import blobs, read_h5

PATIENTS = {**blobs(200), "patient": np.arange(200) // 10}


def splits_of(arrays, split, objects=None, **data):
    document = with_settings({"data": {"path": "<arrays>", **data}, "model": "mlp"}, {"split": split})
    checked = check_config(ConfigFile("test", Path(), "", document), {})
    return prepare(checked, {"<arrays>": arrays, **(objects or {})}, lambda warning: None).splits


def outer(splits):
    return [splits.folds[FoldId(number)] for number in range(1, splits.count + 1)]


@given(
    kind=st.sampled_from(
        ["kfold", "stratified", "group", "stratified_group", "leave_one_group_out", "holdout", "time_series"]
    ),
    rows=st.integers(150, 250),
    folds=st.integers(2, 4),
    seed=st.integers(0, 2**32 - 1),
    test=st.sampled_from([0.0, 0.2]),
    inner=st.sampled_from([0.0, 0.2]),
    nested=st.sampled_from([None, 2]),
)
def test_no_row_and_no_group_lies_on_two_sides(kind, rows, folds, seed, test, inner, nested):
    grouped = "group" in kind or (kind == "holdout" and seed % 2)
    unit = np.random.default_rng(seed).permutation(rows) % 20 if grouped else np.arange(rows)
    split = {"kind": kind, "seed": seed, "test": test, "inner": inner, "nested": nested}
    split |= {} if kind in ("leave_one_group_out", "holdout") else {"folds": folds}
    splits = splits_of({**blobs(rows), "unit": unit}, split, groups="unit" if grouped else None)

    for fold, sides in splits.folds.items():
        parts = [sides.train, sides.inner, sides.held_out, splits.test]
        if fold.nested:
            parts.append(splits.folds[FoldId(fold.number)].held_out)
        units = [set(unit[part]) for part in parts]
        assert sum(map(len, units)) == len(set().union(*units))
        assert all((np.diff(part) > 0).all() for part in parts)
        assert (len(sides.inner) > 0, len(splits.test) > 0) == (inner > 0, test > 0)
        if kind == "time_series":
            assert (np.diff(np.concatenate(parts[:4])) > 0).all()
        else:
            assert sum(map(len, parts)) == rows
    if kind not in ("holdout", "time_series"):
        assert sorted(np.concatenate([splits.test, *(fold.held_out for fold in outer(splits))])) == list(range(rows))


@given(rows=st.integers(40, 200), folds=st.integers(2, 6), repeats=st.integers(1, 3), seed=st.integers(0, 1000))
def test_stratified_folds_share_each_class_evenly_in_every_repeat(rows, folds, repeats, seed):
    data = blobs(rows)
    drawn = outer(splits_of(data, {"folds": folds, "repeats": repeats, "seed": seed}))
    assert len({fold.held_out.tobytes() for fold in drawn}) == len(drawn) == folds * repeats
    assert np.ptp([np.bincount(data["y"][fold.held_out]) for fold in drawn], axis=0).max() <= 1


@pytest.mark.parametrize(
    ("targets", "groups", "splitter"),
    [
        (PATIENTS["y"], None, model_selection.StratifiedKFold),
        (PATIENTS["x"][:, 0], None, model_selection.KFold),
        (PATIENTS["y"], "patient", model_selection.StratifiedGroupKFold),
        (PATIENTS["x"][:, 0], "patient", model_selection.GroupKFold),
    ],
)
def test_the_default_kind_follows_the_data_and_equals_scikit_learns(targets, groups, splitter):
    ours = outer(splits_of({**PATIENTS, "y": targets}, {"seed": 7}, groups=groups))
    theirs = splitter(5, shuffle=True, random_state=7).split(targets, targets, PATIENTS.get(groups))
    assert [fold.held_out.tolist() for fold in ours] == [held_out.tolist() for _, held_out in theirs]


def test_a_pinned_split():
    """If this moves, so do everyone's published numbers."""
    splits = splits_of(blobs(18), {"folds": 2, "test": 0.3, "repeats": 2})
    assert [splits.test.tolist(), *(fold.held_out.tolist() for fold in outer(splits))] == [
        [0, 8, 9, 10, 14, 16],
        [2, 6, 7, 11, 13, 15],
        [1, 3, 4, 5, 12, 17],
        [1, 2, 3, 7, 11, 15],
        [4, 5, 6, 12, 13, 17],
    ]


def test_a_time_series_keeps_its_gap_everywhere():
    splits = splits_of(blobs(100), {"kind": "time_series", "folds": 3, "gap": 4, "inner": 0.2, "test": 0.1})
    for fold in outer(splits):
        assert fold.inner[0] - fold.train[-1] == fold.held_out[0] - fold.inner[-1] == 5
    assert splits.test[0] - splits.folds[ALL].inner[-1] == 5


def test_given_folds_from_a_column_and_from_a_file(tmp_path):
    column = np.array([-1, 5, 5, 2, 2, 2])
    np.savez(tmp_path / "folds.npz", train_idx=[[0, 1, 2, -1], [5, 4, 3, 0]], test_idx=[[3, 4, 5], [1, 2, -1]])
    for split in ({"column": "fold"}, {"path": str(tmp_path / "folds.npz")}):
        folds = outer(splits_of({**blobs(6), "fold": column}, split))
        assert [(f.train.tolist(), f.held_out.tolist()) for f in folds] == [
            ([0, 1, 2], [3, 4, 5]),
            ([0, 3, 4, 5], [1, 2]),
        ]


@pytest.mark.parametrize(
    ("split", "groups", "given_folds", "words"),
    [
        ({"kind": "kfold"}, "patient", None, "would ignore data.groups"),
        ({"kind": "time_series"}, "patient", None, "would ignore data.groups"),
        ({"path": "<folds>"}, "patient", model_selection.KFold(3), "on both sides"),
        ({"kind": "group"}, None, None, "needs groups"),
        ({"folds": 5}, "ward", None, '"ward" has only 4 groups'),
        ({"folds": 100}, None, None, "cannot be split as asked"),
        ({"path": "<folds>"}, None, [([0, 1], [])], "Fold 1 is empty"),
        ({"path": "<folds>"}, None, [([0, 1], [1, 2])], "both trains on and holds out rows 1"),
        ({"path": "<folds>"}, None, [([0, 1], [200])], "from 0 to 199"),
    ],
)
def test_a_split_that_cannot_work_is_refused(split, groups, given_folds, words):
    with pytest.raises(InputError, match=words):
        splits_of({**PATIENTS, "ward": np.arange(200) % 4}, split, {"<folds>": given_folds}, groups=groups)


def test_20_patients_stay_whole_in_the_saved_indices(lab):
    lab.data(**PATIENTS)
    done = lab.train(settings={"data.groups": "patient", "split": {"inner": 0.2, "test": 0.2}})
    saved = read_h5(done.run / "splits.h5")
    for number in range(1, 6):
        sides = [set(rows // 10) for rows in (saved["test"], *saved[f"fold-{number}"].values())]
        assert all(sides)
        assert sorted(patient for side in sides for patient in side) == list(range(20))


def test_a_class_of_2_rows_gives_full_width_outputs_and_an_auc_of_all_rows(lab):
    data = blobs(100, classes=2)
    data["y"][:2] = 2
    lab.data(**data)
    done = lab.sweep(settings={"split.folds": 5, "metrics": ["roc_auc", "accuracy"]})
    assert "2 (2 rows)" in done.stderr
    assert sum(fold["metrics"]["roc_auc"] is None for fold in done.json["folds"]) == 3
    kept, (trial,) = read_h5(done.run / "trial-1/out-of-fold.h5"), done.json["trials"]
    assert kept["outputs"].shape == (100, 3)
    by_class = [
        [roc_auc_score(data["y"][rows] == at, kept["probabilities"][rows, at]) for rows in parts]
        for at, parts in enumerate([[kept["folds"] == fold for fold in range(1, 6)]] * 2 + [[...]])
    ]
    assert (trial["pooled"], trial["std"]["roc_auc"]) == (["roc_auc"], None)
    assert trial["mean"]["roc_auc"] == pytest.approx(np.mean(list(map(np.mean, by_class))))


def test_splits_within_given_folds_in_time_keep_their_order():
    split = {"path": "<splitter>", "inner": 0.25, "nested": 2, "test": 0.1}
    splits = splits_of(blobs(200), split, {"<splitter>": model_selection.TimeSeriesSplit(3)})
    for fold, rows in splits.folds.items():
        assert rows.train.max() < rows.inner.min() <= rows.inner.max() < rows.held_out.min(initial=200), fold
        assert rows.inner.max() < splits.test.min()


@pytest.mark.parametrize("listed", [["b", "b", "b", "a"], ["a", "b", "a", "b"]], ids=["renamed", "stale"])
def test_a_datasets_folds_are_stratified_by_its_items_whatever_is_listed_beside_it(tmp_path, listed):
    classes = torch.tensor([0, 0, 0, 1] * 10)
    dataset = torch.utils.data.TensorDataset(torch.zeros(40, 2), classes)
    dataset.targets = listed * 10
    config = Config.model_validate({"data": {"dataset": "<data>"}, "model": "mlp"})
    loader = PartLoader(tmp_path, {"<data>": dataset}, tracks=False)
    source = load_source(config, loader)
    config = config.model_copy(update={"split": resolve_split(config.split, source.description)})
    folds = draw_splits(config, source, loader, print).folds.values()
    assert [int(classes[fold.held_out].sum()) for fold in folds if len(fold.held_out)] == [2] * 5

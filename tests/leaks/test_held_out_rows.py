"""Held-out rows never reach training, and a search reports a score that its choice has not flattered."""

import random
import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from parallel_trainer.data.folds import FoldId
from parallel_trainer.storage.run.folder import RunFolder
from tests.support.lab import blobs, history_of, part
from tests.support.slow import ALL_TESTS

ROWS = np.arange(72)
SCHEDULER = "torch.optim.lr_scheduler:"
SPLITS = [
    {"split": {"kind": "kfold", "folds": 2}},
    {"split": {"kind": "group", "folds": 2}, "data.groups": "group"},
    {"split": {"kind": "time_series", "folds": 2, "gap": 2}},
    {"split": {"column": "fold"}},
    {"split": {"kind": "kfold", "folds": 2, "test": 0.2}},
]
RULES = [
    {},
    {"evaluation": {"report": "best", "monitor": "accuracy"}},
    {"early_stopping": {"patience": 1}},
    {"early_stopping": {"patience": 1, "regimes": [{"lr": 0.01}]}, "evaluation.report": "best"},
]
SCHEDULES = [
    {},
    {"schedule": "cosine"},
    {"schedule": {"name": f"{SCHEDULER}ReduceLROnPlateau", "args": {"patience": 0}}},
    {"schedule": {"name": part("traps:plateau_by_a_function"), "args": {"patience": 0}}},
]
SEARCHES = [
    {},
    {"grid": {"seed": [1, 2]}},
    {"grid": {"optimizer.lr": [0.03, 0.3]}, "pruning": {"name": "halving", "factor": 2}},
    {"search": {"method": "tpe", "trials": 3, "wave": 2, "space": {"optimizer.lr": {"log_uniform": [0.03, 0.3]}}}},
]


def drawn(count):
    """Deal the choices out from shuffled packs, so that each comes about equally often."""
    draws, packs = random.Random(0), (SPLITS, RULES, SCHEDULES, SEARCHES)
    columns = [[choice for _ in range(count) for choice in draws.sample(own, len(own))][:count] for own in packs]
    return [split | rule | schedule | search for split, rule, schedule, search in zip(*columns, strict=True)]


def of_fold_1(done):
    """Return each trial's weights on fold 1, by its settings; for a pruned trial, its losses in training."""
    found = {}
    for fold in (fold for fold in done.json["folds"] if fold["fold"] == 1):
        folder = done.run / f"trial-{fold['trial']}/fold-1"
        weights = fold["weights"] and {k: v.tobytes() for k, v in load_file(folder / "weights.safetensors").items()}
        settings = str(done.json["trials"][fold["trial"] - 1]["settings"])
        found[settings] = weights, [(line["train"], line["lr"]) for line in history_of(folder)]
    return found


def with_other_held_out_labels(lab, settings):
    data = blobs(72) | {"group": ROWS // 3, "fold": ROWS // 6 % 2}
    lab.data(**data)
    train = {"epochs": 4, "batch_size": 16}
    lab.config({"model": "mlp", "train": train, "optimizer.lr": 0.1, "data.normalize": "standard"} | settings)
    first = lab.sweep()
    held_out = RunFolder(first.run).splits().folds[FoldId(1)].held_out
    lab.data(**data | {"y": np.where(np.isin(ROWS, held_out), (data["y"] + 1) % 3, data["y"])})
    return of_fold_1(first), of_fold_1(lab.sweep())


@pytest.mark.parametrize("settings", drawn(40 if ALL_TESTS else 8), ids=lambda settings: "+".join(settings))
def test_a_folds_held_out_labels_never_change_the_weights_of_a_trial_on_it(lab, settings):
    before, after = with_other_held_out_labels(lab, settings)
    shared = before.keys() & after.keys()  # TPE may go on to other trials
    assert len(shared) >= min(2, len(before))
    for trial in shared:
        (ours, our_epochs), (theirs, their_epochs) = before[trial], after[trial]
        common = min(len(our_epochs), len(their_epochs))
        assert our_epochs[:common] == their_epochs[:common]
        assert ours == theirs or None in (ours, theirs)  # another fold's score may have had it pruned


@pytest.mark.parametrize("rule", [RULES[1], SCHEDULES[2] | {"evaluation.monitor": "accuracy"}], ids=str)
def test_they_do_once_the_config_lets_them_choose(lab, rule):
    before, after = with_other_held_out_labels(lab, SPLITS[0] | rule | {"split.inner": 0})
    assert before != after


def test_a_trial_in_which_nothing_is_chosen_keeps_all_its_rows_beside_one_that_stops(lab):
    lab.config({"split": {"kind": "time_series", "folds": 2, "gap": 3}})
    both = lab.sweep("--folds", 1, settings={"grid": {"evaluation.report": ["last", "best"]}})
    alone = [lab.train("--reuse", both.run, settings={"evaluation.report": own}).fold for own in ("last", "best")]
    assert [fold["fingerprint"] for fold in both.json["folds"]] == [
        lab.train().fold["fingerprint"],
        alone[1]["fingerprint"],
    ]
    assert all(fold["reused_from"] for fold in alone)


def test_a_search_is_steered_by_inner_rows_and_its_final_model_trains_on_all(lab):
    lab.config({"grid": {"optimizer.lr": [0.01, 0.1]}, "pruning": {"name": "halving", "factor": 2}})
    folds = RunFolder(lab.sweep().run).splits().folds
    assert [len(own.inner) for own in folds.values()] == [0, 10, 10, 10]


def test_inner_groups_hold_two_classes(lab):
    lab.data(x=blobs()["x"], y=np.arange(96) // 12 % 2, group=np.arange(96) // 12)
    lab.config({"data.groups": "group", "split.folds": 4, "metrics": ["roc_auc"]})
    assert (
        lab.train(settings={"evaluation": {"monitor": "roc_auc", "report": "best"}}).history[0]["validation"]["roc_auc"]
        >= 0
    )


@pytest.mark.parametrize("metric", ["accuracy", "loss"])
def test_a_searchs_score_is_the_corrected_one_everywhere(lab, metric):
    lab.data(x=np.random.default_rng(0).normal(size=(60, 6)), y=np.arange(60) % 2)
    lab.config({"model": "mlp", "train": {"epochs": 1}, "evaluation.rank_by": metric})
    done = lab.sweep(out=None, settings={"grid": {"optimizer.lr": np.geomspace(0.001, 0.008, 8).tolist()}})
    score, sign = done.json["score"], 1 if metric == "accuracy" else -1
    assert (score["method"], score["trials"]) == ("bootstrap correction", 8)
    assert sign * score["value"] < sign * score["plain"] == pytest.approx(sign * done.json["ranking"][0]["mean"])
    if metric == "accuracy":
        found = lab.command("assess", done.run, "--baselines", "none", "--no-importance", "--json").json["score"]
        assert found["low"] < found["value"] == score["value"] < found["high"]
    (done.run / "summary.json").unlink()  # so that it is taken anew
    assert lab.command("runs", "--json").json["runs"][0]["best_score"] == score["value"]
    assert f"The search's {metric} is {score['value']:.4f}" in lab.command("inspect", done.run).stdout


def test_a_test_file_that_shares_groups_or_rows_is_refused(lab):
    data, other = blobs(), blobs(30, seed=1)
    lab.data(**data, patient=np.char.add("P", (np.arange(96) // 3).astype(str)))
    lab.config({"split.test": "test.npz", "data.groups": "patient"})
    np.savez(lab.path / "test.npz", **other, patient=["p7 "] * 2 + ["Q1"] * 28)
    assert "1 of the groups (p7 ) of the test file" in lab.refusal()
    np.savez(lab.path / "test.npz", x=np.r_[other["x"], data["x"][:3]].astype(np.float64), y=np.arange(33) % 3)
    assert "3 of the 33 rows of the test file" in lab.refusal()
    assert "may be too good" in lab.train(settings={"split.allow_overlap": True}).json["warnings"][0]


def test_a_test_file_may_share_rows_that_are_equal_by_chance(lab):
    x = np.random.default_rng(0).integers(3, size=(126, 3))
    lab.data(x=x[:96], y=x[:96, 0])
    np.savez(lab.path / "test.npz", x=x[96:], y=x[96:, 0])
    assert lab.train(settings={"model": "mlp", "split.test": "test.npz"}).json["warnings"] == []


def test_a_copied_file_of_weights_is_known_by_all_that_it_was_trained_on(lab):
    def table(seed, *more):
        data = blobs(seed=seed)
        frame = (
            pd.DataFrame(data["x"]).add_prefix("x").assign(kind=np.array([*"bcd"])[np.arange(96) // 32], y=data["y"])
        )
        pd.concat([frame, *more]).to_csv(lab.path / "t.csv", index=False)
        return frame

    lab.config({"data.path": "t.csv", "model": "mlp", "data.categorical": {"kind": [*"bcd"]}})
    old = table(0)
    shutil.copy(lab.train("--fold", "all").folder / "weights.safetensors", lab.path / "first.safetensors")
    table(1)
    second = lab.train("--fold", "all", settings={"warm_start.path": "first.safetensors"})
    shutil.copy(second.folder / "weights.safetensors", lab.path / "second.safetensors")
    table(2, old[::-2])  # some rows of the first data again, in another order and with their labels in another
    lab.config({"data.path": "t.csv", "model": "mlp", "data.categorical": {"kind": [*"dcb"]}})
    assert "The warm start was trained on" in lab.refusal(settings={"warm_start.path": "second.safetensors"})
    assert lab.train("--fold", "all", settings={"warm_start.path": "second.safetensors"}).json["warnings"] == []

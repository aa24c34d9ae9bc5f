"""Calibration, conformal columns, pooled groups, permutations and augmentation, against their definitions."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score

from parallel_trainer.config.schema import Config
from parallel_trainer.data.balancing import dealt, strata_of
from parallel_trainer.data.loading import load_source
from parallel_trainer.inference.adjusting import fit_adjustments
from parallel_trainer.interface.requests import Adjusting
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.runtime.adjustments import adjusted
from parallel_trainer.support.errors import InputError
from tests.support.cases import IMAGES, VALUES
from tests.support.lab import blobs, part, read_h5
from tests.support.parts.default import mlp
from tests.support.slow import slow


def overconfident(rows, draw):
    signal = draw.normal(size=rows)
    return expit(3 * signal + 2), (draw.random(rows) < expit(signal - 1)) * 1


def test_two_classes_and_each_label_are_calibrated_as_by_platt():
    draw = np.random.default_rng(0)
    chances, truth = map(np.column_stack, zip(overconfident(5000, draw), overconfident(5000, draw), strict=True))
    platt = [LogisticRegression(C=np.inf).fit(logit(p)[:, None], y) for p, y in zip(chances.T, truth.T, strict=True)]
    expected = np.column_stack(
        [fit.predict_proba(logit(p)[:, None])[:, 1] for fit, p in zip(platt, chances.T, strict=True)]
    )
    binary = ScoredRows("classification", np.column_stack([1 - chances[:, 0], chances[:, 0]]), truth[:, 0])
    for scored, columns, own in ((binary, [1], [0]), (ScoredRows("multilabel", chances, 1.0 * truth), [0, 1], [0, 1])):
        found = adjusted(scored.estimates, scored.task, None, (), fit_adjustments(scored, Adjusting(calibrate=True)))
        assert found["probabilities"][:, columns] == pytest.approx(expected[:, own], abs=2e-3)


@pytest.mark.parametrize("rows", [9, 19, 20, 99])
def test_the_conformal_quantile_counts_the_new_row_and_weights_as_copies(rows):
    errors = np.random.default_rng(0).permutation(rows)[:, None] + 1.0
    scored = ScoredRows("regression", errors, 0 * errors)
    assert fit_adjustments(scored, Adjusting(coverage=0.9))["conformal"]["radius"] == [math.ceil((rows + 1) * 9 / 10)]
    heavy = ScoredRows("regression", errors, 0 * errors, np.where(errors[:, 0] == 2, 1e6, 1))
    assert fit_adjustments(heavy, Adjusting(coverage=0.8))["conformal"]["radius"] == [2]
    with pytest.raises(InputError, match="needs 999 held-out rows"):
        fit_adjustments(scored, Adjusting(coverage=0.999))


def test_intervals_are_fitted_on_all_folds_and_assessed_on_the_others(lab):
    lab.data(x=VALUES["x"], y=VALUES["y"][:, 0])
    run = lab.sweep().run
    table = pd.read_csv(run / "trial-1/out-of-fold.csv")
    errors = (table.prediction - table.target).abs()

    def radius(own):
        return np.sort(own)[math.ceil((len(own) + 1) * 0.8) - 1]

    lab.command("predict", run, "data.npz", "--coverage", 0.8, "--output", "new.csv")
    new = pd.read_csv(lab.path / "new.csv")
    assert [*(new.high - new.prediction), *(new.prediction - new.low)] == pytest.approx([radius(errors)] * 192)
    radii = table.fold.map({fold: radius(errors[table.fold != fold]) for fold in (1, 2, 3)})
    found = lab.command("assess", run, "--coverage", 0.8, "--baselines", "none", "--json").json["coverage"]
    assert (found["covered"]["value"], found["size"]["value"]) == pytest.approx(
        ((errors <= radii).mean(), 2 * radii.mean())
    )
    assert "--coverage gives intervals" in lab.command("assess", run, "--calibrate", status=2).stderr


def study(signal):
    draw, subject = np.random.default_rng(0), np.arange(120) // 6
    x = draw.normal(size=(20, 3))[subject] + draw.normal(size=(120, 3)) + signal * (subject % 2)[:, None]
    return {"x": x, "y": subject % 2, "subject": subject}


def test_a_study_by_subjects_has_its_groups_one_prediction_for_each_and_a_permutation_test(lab):
    data, names = study(2.5), [f"{number:03d}" for number in study(0)["subject"]]
    pd.DataFrame(data["x"]).add_prefix("x").assign(y=data["y"], subject=names).to_csv(lab.path / "t.csv", index=False)
    lab.fit(
        "sklearn.linear_model:LogisticRegression", {"data": {"path": "t.csv", "groups": "subject"}, "split.folds": 2}
    )
    run = lab.sweep().run
    table, folds = (pd.read_csv(run / name, dtype={"group": str}) for name in ("trial-1/out-of-fold.csv", "folds.csv"))
    assert list(table.group) == list(folds.group) == names
    flags = "--per-group", "--permutations", 3, "--calibrate", "--coverage", 0.9, "--baselines", "constant"
    found = lab.command("assess", run, *flags, "--json", hook=lambda: None).json
    means = table.groupby("group").mean()
    assert found["per_group"]["accuracy"]["value"] == accuracy_score(means.target, means.probability_1 > 0.5)
    assert [own["probability"] for own in found["groups"]] == pytest.approx(
        means.filter(like="probability").max(axis=1)
    )
    test, shuffled = found["permutation_test"], lab.sweep(settings={"data.permute_targets": 2}).run
    again = pd.read_csv(shuffled / "trial-1/out-of-fold.csv")
    assert (test["p"], test["shuffled"][2]) == (1 / 4, pytest.approx(accuracy_score(again.target, again.prediction)))
    assert 0.8 < found["coverage"]["covered"]["value"] < 1 and found["calibrated"]["metrics"]["log_loss"]["low"] > 0


@pytest.mark.parametrize("by_group", [True, False])
def test_targets_are_exchanged_among_groups_or_else_within_them(tmp_path, by_group):
    data = study(0) | ({} if by_group else {"y": np.arange(120) % 7 % 2})
    np.savez(tmp_path / "data.npz", **data)
    config = Config(data={"path": "data.npz", "groups": "subject", "permute_targets": 0}, model="mlp")
    permuted = load_source(config, PartLoader(tmp_path, tracks=False)).description.targets.values
    before, after = (own.reshape(20, 6).sum(axis=1).tolist() for own in (data["y"], permuted))
    assert (permuted != data["y"]).any() and sorted(after) == sorted(before) and (after != before) == by_group


@pytest.mark.parametrize("size", [1, 4])
def test_folds_get_their_share_of_rare_labels_and_of_each_tenth_of_a_number(size):
    draw, groups = np.random.default_rng(0), np.arange(1000) // size
    labels, number = draw.random((1000, 8)) < np.geomspace(0.015, 0.4, 8), draw.lognormal(size=1000)
    folds = dealt(strata_of([*labels.T, number], []), groups, [0.2] * 5, 0)
    members = np.column_stack([labels, number > np.quantile(number, 0.9), np.ones(1000)])
    counts = np.array([members[folds == fold].sum(axis=0) for fold in range(5)])
    assert (np.ptp(counts, axis=0) <= 1 + size + counts.mean(axis=0) / 20).all()
    assert (folds == folds[::size].repeat(size)).all()


@pytest.mark.parametrize("seed", range(8))
def test_ten_subjects_of_any_size_give_each_fold_both_classes(seed):
    draw = np.random.default_rng(seed)
    subjects = np.arange(10).repeat(draw.integers(12, 45, 10))
    folds = dealt(strata_of([subjects % 2], [draw.integers(2, size=10)[subjects]]), subjects, [0.2] * 5, seed)
    assert [sorted(set(subjects[folds == fold] % 2)) for fold in range(5)] == [[0, 1]] * 5


def test_a_sweep_is_stratified_on_a_number(lab):
    y = np.exp(blobs(100)["x"][:, 0])
    lab.data(x=blobs(100)["x"], y=y)
    lab.fit("sklearn.linear_model:Ridge", {"split": {"kind": "stratified", "folds": 5}})
    folds = pd.read_csv(lab.train().run / "folds.csv").fold.to_numpy()
    assert [sorted(own) for own in folds[np.argsort(y)].reshape(10, 10).tolist()] == [
        [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    ] * 10


def test_augmented_outputs_are_the_mean_over_the_row_and_its_copies(lab):
    lab.write("own.py", "def mirrored(x, y): return x.flip(1), y\ndef mixed(x, y): return x, y.flip(0)\n")
    lab.config({"evaluation.augment": {"name": "own.py:mirrored", "times": 3}})
    done = lab.train()
    model = mlp(type("Info", (), {"input_shape": (6,), "outputs": 3}), [8], 0.2).eval()
    model.load_state_dict({name: torch.tensor(values) for name, values in done.weights.items()})
    x = torch.tensor(blobs()["x"][done.predictions["rows"]])
    assert done.predictions["outputs"] == pytest.approx(
        ((model(x) + 3 * model(x.flip(1))) / 4).detach().numpy(), abs=1e-6
    )
    assert "changes what is to be predicted" in lab.refusal(settings={"evaluation.augment": "own.py:mixed"})


@slow
@pytest.mark.parametrize("transform", ["flip_and_crop", part("pipelines:OwnGenerator")])
def test_an_export_augments_as_predict_does(lab, transform):
    lab.data(**IMAGES)
    lab.config({"data.transform": transform, "evaluation.augment": 2, "model": "cnn", "train.epochs": 1})
    run = lab.train().run
    assert "agrees with predict" in lab.command("export", run, "--output", "exported").stderr
    for threads in (1, 3):
        lab.command("predict", run, "data.npz", "--output", f"{threads}.h5", "--threads", threads)
    assert read_h5(lab.path / "1.h5")["probabilities"].tolist() == read_h5(lab.path / "3.h5")["probabilities"].tolist()

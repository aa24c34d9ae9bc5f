"""`assess` as a command: its files, what it refuses, and another tool's predictions in `compare`."""

from xml.etree import ElementTree

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import parallel_trainer.analysis.report  # noqa: F401  # so that each command need not import it
from tests.support.lab import part
from tests.support.tables import VISITS, visits

QUICK = "--no-importance", "--baselines", "none"


@pytest.fixture
def table(lab):
    (table := visits()).to_csv(lab.path / "visits.csv", index=False)
    lab.config(VISITS)
    return table


def test_files_hold_the_values_and_users_text_stays_text(lab, table):
    sites = {"east": "=1+1", "north": "50% a_b & \\input{x}", "west": "$x^$ <b>"}
    table.assign(site=table.site.map(sites)).to_csv(lab.path / "visits.csv", index=False)
    words = ["assess", lab.sweep().run, "--output", "paper", "--baselines", "constant", "--no-importance"]
    found, paper = lab.command(*words, "--by", "site", "--json").json, lab.path / "paper"
    assert (
        {path.stem for path in paper.glob("*.pdf")}
        == {path.stem for path in paper.glob("*.svg")}
        == {*("baselines", "roc", "precision-recall", "calibration", "subgroups-1")}
    )
    first = pd.read_csv(paper / "metrics.csv").iloc[0]
    assert [first[f"network{end}"] for end in ("", " low", " high")] == pytest.approx(
        list(found["metrics"]["roc_auc"].values())
    )
    assert "'=1+1" in (paper / "subgroups-1.csv").read_text()
    assert r"50\% a\_b \& \textbackslash{}input\{x\}" in (paper / "subgroups-1.tex").read_text()
    assert set(sites.values()) <= set(ElementTree.parse(paper / "subgroups-1.svg").getroot().itertext())


def test_what_cannot_be_done_is_refused_or_said(lab, table):
    run = lab.sweep().run
    for words, message in [
        (["--threshold", "recall=90"], "sensitivity=0.9"),
        (["--by", "visit"], "takes up to 50"),
        (["--by", "sites"], '"site"'),
        (["--metric", "auc"], '"roc_auc"'),
        (["--baselines", "liner"], '"linear"'),
        (["--baselines", "sklearn.pipeline:Pipeline"], "called without arguments"),
    ]:
        assert message in lab.command("assess", run, *words, status=2).stderr
    expected = lab.command("assess", run, "--json", *QUICK).json["metrics"]
    (lab.path / "visits.csv").rename(lab.path / "moved.csv")
    without = lab.command("assess", run, "--json").json
    assert without["metrics"] == expected
    assert without["baselines"]["constant"]["metrics"]
    assert "--set data.path" in without["baselines"]["linear"]["verdict"]


def test_whatever_flatters_or_lies_beside_the_scores_is_said_with_them(lab, table):
    lab.write("own.py", "def errors(outputs, targets):\n    return (outputs.argmax(1) != targets).float().mean()\n")
    settings = {"evaluation.report": "best", "split.inner": 0, "split.test": 0.2}
    settings["metrics"] = ["roc_auc", {"name": "own.py:errors", "weighted": False}]
    done, words = lab.sweep(settings=settings), ["--no-importance", "--baselines", "constant", "--output", "paper"]
    found = lab.command("assess", done.run, "--json", "--metric", "errors", *words).json
    assert "these folds chose its epoch" in found["baselines"]["constant"]["verdict"]
    for name in ("metrics.tex", "baselines.tex", "score.tex", "summary.txt"):
        assert "optimistic" in (lab.path / "paper" / name).read_text()
    said = " ".join(found["notes"] + found["warnings"])
    assert f"roc_auc {done.json['trials'][0]['test_mean']['roc_auc']:.3g}" in said
    assert "data.weights does not reach errors" in said
    assert "baselines are tested by roc_auc" in said


def test_a_subgroup_that_is_ranked_across_folds_is_named(lab, table):
    table.assign(site=table.site.mask(table.index < 9, "rare")).to_csv(lab.path / "visits.csv", index=False)
    found = lab.command("assess", lab.sweep().run, "--json", "--by", "site", *QUICK).json
    assert [text.partition(",")[0] for text in found["warnings"]] == ['Where site is "rare"']
    assert found["subgroups"]["site"]["rare"]["roc_auc"]["high"] <= 1


def test_the_groups_of_a_released_folder_come_from_its_data(lab, table):
    run = lab.sweep().run
    expected = lab.command("assess", run, "--json", *QUICK).json
    for path in run.glob("trial-1/fold-*/predictions.h5"):
        with h5py.File(path, "a") as file:
            del file["groups"]
    assert lab.command("assess", run, "--json", *QUICK).json == expected


def test_one_fold_of_a_dataset_gets_what_suits_it(lab):
    lab.config({"data": {"dataset": part("pipelines:Points")}, "split": {"holdout": 0.4}})
    found = lab.command("assess", lab.train().run, "--json").json
    constant = found["baselines"]["constant"]
    assert constant["p"] is None
    assert constant["difference"]["value"] == pytest.approx(
        found["score"]["value"] - constant["metrics"]["accuracy"]["value"]
    )
    assert "not a Dataset" in found["baselines"]["boosting"]["verdict"]


def test_another_tool_takes_the_folds_and_is_compared_on_them(lab, table):
    run = lab.sweep().run
    folds, y = pd.read_csv(run / "folds.csv"), table.outcome == "yes"
    assert folds.visit.tolist() == table.visit.tolist()
    chances = cross_val_predict(
        LogisticRegression(), table[["dose"]], y, cv=PredefinedSplit(folds.fold), method="predict_proba"
    )[:, 1]
    other = folds.assign(probability_yes=chances, prediction=np.where(chances > 0.5, "yes", "no"))

    def compared(frame, *more, status=0):
        frame.to_csv(lab.path / "other.csv", index=False)
        return lab.command("compare", run, "other.csv", "--json", *more, status=status).json

    def by_fold(function, given):
        return pytest.approx(
            [
                function(y[own], given[own], sample_weight=table.weight[own])
                for own in (folds.fold.to_numpy() == np.c_[1:5])
            ]
        )

    assert compared(other.drop(columns="row")[::-1])["b"]["scores"] == by_fold(roc_auc_score, chances)
    assert compared(other[["prediction"]], "--metric", "accuracy")["b"]["scores"] == by_fold(
        accuracy_score, chances > 0.5
    )
    assert "needs the columns probability_no" in compared(other[["prediction"]], status=2)["error"]
    assert "folds.csv" in compared(other.assign(fold=folds.fold % 4 + 1), status=2)["error"]
    assert compared(other.assign(outcome=y * 1))["b"]["scores"] == by_fold(roc_auc_score, chances)
    for changed, message in [
        ({"target": np.roll(table.outcome, 1)}, "in the order of the rows"),
        ({"outcome": np.roll(y, 1)}, "in the order of the rows"),
        ({"row": folds.row[::-1].to_numpy()}, "visit v0 is row 0"),
        ({"probability_no": 0.5}, "add up to"),
    ]:
        assert message in compared(other.assign(**changed), status=2)["error"]
    for given, endings in [
        (chances, []),
        (1 - chances, ["not reversed, as those of another class would be."]),
        (np.random.default_rng(0).permutation(chances), ["in the rows' order."]),
        (chances.round(), ["Give probabilities."]),
    ]:
        said = [text for text in compared(other.assign(probability_yes=given))["cautions"] if "other.csv" in text]
        assert len(said) == len(endings) and all(map(str.endswith, said, endings))
    assert lab.command("compare", run / "trial-1/out-of-fold.csv", run, "--json").json["difference"] == 0


def test_folds_in_time_list_their_training_rows(lab):
    done = lab.train(settings={"split": {"kind": "time_series", "folds": 2}})
    folds = pd.read_csv(done.run / "folds.csv")
    assert folds.fold.tolist() == [-1] * 32 + [1] * 32 + [2] * 32
    assert (folds.train_1.tolist(), folds.train_2.sum()) == ([1] * 32 + [0] * 64, 64)

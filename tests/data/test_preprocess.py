"""`data.preprocess` is fitted on a fold's training rows alone, and goes wherever the fold's model goes."""

import runpy

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from parallel_trainer.data.folds import FoldId
from parallel_trainer.storage.run.folder import RunFolder
from tests.support.lab import blobs, part, read_h5
from tests.support.slow import one_in, slow
from tests.support.tables import VISITS, visits

ROTATED = {"data.preprocess": {"name": "sklearn.decomposition:PCA", "args": {"n_components": 3}}}


def steps_of(folder):
    path = folder / "preprocess.skops"
    return skops.io.load(path, trusted=skops.io.get_untrusted_types(file=path))


def test_a_fit_gets_what_a_scikit_learn_pipeline_would_give_it(lab):
    x, y = blobs().values()
    lab.fit("sklearn.linear_model:LogisticRegression", ROTATED)
    done = lab.train()
    rows = RunFolder(done.run).splits().folds[FoldId(1)]
    expected = make_pipeline(PCA(3), LogisticRegression()).fit(x[rows.train], y[rows.train])
    assert done.predictions["outputs"] == pytest.approx(expected.predict_proba(x[rows.held_out]), abs=1e-4)


def test_held_out_rows_change_neither_the_transformer_nor_a_weight(lab):
    table = visits().assign(fold=np.arange(180) // 3 % 3)
    settings = {"split": {"column": "fold"}, "data.preprocess": part("steps:encoded_and_rotated")}
    lab.config(VISITS | settings | {"evaluation.report": "best", "train.epochs": 2})

    def trained(changed):
        others = table.assign(dose=table.dose * 9, site="south", outcome=table.outcome.to_numpy()[::-1])
        table.mask(changed, others, axis=0).to_csv(lab.path / "visits.csv", index=False)
        done = lab.train()
        ((columns, rotation),) = (own.named_steps.values() for own in steps_of(done.folder))
        arrays = [
            rotation.components_,
            *columns.named_transformers_["targetencoder"].encodings_,
            *done.weights.values(),
        ]
        return [own.tobytes() for own in arrays]

    before = trained(table.fold < 0)
    assert trained(table.fold == 0) == before
    assert trained(table.fold == 1) != before


def test_the_trials_of_a_sweep_share_one_fit_and_test_gives_their_bits(lab):
    grid = {"seed": [1, 2], "optimizer.lr": [0.1, 0.01]}
    lab.config({"data.preprocess": part("steps:Centred"), "grid": grid, "split": {"folds": 2, "test": 0.2}})
    done = lab.sweep(threads=2)
    assert len((lab.path / "fits.txt").read_text().split()) == 2 + 2  # the check fits the first fold twice
    assert not (done.run / ".preprocess").exists()
    tested = lab.command("test", done.run, "--trial", 1, "--json").json["folds"]
    paths = dict.fromkeys(["weights", "predictions"])
    assert [fold | paths for fold in tested] == [fold | paths for fold in done.json["folds"][:2]]


@slow
def test_its_arguments_can_be_searched_and_replayed(lab):
    lab.config(ROTATED | {"grid": {"data.preprocess.args.n_components": [2, 4]}})
    done = lab.sweep(threads=2)
    assert [steps_of(done.run / f"trial-{n}/fold-2")[0].n_components_ for n in (1, 2)] == [2, 4]
    assert lab.command("replay", done.run, "--json").json["fingerprint"] == done.json["fingerprint"]


@pytest.mark.parametrize(
    "preprocess",
    one_in(3, [ROTATED["data.preprocess"], part("steps:passing_text_on"), part("steps:encoded_and_rotated")]),
)
def test_an_export_of_seeds_with_a_calibration_writes_what_predict_does(lab, preprocess):
    visits().to_csv(lab.path / "visits.csv", index=False)
    new = visits(40).assign(site=["south", "east"] * 20).drop(columns="outcome")
    new.to_csv(lab.path / "new.csv", index=False)
    settings = {"data.preprocess": preprocess, "grid.seed": [1, 2], "split.folds": 2, "train.epochs": 2, "model": "mlp"}
    lab.config(VISITS | settings)
    run, flags = lab.sweep().run, ("--calibrate", "--coverage", 0.8)
    assert '"south"' in lab.command("predict", run, "new.csv", "--output", "ours.csv", *flags).stderr
    assert "agrees with predict" in lab.command("export", run, "--output", "exported", *flags).stderr
    assert '"south"' in lab.python("exported/load.py", "new.csv", "--output", "theirs.csv").stderr
    assert (lab.path / "theirs.csv").read_text() == (lab.path / "ours.csv").read_text()
    assert list(pd.read_csv(lab.path / "ours.csv")) == "visit row prediction probability_no probability_yes set".split()
    with pytest.warns(UserWarning, match="south"):
        found = runpy.run_path(str(lab.path / "exported/load.py"))["predict_all"](new)
    lab.command("predict", run, "new.csv", "--output", "ours.h5", *flags)
    assert found["probabilities"].tolist() == read_h5(lab.path / "ours.h5")["probabilities"].tolist()
    readme = (lab.path / "exported/README.md").read_text()
    assert "outcome (no or yes) from age, dose, noise, site of visits.csv" in readme and "- roc_auc: 0." in readme
    assert "skops==" in (lab.path / "exported/requirements.txt").read_text()


@pytest.mark.parametrize(
    "case",
    [
        ("lambda", "cannot be saved without pickle"),
        ("noise", "two different results"),
        ("fewer rows", "must keep every row"),
        ("text", "gave a str"),
    ],
    ids=lambda case: case[0],
)
def test_a_transformer_that_cannot_be_right_is_refused_before_training(lab, case):
    lab.config({"data.preprocess": {"name": part("steps:faulty"), "args": {"kind": case[0]}}})
    assert case[1] in lab.refusal(out="run")
    assert not (lab.path / "run").exists()

"""The built-in model for tables, and what it implies for the rest of a config."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import parallel_trainer as pt
from parallel_trainer.models.built_in import NumberEmbedding


def visits(rows=200, seed=0):
    """Only whether `test` is missing tells the label, and only `ward` the cost."""
    draw = np.random.default_rng(seed)
    label, ward = np.arange(rows) % 2, draw.integers(3, size=rows)
    table = {"test": np.where(label, np.nan, draw.normal(size=rows)), "age": draw.normal(50, 9, rows)}
    return pd.DataFrame(table | {"ward": np.array(list("abc"))[ward], "label": label, "cost": 1e4 + 500.5 * ward})


def configured(lab, data, **settings):
    visits().to_csv(lab.path / "visits.csv", index=False)
    config = {"data": {"path": "visits.csv", **data}, "model": "table", "split": {"folds": 2}, **settings}
    lab.write("config.yaml", json.dumps(config))


def test_a_number_is_embedded_by_interpolating_between_quantiles_of_the_distinct_values():
    trained = torch.stack([torch.tensor([0.0] * 90 + [0.1, 0.2, 3, 9, torch.nan] * 2), torch.linspace(-2, 2, 100)], 1)
    layer, x = NumberEmbedding(2, 6, 3), torch.tensor([[-50.0, 0.3], [0.15, torch.nan], [4.0, 1e30]])
    layer.place_knots(trained)
    layer.missing.data.fill_(7)
    layer.bumps.data.normal_(generator=torch.Generator().manual_seed(0))
    found, known = layer(x).detach().numpy(), np.nan_to_num(x.double().numpy())
    assert found[..., 0] == pytest.approx(known / np.sqrt(1 + (known / 3) ** 2), abs=1e-5)
    for column, size in np.ndindex(2, 3):
        knots = np.nanquantile(np.unique(trained[:, column]), np.linspace(0, 1, 7))
        rises, bumps = (own[column, :, size].detach().double().numpy() for own in (layer.rises, layer.bumps))
        levels = 3 * (np.cumsum([0, *rises]) + bumps * (1, 6 / 100)[column])
        expected = np.interp(known[:, column], knots, levels - (levels[0] + levels[-1]) / 2)
        assert found[:, column, 1 + size] == pytest.approx(expected + 7 * x[:, column].isnan().numpy(), abs=1e-4)


def test_a_missing_value_is_information_also_in_the_export(lab):
    configured(lab, {"targets": "label", "exclude": ["cost"]}, train={"epochs": 20})
    done = lab.sweep()
    assert "Stacked: 16 of 16" in done.stderr
    assert all(fold["metrics"]["accuracy"] > 0.98 for fold in done.json["folds"])
    new = visits(20, 1)
    new.loc[0, "ward"], new.loc[1, "age"] = "never seen", np.nan
    new.to_csv(lab.path / "new.csv", index=False)
    lab.command("predict", done.run, "new.csv", "--output", "ours.csv")
    assert pd.read_csv(lab.path / "ours.csv").prediction.tolist() == new.label.tolist()
    lab.command("export", done.run, "--output", "exported")
    lab.python("exported/load.py", "new.csv", "--output", "theirs.csv")
    assert (lab.path / "theirs.csv").read_text() == (lab.path / "ours.csv").read_text()


def test_the_config_overrides_what_the_model_implies(lab):
    data = {"targets": "cost", "inputs": ["ward"], "task": "regression"}
    configured(
        lab,
        data,
        train={"epochs": 12, "ema": None, "drop_last": False},
        split={"folds": 2, "inner": 0.2, "group_duplicates": False},
    )
    done = lab.train()
    used = json.loads((done.run / "trial-1/config.json").read_text())
    assert (used["train"]["ema"], used["split"]["bag"], used["optimizer"]["betas"]) == (None, None, [0.9, 0.95])
    assert done.fold["metrics"]["rmse"] < 50
    assert lab.command("replay", done.run, "--json").json["fingerprint"] == done.json["fingerprint"]


def test_the_estimators_take_it_by_name():
    known, new = visits(), visits(30, 1)
    classifier = pt.TrainerClassifier("table", epochs=20).fit(known[["test", "age", "ward"]], known.label)
    assert len(classifier.module_) == 8 and classifier.score(new[["test", "age", "ward"]], new.label) > 0.95
    x = known[["age", "test"]].to_numpy()  # with NaN
    assert pt.TrainerRegressor("table", epochs=8).fit(x, known.age).score(x, known.age) > 0.9


def test_the_bag_is_no_larger_than_the_classes_allow(lab):
    visits(40).assign(label=np.arange(40) % 8).to_csv(lab.path / "few.csv", index=False)
    lab.command("init", "few.csv", "--target", "label", "--set", "data.task=classification", "--output", "few.yaml")
    done = lab.command("train", "few.yaml", "--threads", 1, "--json", "--set", "train.epochs=1")
    assert json.loads((done.run / "trial-1/config.json").read_text())["split"]["bag"] == 2

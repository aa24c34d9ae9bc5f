"""`inspect` and `init`."""

import re

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from parallel_trainer.config.loading import read_config
from parallel_trainer.quickstart.init import write_first_config
from parallel_trainer.quickstart.inspect import inspect_path
from parallel_trainer.support.errors import InputError
from tests.support.lab import blobs

X, Y = blobs().values()
ROWS = np.arange(96)

PASSENGERS = pd.DataFrame(
    {
        "PassengerId": ROWS + 1,
        "fate": np.array(["lost", "saved", "stayed"])[Y],
        "name\nmodel: x": [f"Person, no. {row}b" for row in ROWS],
        "ticket": [f"PC {row}" if row % 3 == 0 else str(7000 + 3 * row) for row in ROWS],
        "age": np.where(ROWS % 8, X[:, 0], np.nan),
        "fare": X[:, 1],
        "siblings": np.array(["0", "1", "2", "3+"])[ROWS % 4],
        "ship": "one",
        "boat": 10 * Y + 5,
    }
)


def init(path, *targets, **overrides):
    said, output = [], path.with_name("first.yaml")
    write_first_config(path, targets, output, overrides, said.append)
    return read_config(output).document, [notice.text for notice in said if notice.warning]


def test_init_leaves_out_what_is_no_input_and_warns_of_a_giveaway(tmp_path):
    PASSENGERS.to_csv(tmp_path / "t.csv", index=False)
    config, warnings = init(tmp_path / "t.csv")
    assert config["data"] == {
        "path": "t.csv",
        "targets": "fate",
        "id": "PassengerId",
        "exclude": ["name model: x", "ticket", "ship"],
        "categorical": ["siblings"],
        "task": "classification",
        "normalize": "standard",
    }
    assert ['taken to be "fate"' in warnings[0], '"boat" alone gives' in warnings[1], len(warnings)] == [True, True, 2]
    assert '# "ticket" is left out' in (tmp_path / "first.yaml").read_text()


def test_the_search_that_init_offers_begins_with_the_default(lab):
    PASSENGERS.to_csv(lab.path / "t.csv", index=False)
    init(lab.path / "t.csv", "fate", **{"split.bag": 2, "train.epochs": 1})
    lab.write("search.yaml", re.sub(r"(?m)^# (?=grid:|evaluation:|  )", "", (lab.path / "first.yaml").read_text()))
    alone, searched = (lab.command("sweep", own, "--folds", 1, "--json").json for own in ("first.yaml", "search.yaml"))
    fingerprints = {fold["trial"]: fold["fingerprint"] for fold in searched["folds"]}
    assert len(set(fingerprints.values())) == 6
    assert fingerprints[1] == alone["folds"][0]["fingerprint"]


def test_init_does_not_hide_one_bad_cell(tmp_path):
    PASSENGERS.astype({"fare": object}).replace({"fare": {X[4, 1]: "oops"}}).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match='line 7: column "fare" has "oops"'):
        init(tmp_path / "t.csv", "fate")
    assert not (tmp_path / "first.yaml").exists()


def test_init_finds_the_arrays_the_groups_and_the_row_axis(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"set/signal": np.ones((20, 3, 96)), "set/size": X[:, 0], "subject": ROWS // 8, "units": [1, 2]})
    with pytest.raises(InputError, match="--target"):
        init(tmp_path / "a.h5")
    config, _ = init(tmp_path / "a.h5", "set/size", **{"train.epochs": 2})
    assert (config["data"]["row_axis"], config["data"]["normalize_targets"]) == ({"set/signal": 2}, "standard")
    assert (config["model"]["name"], config["split"]["kind"], config["train"]["epochs"]) == ("cnn", "group", 2)


def test_init_then_sweep_gives_a_score_and_init_overwrites_nothing(lab):
    for row in range(20):
        (lab.path / f"shades/{row % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 200 * (row % 2) + row).save(lab.path / f"shades/{row % 2}/{row}.png")
    assert lab.command("init", "shades", "--json").json["config"] == "shades.yaml"
    done = lab.command("sweep", "shades.yaml", "--folds", 1, "--threads", 1, "--json")
    assert done.fold["metrics"]["accuracy"] == 1
    assert "with 1 finished fold" in lab.command("inspect", done.run).stdout
    assert lab.command("inspect", done.json["run"], "--json").fold == done.fold
    lab.write("shades.yaml", "edited")
    assert "exists already" in lab.command("init", "shades", status=2).stderr
    assert (lab.path / "shades.yaml").read_text() == "edited"


def test_inspect_shows_shapes_types_classes_and_missing_values(lab):
    PASSENGERS.to_csv(lab.path / "t.csv", index=False)
    entries = {entry["name"]: entry for entry in lab.command("inspect", "t.csv", "--json").json["entries"]}
    assert entries["fate"]["classes"] == {"lost": 32, "saved": 32, "stayed": 32}
    assert (entries["age"]["type"], entries["age"]["missing"]) == ("number", 12)
    assert 'has "PC 0"' in entries["ticket"]["problem"]
    lab.data(x=X, y=Y, z=X.astype(complex))
    x, y, z = inspect_path(lab.path / "data.npz", {}).entries
    assert (x.shape, x.type, x.low, y.distinct) == ((96, 6), "float32", X.min(), 3)
    assert "real numbers" in z.problem
    assert "96×6" in lab.command("inspect", "data.npz").stdout

"""`predict` and `test` on new rows for a Dataset, and DataFrames in the Python API."""

import csv

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from parallel_trainer.api.objects import Objects, new_rows
from parallel_trainer.config.keys import with_settings
from parallel_trainer.config.schema import Config
from parallel_trainer.data.loading import load_source
from parallel_trainer.inference.predict import predict_rows
from parallel_trainer.interface.requests import Adjusting, ModelRequest
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.support.errors import InputError
from tests.support.lab import blobs, read_h5

X, Y = blobs().values()

ROWS = """
import numpy as np, torch
def rows(path):
    arrays = np.load(path)
    return torch.utils.data.TensorDataset(*(torch.tensor(arrays[name]) for name in "xy" if name in arrays))
def first_ten():
    return torch.utils.data.Subset(rows("data.npz"), range(10))
"""


def predicted(run, data):
    return predict_rows(ModelRequest(run), new_rows(data), None, Adjusting(), print)


def test_a_dataset_run_takes_a_path_a_callable_or_an_object(lab):
    lab.write("rows.py", ROWS)
    lab.data(x=X, y=Y, name=np.arange(96) + 500)
    np.savez(lab.path / "new.npz", x=X[:10], name=np.arange(10) + 900)
    dataset = {"name": "rows.py:rows", "args": {"path": "data.npz"}}
    done = lab.train(settings={"data.dataset": dataset, "data.id": "name"})
    held_out = done.predictions["rows"][done.predictions["rows"] < 10]
    expected = torch.tensor(done.predictions["outputs"][: len(held_out)]).softmax(1)

    for data in ("new.npz", "rows.py:first_ten"):
        lab.command("predict", done.run, data, "--output", "out.h5")
        np.testing.assert_allclose(read_h5(lab.path / "out.h5")["probabilities"][held_out], expected, atol=1e-6)
    bare = predicted(done.run, torch.utils.data.Subset(torch.tensor(X), range(10)))
    np.testing.assert_allclose(bare.probabilities[held_out], expected, atol=1e-6)
    lab.command("predict", done.run, "new.npz", "--output", "out.csv")
    assert [line["name"] for line in csv.DictReader((lab.path / "out.csv").open())][:2] == ["900", "901"]
    words = "test", done.run, "--data", "rows.py:first_ten"
    assert "was trained on 8 of the 10 rows" in lab.command(*words, status=2).stderr
    scored = lab.command(*words, "--set", "split.allow_overlap=true", "--json").fold["test_metrics"]
    assert scored["accuracy"] == np.mean(bare.predictions == Y[:10])
    with pytest.raises(InputError, match="Give a Dataset"):
        predicted(done.run, X)


def source_of(data, groups=None, **keys):
    objects = Objects()
    config = Config.model_validate(with_settings({"data": keys, "model": "mlp"}, objects.arrays(data, groups)))
    return load_source(config, PartLoader(None, objects.named))


def test_a_dataframe_is_a_table_whose_targets_join_it_by_position():
    frame = pd.DataFrame({"size": X[:, 0], "colour": np.array(["red", None, "tan"])[Y]}, index=np.arange(96)[::-1])
    whole = source_of(frame.assign(kind=Y, who=np.arange(96) // 8), "who", targets="kind")
    apart = source_of((frame, pd.Series(Y, name="kind")), np.arange(96) // 8)
    assert whole.description.digest == apart.description.digest
    assert apart.description.input_shapes == ((4,),)
    assert apart.description.targets.values.tolist() == Y.tolist()
    named = source_of((frame.rename_axis("tag"), Y), id="tag")
    assert named.found["inputs"] == ["size", "colour"] and named.description.ids[0] == 95
    with pytest.raises(InputError, match='has a column "kind" already'):
        source_of((frame.assign(kind=Y), pd.Series(Y, name="kind")))


def test_a_list_of_rows_of_different_lengths_is_padded():
    source = source_of(([X[row, : 1 + row % 3] for row in range(96)], Y))
    assert source.description.input_shapes == ((3,), ())


def test_a_table_run_takes_a_dataframe_columns_or_a_matrix(lab):
    frame = pd.DataFrame(X.astype(float)).add_prefix("c")
    frame.assign(y=Y).to_csv(lab.path / "t.csv", index=False)
    run = lab.train(settings={"data.path": "t.csv"}).run
    expected = predicted(run, lab.path / "t.csv").probabilities
    for data in (frame.iloc[:, ::-1], dict(frame.items()), X):
        np.testing.assert_array_equal(predicted(run, data).probabilities, expected)


RAGGED = """
import torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 3)
    def forward(self, steps, steps_lengths):
        return super().forward(steps.sum(1, keepdim=True) / steps_lengths[:, None])
"""


def test_ragged_rows_keep_the_promise_and_new_ones_may_have_any_length(lab):
    with h5py.File(lab.path / "a.h5", "w") as file:
        file["y"], x = Y, file.create_dataset("x", 96, h5py.vlen_dtype(np.float32))
        for row in range(96):
            x[row] = 5 + X[row, : 1 + row % 3]
    lab.write("net.py", RAGGED)
    lab.config({"data": {"path": "a.h5", "inputs": {"steps": "x"}, "normalize": "standard"}, "model": "net.py:Net"})
    run = lab.check_promise(threads=(3,)).run
    ragged, even = predicted(run, [X[0], X[1, :2]]).probabilities, predicted(run, [X[1, :2]]).probabilities
    np.testing.assert_allclose(ragged[1:], even, atol=1e-6)
    lab.command("export", run, "--output", "exported")
    lab.write(
        "use.py",
        "import sys, numpy; sys.path.insert(0, 'exported'); import load; "
        f"print(load.predict(numpy.array({[[*X[1, :2].tolist(), 0]]}), [2])[1].tolist())",
    )
    np.testing.assert_allclose(lab.python("use.py").json, even, atol=1e-6)


def test_a_category_that_looks_like_a_gap_is_still_itself_in_new_rows(lab):
    frame = pd.DataFrame({"pain": np.array(["None", "mild", "bad"])[Y], "y": Y})
    frame.to_csv(lab.path / "t.csv", index=False)
    run = lab.train(settings={"data.path": "t.csv"}).run
    np.testing.assert_allclose(
        predicted(run, frame[:1]).probabilities, predicted(run, frame).probabilities[:1], atol=1e-6
    )

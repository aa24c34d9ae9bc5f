"""An export is the model: it reads what `predict` reads, warns as it does, and is proven when it is written."""

import runpy

import numpy as np
import pandas as pd
import pytest
import torch

from parallel_trainer.runtime.predicting import Predictor
from tests.support.lab import blobs, forked, part, read_h5
from tests.support.parts import traps
from tests.support.slow import one_in, slow

X, Y = blobs()["x"], blobs()["y"]
KINDS = {
    "a collate function": {"data.collate": part("traps:rescaled")},
    "extra state": {"model": part("traps:Tempered")},
    "complex128": {"model": part("traps:Spectral"), "train.precision": "float64"},
    "sparse and unsaved tensors": {"model": part("traps:Graph")},
    "scripted": {"model": part("traps:scripted")},
    "observers": {"model": part("traps:quantized"), "train.shard_size": None},
    "noise in evaluation": {"model": part("traps:Variational")},
}
IN_THE_TRAINER = """
import sys
from torch import nn
from parallel_trainer import ModelInfo

class Net(nn.Linear):
    def __init__(self, info: ModelInfo):
        super().__init__(info.input_shape[0], info.outputs)

    def forward(self, x):
        return super().forward(x) * (1 + ("click" in sys.modules))
"""
WITH_PUBLIC_NAMES = """
from torch import nn
from parallel_trainer import CumulativeSum, ModelInfo

class Net(nn.Module):
    def __init__(self, info: ModelInfo):
        super().__init__()
        self.sum, self.head = CumulativeSum(), nn.Linear(info.input_shape[0], info.outputs)

    def forward(self, x):
        return self.head(self.sum(x)[0])
"""
PRETRAINED = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def save_pretrained(self, folder):
        folder.mkdir(parents=True)
        torch.save(self.state_dict(), folder / "model.pt")

    @classmethod
    def from_pretrained(cls, folder):
        model = cls()
        model.load_state_dict(torch.load(f"{folder}/model.pt"), assign=True)
        return model
"""


def exported(lab, run):
    assert "agrees with predict" in lab.command("export", run, "--output", "exported").stderr
    return runpy.run_path(str(lab.path / "exported/load.py"))["predict"]


def predicted(lab, run, data):
    lab.command("predict", run, data, "--output", "predicted.h5")
    return read_h5(lab.path / "predicted.h5")["probabilities"]


@pytest.mark.parametrize("kind", one_in(2, KINDS))
def test_each_kind_of_model_is_scored_and_exported_as_it_was_trained(lab, kind):
    lab.config(KINDS[kind])
    done = lab.train()
    assert lab.command("test", done.run, "--json").fold["metrics"] == done.fold["metrics"]
    assert "agrees with predict on 16 training rows" in lab.command("export", done.run, "--output", "exported").stderr


def test_a_model_that_trained_channels_last_is_exported_so(lab):
    lab.data(**(data := blobs(96, (3, 8, 8))))
    run = lab.train(settings={"model": "cnn", "train.channels_last": True}).run
    np.testing.assert_array_equal(exported(lab, run)(data["x"])[1], predicted(lab, run, "data.npz"))


def test_a_table_as_pandas_reads_it_gives_what_its_file_gives(lab):
    pain, site = np.array(["None", "mild", "bad"])[Y], np.array(["01", "02"])[np.arange(96) % 2]
    pd.DataFrame({"body  mass": X[:, 0], "pain": pain, "site": site, "y": Y}).to_csv(lab.path / "t.csv", index=False)
    lab.write("new.csv", "Body mass,pain,site\n1,None,01\n2,mild,02\n3,Typo,01\n")
    run = lab.train(settings={"data": {"path": "t.csv", "categorical": ["site"], "normalize": "standard"}}).run
    predict, expected = exported(lab, run), predicted(lab, run, "new.csv")
    for given in (pd.read_csv(lab.path / "new.csv"), lab.path / "new.csv"):
        with pytest.warns(UserWarning) as caught:
            np.testing.assert_allclose(predict(given)[1], expected, atol=1e-6)
        assert any('"Typo"' in str(warning.message) for warning in caught)


def test_a_dataset_is_taken_as_predict_takes_it(lab):
    run = lab.train(settings={"data": {"dataset": part("traps:Tagged")}}).run
    expected, predict = predicted(lab, run, part("traps:Tagged")), exported(lab, run)
    for given in (traps.Tagged(), traps.Tagged().x.numpy()):
        np.testing.assert_allclose(predict(given)[1], expected, atol=1e-6)


def test_without_the_training_data_the_proof_is_on_random_rows(lab):
    run = lab.train().run
    (lab.path / "data.npz").unlink()
    assert "on 16 random rows" in lab.command("export", run, "--output", "exported").stderr


def test_an_export_that_disagrees_fails(lab):
    lab.write("net.py", IN_THE_TRAINER)
    run = lab.train(settings={"model": "net.py:Net"}).run
    assert "differs from predict" in lab.command("export", run, "--output", "exported", status=1, hook=forked).stderr


@slow
def test_an_onnx_graph_takes_any_number_of_rows_and_is_proven(lab):
    lab.config({"model": part("methods:net"), "data.normalize": "standard", "loss": part("methods:ArcFace")})
    run = lab.train().run
    assert "agrees with predict" in lab.command("export", run, "--output", "onnx", "--format", "onnx").stderr
    assert {path.name for path in (lab.path / "onnx/fold-1").iterdir()} == {"model.onnx", "preprocessing.json"}
    assert "save_pretrained" in lab.command("export", run, "--output", "hf", "--format", "huggingface", status=2).stderr


def test_an_export_draws_the_noise_that_predict_draws_and_gives_its_bits(lab):
    run = lab.sweep(settings={"model": part("traps:Variational"), "data.normalize": "standard"}).run
    predict, expected = exported(lab, run), predicted(lab, run, "data.npz")
    assert np.array_equal(predict(X)[1], expected)
    assert not np.array_equal(predict(X[8:])[1], expected[8:])  # other shards, so other noise


def test_an_observer_does_not_carry_one_shard_over_to_the_next():
    model = torch.nn.Sequential(torch.ao.quantization.FakeQuantize()).eval()
    rows = torch.tensor([[100.0, -100.0], [0.3, -0.7]])
    predictor = Predictor(model, lambda position: None, "float32")
    together = predictor.outputs([np.array([0]), np.array([1])], rows.__getitem__)
    assert np.array_equal(together[1:], predictor.outputs([np.array([1])], rows.__getitem__))
    model(rows[:1])
    assert not np.array_equal(together[1:], model(rows[1:]).numpy())


def test_the_copy_stands_in_for_the_trainer_where_the_models_code_imports_it(lab):
    lab.write("net.py", WITH_PUBLIC_NAMES)
    exported(lab, lab.train(settings={"model": "net.py:Net"}).run)


def test_a_model_that_saves_itself_is_loaded_by_from_pretrained(lab):
    lab.write("net.py", PRETRAINED)
    run = lab.train(settings={"model": "net.py:Net", "train.precision": "float64"}).run
    assert "agrees with predict" in lab.command("export", run, "--output", "hf", "--format", "huggingface").stderr
    assert {path.name for path in (lab.path / "hf/fold-1").iterdir()} == {"model.pt", "preprocessing.json"}

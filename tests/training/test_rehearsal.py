"""The rehearsal names what would go wrong, and is silent about code that is right."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal import batch
from parallel_trainer.experiment import experiment
from tests.support.lab import blobs, part

X, Y = blobs()["x"], blobs()["y"]
VALUES, TWO = {"x": X, "y": X[:, 0] * 1.5}, {"x": X, "y": Y % 2}
OWN_LOSS = {"loss": {"name": "model", "args": {"targets_as": "y"}}}
PADDED = blobs(96, (5, 6)) | {"padding": np.arange(5) > Y[:, None]}
UNSPLIT = {"train.shard_size": 16}


def model(name, **args):
    return {"model": {"name": part(f"traps:{name}"), "args": args}}


def loss(name):
    return {"loss": part(f"traps:{name}")}


REFUSED = {
    "backward in forward": (None, model("InnerBackward") | OWN_LOSS, "calls backward() itself"),
    "a loss with a buffer": (None, loss("CentreLoss"), "updates its buffer centre"),
    "a column against a row": (VALUES, loss("log_cosh"), "(4, 1) against (4,)"),
    "the same in torch's loss": (VALUES, {"loss": "torch.nn:HuberLoss"}, "in huber_loss"),
    "the same where torch fails on it": (
        {"x": X, "y": Y % 2 * 2 - 1},
        model("Base", outputs=1) | {"loss": "torch.nn:SoftMarginLoss"},
        "in soft_margin_loss",
    ),
    "a buffer that grows": (None, model("Growing"), "seen changed its shape"),
    "items that are changed in place": (None, {"data": {"dataset": part("traps:InPlace")}}, "clone it first"),
    "a large float64 buffer": (None, model("Offset", offset=-76543210.123), "offset in double precision"),
    "a training_step": (None, model("LikeLightning"), "training_step, which may be meant"),
    "indices for signs": (
        {"x": X, "y": Y % 2 * 2 - 1},
        model("ending_in", end="nothing", outputs=1) | loss("hinge"),
        "data.encode_labels",
    ),
    "shares of unknown meaning": (TWO, model("Product") | loss("focal"), "Set model.returns"),
}
FAULTS = {
    "a placeholder": (None, {"model": {"name": part("traps:Base")}, "data.cache": "${cache}"}, "${cache}"),
    "soft labels as a regression": (
        {"x": X, "y": np.eye(3)[Y] * 0.7 + 0.1},
        {"loss": "torch.nn:CrossEntropyLoss"},
        "takes the outputs as logits",
    ),
    "a counter of steps": (None, model("Annealed"), "changes model.steps"),
    "layers in a list": (None, model("Listed"), "nn.ModuleList"),
    "two softmaxes": (None, model("ending_in", end="softmax", outputs=3), "applies another"),
    "nll_loss of logits": (None, {"loss": "torch.nn:NLLLoss"}, "expects log-probabilities"),
    "a logit that is regressed": (TWO, model("ending_in", end="nothing", outputs=1) | loss("log_cosh"), "data.task"),
    "a metric that broadcasts": (VALUES, {"metrics": [part("traps:mean_error")]}, "mean_error broadcasts"),
    "targets beyond float32": ({"x": X, "y": X[:, 0].astype(float) + 7e7}, {}, "data.normalize_targets"),
    "ordinal logits": (None, model("Base", outputs=2) | loss("ordinal") | {"metrics": []}, "2 outputs for 3 classes"),
    "a warm-up that ends late": (None, model("LateWarmUp"), "changes model.steps"),
    "a buffer in rounds": (None, model("Usage") | UNSPLIT | {"train.batches_per_round": 2}, "miss all but a round's"),
    "a mean kept from the first call": (None, model("FirstMean"), "kept from the first call"),
}
FRAMES = {"signal": (X[:, :5] * 900).astype(np.int16), "age": X[:, 5:], "y": Y}
TOKENS = {"x": (np.abs(X) * 3).astype(np.uint8), "y": Y}
CORRECTED = {
    "integers that are not scaled": (
        FRAMES,
        model("TwoInputs") | {"data.inputs": ["signal", "age"], "data.normalize": "standard"},
        {"data.input_types.signal": "float"},
    ),
    "integers for a linear layer": ({"x": (X * 3).astype(int), "y": Y}, model("Base"), {"data.input_types.x": "float"}),
    "a mask for attention": (
        PADDED,
        model("Attending") | {"data.inputs": ["x", "padding"]},
        {"data.input_types.padding": "bool"},
    ),
    "a mask to fill by": (
        PADDED,
        model("Filling") | {"data.inputs": ["x", "padding"]},
        {"data.input_types.padding": "bool"},
    ),
    "tokens in bytes": (TOKENS, model("Embedding", cast=False), {"data.input_types.x": "integer"}),
    "tokens that would be scaled": (
        TOKENS,
        model("Embedding", cast=True) | {"data.normalize": "standard"},
        {"data.input_types.x": "integer"},
    ),
    "labels taken for values": (
        None,
        model("ending_in", end="sigmoid", outputs=1) | loss("bce") | {"data": {"dataset": part("traps:float_labels")}},
        {"data.task": "classification"},
    ),
    "a binary loss that squeezes": (TWO, {"model": "mlp"} | loss("squeezing_bce"), {"loss.targets": "float"}),
    "torch's loss of signs": (
        {"x": X, "y": Y % 2 * 2 - 1},
        model("Flat") | {"loss": "torch.nn:SoftMarginLoss"},
        {"data.encode_labels": False},
    ),
    "a model in double precision": (None, model("in_double"), {"train.precision": "float64"}),
}
WARNED = {
    "rows that are mixed in evaluation": (None, UNSPLIT | model("Centring"), "follow evaluation.shard_size"),
    "noise that stays on": (None, model("Shuffling"), "could not compare"),
}
SILENT = {
    "a count that changes nothing": (None, model("Counted")),
    "a frozen teacher": (None, model("Distilled") | {"model.frozen": ["teacher"]}),
    "logits that begin from 0 to 1": (TWO, model("Mean") | loss("logistic")),
    "a gradient penalty": (None, model("GradientPenalty") | OWN_LOSS),
    "noise and dropout": (None, model("Variational")),
    "a buffer, unsplit": (None, model("Usage") | UNSPLIT),
    "a small float64 buffer": (None, model("Offset", offset=0.1)),
    "all pairs, unsplit": (VALUES, loss("pairwise") | UNSPLIT | {"evaluation.shard_size": 64}),
    "a mask": (PADDED, model("Attending") | {"data.inputs": ["x", "padding"], "data.input_types": {"padding": "bool"}}),
    "a transformer": (blobs(96, (5, 6)), {"model": part("models:Transformer")}),
}


def configure(lab, data, settings):
    lab.data(**data or blobs())
    lab.config(settings | {"train.epochs": 1})


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(lab, name):
    configure(lab, *REFUSED[name][:2])
    assert REFUSED[name][2] in lab.refusal()


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_refused_unless_it_is_asked_for(lab, name):
    configure(lab, *FAULTS[name][:2])
    assert FAULTS[name][2] in lab.refusal()
    assert any(FAULTS[name][2] in own for own in lab.train(settings={"train.strict": False}).json["warnings"])


@pytest.mark.parametrize("name", CORRECTED)
def test_it_corrects_what_has_one_reading_and_says_so(lab, name):
    data, settings, right = CORRECTED[name]
    configure(lab, data, settings)
    done, told = lab.train(), lab.train(settings=right)
    assert done.bits() == told.bits() and not done.json["warnings"]
    assert all(f"({key})." in done.stderr and f"({key})." not in told.stderr for key in right)
    assert lab.command("test", done.run, "--json").fold["metrics"] == done.fold["metrics"]


@pytest.mark.parametrize("name", WARNED)
def test_it_warns(lab, name):
    configure(lab, *WARNED[name][:2])
    assert any(WARNED[name][2] in warning for warning in lab.train().json["warnings"])


@pytest.mark.parametrize("name", SILENT)
def test_it_gives_no_false_alarm(lab, name):
    configure(lab, *SILENT[name])
    done = lab.train()
    assert done.json["warnings"] == []
    assert "give plain PyTorch's loss" in done.stderr


def test_it_does_not_change_the_result(lab):
    def without_rehearsal():
        experiment.check_in_fork = lambda folds, gpu, debug: [Findings() for _ in folds]

    lab.config(model("Variational") | {"data": {"dataset": part("traps:Augmented")}})
    rehearsed, unrehearsed = lab.train(), lab.train(hook=without_rehearsal)
    assert "Rehearsal" in rehearsed.stderr and "Rehearsal" not in unrehearsed.stderr
    assert rehearsed.bits() == unrehearsed.bits()


def test_a_refused_trial_leaves_the_others_to_train(lab):
    lab.config(OWN_LOSS | {"grid": {"model": [part("traps:GradientPenalty"), part("traps:InnerBackward")]}})
    done = lab.sweep("--folds", 1, status=1)
    assert [fold["status"] for fold in done.json["folds"]] == ["finished", "failed"]


def test_warnings_outlast_the_scroll(lab):
    lab.config(model("Shuffling"))
    (warning,) = lab.train(out="run").json["warnings"]
    assert warning in " ".join(lab.command("train", "config.yaml", "--out", "run").stdout.split())
    assert warning in lab.command("verify", "config.yaml", "--threads", 1, "--json").json["warnings"]
    lab.command("report", "run", "--output", "report.html")
    assert "could not compare this trial" in (lab.path / "report.html").read_text()


def test_an_item_that_is_a_view_is_copied_without_the_rest_of_the_data():
    data = torch.zeros(1000, 4)
    source = SimpleNamespace(fetch=lambda rows, training, seed: [(SimpleNamespace(x=data[rows[0]]), 0)])
    ((inputs, _),) = batch._FixedItems(source).fetch(np.array([3]), True, 0)
    assert inputs.x.untyped_storage().nbytes() == 16

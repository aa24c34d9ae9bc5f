"""Row weights, a model's own losses, fine-tuning habits, and outputs that are large, ragged or not kept."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics
from torch.nn import functional

from parallel_trainer.objectives.spatial import dice, dice_loss, mpjpe
from parallel_trainer.training.types import spool
from tests.support.lab import blobs, part, read_h5
from tests.support.parts import models, objectives, pipelines
from tests.support.plain_loop import IN_ORDER, batches_of, distance, plain_loop, start_of

PLAIN = {**IN_ORDER, "model": part("models:plain"), "train.shard_size": 3, "optimizer": {"name": "sgd", "lr": 0.1}}
WEIGHTS = np.arange(96) % 4 * (np.arange(96) > 8) / 2  # whole shards of them are 0
CLASS_WEIGHTS = torch.tensor([1.0, 10, 100], dtype=torch.float64)


def sgd(model, **settings):
    return torch.optim.SGD(model.parameters(), lr=0.1, **settings)


def weighted_batches(done):
    weights = torch.from_numpy(WEIGHTS[read_h5(done.run / "splits.h5")["fold-1"]["train"]])
    return [(x, (y, w)) for (x, y), w in zip(batches_of(done), (weights / weights.mean()).split(16), strict=True)]


def class_weighted(output, y, w):
    return (functional.cross_entropy(output, y, CLASS_WEIGHTS, reduction="none") * w).sum() / CLASS_WEIGHTS[y].sum()


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        ("cross_entropy", None),
        (part("objectives:per_row"), None),
        (part("objectives:told_weights"), None),
        ({"name": "cross_entropy", "args": {"weight": [1, 10, 100]}}, class_weighted),
        ("mse", lambda output, y, w: (output - y).square().mean(1) @ w / len(w)),
    ],
)
def test_row_weights_equal_a_plain_loop(lab, loss, reference):
    data = blobs()
    lab.data(x=data["x"], y=data["x"][:, :3] if loss == "mse" else data["y"], w=WEIGHTS)
    lab.config({**PLAIN, "data.weights": "w", "loss": loss})
    model, done = start_of(lab, models.plain()), lab.train(threads=3)
    reference = reference or (lambda output, y, w: objectives.per_row(output, y) @ w / len(w))
    plain_loop(model, sgd(model), lambda output, target: reference(output, *target), weighted_batches(done))
    assert distance(done, model) < 1e-10


def test_a_loss_that_hides_its_rows_cannot_be_weighted(lab):
    lab.data(**blobs(), w=WEIGHTS)
    assert "a parameter called `weights`" in lab.refusal(
        settings={"data.weights": "w", "loss": part("objectives:scalar")}
    )


def test_weighted_metrics_equal_scikit_learns(lab):
    data = blobs()
    lab.data(
        x=data["x"],
        y=np.roll(data["y"], 1) * (np.arange(96) % 5 > 0),
        v=data["x"][:, 0],
        w=WEIGHTS,
        id=np.arange(96) + 500,
    )
    own = {"name": part("objectives:confidence"), "per_row": True}
    lab.config({"data.weights": "w", "data.id": "id"})
    done = lab.train(
        threads=2, settings={"metrics": ["accuracy", "balanced_accuracy", "f1", "roc_auc", "log_loss", own]}
    )
    saved = done.predictions
    truth, chances, w = saved["targets"], softmax(saved["outputs"].astype(float), axis=1), saved["weights"]
    assert (w.tolist(), saved["ids"].tolist()) == (WEIGHTS[saved["rows"]].tolist(), (saved["rows"] + 500).tolist())
    expected = {
        "loss": metrics.log_loss(truth, chances, sample_weight=w),
        "accuracy": metrics.accuracy_score(truth, chances.argmax(1), sample_weight=w),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, chances.argmax(1), sample_weight=w),
        "f1": metrics.f1_score(truth, chances.argmax(1), average="macro", sample_weight=w),
        "roc_auc": metrics.roc_auc_score(truth, chances, multi_class="ovr", sample_weight=w),
        "log_loss": metrics.log_loss(truth, chances, sample_weight=w),
        "confidence": np.average(chances.max(1), weights=w),
    }
    assert done.fold["metrics"] == pytest.approx(expected, rel=1e-6)

    done = lab.train(settings={"data.targets": "v", "metrics": ["rmse", "mae", "r2"]})
    pair, w = (done.predictions["targets"], done.predictions["outputs"][:, 0]), done.predictions["weights"]
    scores = metrics.mean_squared_error, metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score
    assert list(done.fold["metrics"].values()) == pytest.approx([f(*pair, sample_weight=w) for f in scores], rel=1e-5)


def test_a_models_own_losses_with_different_denominators_equal_a_plain_loop(lab):
    lab.config(
        {**PLAIN, "model": part("models:OwnLosses"), "loss": {"name": "model", "args": {"targets_as": "targets"}}}
    )
    model, done = start_of(lab, models.Named()), lab.train(threads=3)

    def loss(output, y):
        return functional.cross_entropy(output["logits"], y) + (output["extra"][:, 0] - 1)[y == 0].square().mean()

    assert distance(done, plain_loop(model, sgd(model), loss, batches_of(done))) < 1e-10
    assert list(done.history[0]["train"]) == ["loss", "loss/class", "loss/masked"]
    assert done.predictions["outputs"].keys() == {"logits", "extra"}


def test_a_loss_in_a_field_of_the_output_is_validated_too_and_predict_needs_no_labels(lab):
    lab.config({"model": {"name": part("models:LossBesideLogits"), "output": "logits"}})
    usual, own = (
        lab.train(),
        lab.train(settings={"loss": {"name": "model", "args": {"field": "loss", "targets_as": "labels"}}}),
    )
    assert own.fold["metrics"] == pytest.approx(usual.fold["metrics"], rel=1e-5)
    assert lab.command("predict", own.run, "data.npz", "--output", "p.csv", "--json").json["rows"] == 96


def test_a_masked_token_loss_on_batches_of_any_length_equals_a_plain_loop(lab):
    data = {"dataset": part("pipelines:Sentences"), "collate": part("pipelines:pad")}
    lab.config(
        {
            **PLAIN,
            "data": data,
            "model": part("models:PerToken"),
            "loss": "cross_entropy",
            "metrics": ["accuracy"],
            "evaluation.shard_size": 2,
        }
    )
    model, done = start_of(lab, models.PerToken()), lab.train(threads=3)
    sentences, rows = pipelines.Sentences(), read_h5(done.run / "splits.h5")["fold-1"]
    batches = [pipelines.pad([sentences[row] for row in rows["train"][at : at + 16]]) for at in (0, 16, 32)]
    assert distance(done, plain_loop(model, sgd(model), functional.cross_entropy, batches)) < 1e-10
    x, y = pipelines.pad([sentences[row] for row in rows["held_out"]])
    assert done.fold["metrics"]["accuracy"] == (model(x).argmax(1) == y)[y >= 0].double().mean().item()
    saved = done.predictions["outputs"]
    last = saved["values"][saved["offsets"][-2] :].reshape(saved["shapes"][-1])
    np.testing.assert_allclose(last[:, :2], model(x)[-1, :, :2].detach(), atol=1e-10)


def test_a_moving_average_equals_a_plain_loop_and_is_what_is_scored_and_exported(lab):
    lab.config({**PLAIN, "train.ema": 0.8})
    model, average, done = start_of(lab, models.plain()), models.plain().double(), lab.train(threads=3)
    average.load_state_dict(model.state_dict())

    def follow():
        for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = 0.8 * mean.data + 0.2 * parameter.data

    plain_loop(model, sgd(model), functional.cross_entropy, batches_of(done), after_step=follow)
    assert distance(done, average) < 1e-10 < distance(done, model)
    held_out = torch.from_numpy(blobs()["x"][done.predictions["rows"]]).double()
    np.testing.assert_allclose(done.predictions["outputs"], average(held_out).detach(), atol=1e-10)
    assert (
        done.history[-1]["fingerprint"]
        == done.fold["fingerprint"]
        == lab.command("test", done.run, "--json").fold["fingerprint"]
    )


def test_thawing_and_no_decay_on_biases_equal_a_plain_loop(lab):
    layers = [{"name": "0", "train_from_epoch": 2, "lr_factor": 0.1}, {"parameters": "bias", "decay_factor": 0}]
    lab.config({**PLAIN, "optimizer": {"lr": 0.05, "weight_decay": 0.3}, "layers": layers})
    model, done = start_of(lab, models.plain()), lab.train(threads=3)
    groups = [
        {"params": [parameter], "lr": 0.005 if name[0] == "0" else 0.05, "weight_decay": 0.3 * ("weight" in name)}
        for name, parameter in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups)
    for thawed in (False, True):
        model[0].requires_grad_(thawed)
        plain_loop(model, optimizer, functional.cross_entropy, batches_of(done), epochs=1)
    assert distance(done, model) < 1e-10


def test_held_out_rows_are_never_augmented(lab):
    lab.config({**PLAIN, "data.transform": part("pipelines:jitter"), "optimizer.lr": 0, "split.test": 0.2})
    model, done = start_of(lab, models.plain()), lab.train(threads=2)
    assert done.history[0]["train"]["loss"] != pytest.approx(done.history[1]["train"]["loss"])
    for saved in (done.predictions, read_h5(done.folder / "test-predictions.h5")):
        expected = model(torch.from_numpy(blobs()["x"][saved["rows"]]).double()).detach()
        np.testing.assert_allclose(saved["outputs"], expected, atol=1e-12)


@pytest.mark.parametrize("ragged", [False, True])
def test_outputs_that_outgrow_memory_or_are_not_kept_give_the_same_fingerprint(lab, ragged):
    data = {"dataset": part("pipelines:Sentences"), "collate": part("pipelines:pad")}
    lab.config(
        {"evaluation.shard_size": 2}
        | ({"data": data, "model": part("models:PerToken"), "loss": "cross_entropy"} if ragged else {})
    )

    def little_memory():
        spool.MEMORY_BYTES = 100

    usual, spilt, unkept = (
        lab.train(),
        lab.train(threads=2, hook=little_memory),
        lab.train(settings={"evaluation.outputs": False}),
    )
    assert usual.history == spilt.history == unkept.history
    np.testing.assert_equal(spilt.predictions, usual.predictions)
    assert not {"outputs", "targets"} & unkept.predictions.keys()


def test_ragged_outputs_reach_the_out_of_fold_file_in_row_order(lab):
    data = {"dataset": part("pipelines:Sentences"), "collate": part("pipelines:pad")}
    lab.config({"data": data, "model": part("models:PerToken"), "loss": "cross_entropy", "evaluation.shard_size": 1})
    saved = read_h5(lab.sweep().run / "trial-1/out-of-fold.h5")
    assert saved["rows"].tolist() == list(range(60))
    assert saved["targets"]["values"].tolist() == [token for row in range(60) for token in pipelines.Sentences()[row]]
    assert saved["outputs"]["shapes"].tolist() == [[7, 2 + row % 5] for row in range(60)]


def test_dice_equals_f1_on_each_mask():
    generator = torch.Generator().manual_seed(0)
    logits, masks = torch.randn(4, 3, 5, 5, generator=generator), torch.randint(3, (4, 5, 5), generator=generator)
    pairs = zip(masks.flatten(1), logits.argmax(1).flatten(1), strict=True)
    expected = [metrics.f1_score(*pair, labels=[1, 2], average="macro") for pair in pairs]
    assert dice(logits, masks).tolist() == pytest.approx(expected)
    assert (1 - dice_loss(1e4 * logits, masks, smooth=0)).tolist() == pytest.approx(expected)
    binary = [
        metrics.f1_score(mask == 1, row[0] > 0) for mask, row in zip(masks.flatten(1), logits.flatten(2), strict=True)
    ]
    assert dice(logits[:, :1], masks == 1).tolist() == pytest.approx(binary)
    assert dice(-torch.ones(1, 1, 2, 2), torch.zeros(1, 2, 2)).item() == 1


def test_mpjpe_is_rooted_and_averages_joints_alike_however_often_they_are_valid():
    truth = torch.zeros(2, 3, 2)
    found = torch.tensor([[[0.0, 0], [3, 4], [0, 1]], [[0, 0], [6, 8], [50, 50]]]) + 7
    figures = mpjpe({"joints": found}, {"joints": truth, "valid": torch.tensor([[1, 1, 1], [1, 1, 0]])})
    assert figures["joint"].tolist() == [0, 7.5, 1]
    assert figures[""] == pytest.approx(8.5 / 3)

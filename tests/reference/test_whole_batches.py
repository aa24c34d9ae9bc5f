"""However a batch is cut, it trains as plain PyTorch does on all its rows at once. What cannot be joined is not cut."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from parallel_trainer.storage.run.folder import RunFolder
from tests.support.lab import blobs, part
from tests.support.parts import batches
from tests.support.plain_loop import IN_ORDER, batches_of, distance, initial_weights, plain_loop
from tests.support.slow import one_in

IMAGES = blobs(150, (1, 6, 6))
MASKS = {"x": IMAGES["x"], "y": np.digitize(IMAGES["x"][:, 0], [-1, 1])}
RARE = blobs(150) | {"y": np.where(np.arange(150) % 9, np.arange(150) % 2 * 2, 1)}
FIFTY_STEPS = IN_ORDER | {
    "train.epochs": 10,
    "train.batch_size": 20,
    "train.shard_size": 7,
    "optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0.5},
    "evaluation.every": 10,
    "metrics": [],
}
EVERY_NORM = [name for name in batches.NORMS if name not in ("without statistics", "checkpointed")]

CASES = {
    "a ResNet": (IMAGES, "ResNet", {}, None),
    "a U-Net with Dice": (MASKS, "UNet", {}, "dice"),
    "BatchNorm and class weights": (None, "mlp", {}, "class_weights"),
    "the hardest half": (None, "mlp", {}, "hardest_half"),
    "every kind of BatchNorm": (None, "mlp", {"norms": EVERY_NORM}, None),
    "no running statistics, and a checkpoint": (None, "mlp", {"norms": ["without statistics", "checkpointed"]}, None),
    "spectral norm": (None, "spectral", {}, None),
    "a sum": (None, "mlp", {"norms": []}, "summed"),
    "a value per row, with negatives": (None, "mlp", {"norms": []}, "negatives_by_row"),
    "shards without a valid target": (RARE, "mlp", {}, "one_class"),
}


def model(name, **args):
    return {"model": {"name": part(f"batches:{name}"), "args": args}}


def from_the_start(lab, module, x):
    module.eval()(x[:2].float())  # for lazy layers
    module.double().load_state_dict(load_file(lab.path / "initial.safetensors"))
    return module.train()


def as_a_mean(loss):
    def mean(output, target):
        value = loss(output, target)
        return value[0] / value[1] if isinstance(value, tuple) else value.mean()

    return mean


@pytest.mark.parametrize("case", one_in(3, CASES))
def test_fifty_steps_in_shards_of_seven_are_those_of_a_plain_loop(lab, case):
    data, name, args, loss = CASES[case]
    lab.data(**data or blobs(150))
    settings = {"loss": part(f"batches:{loss}"), "data.task": "classification"} if loss else {}
    lab.config(FIFTY_STEPS | model(name, **args) | settings)
    done = lab.train(hook=initial_weights)
    rows, loss = batches_of(done, 20), as_a_mean(getattr(batches, loss) if loss else functional.cross_entropy)
    reference = from_the_start(lab, getattr(batches, name)(**args), rows[0][0])
    assert len(rows) == 5 and distance(done, reference) > 1e-3
    plain_loop(reference, torch.optim.SGD(reference.parameters(), 0.01, 0.5), loss, rows, epochs=10)
    assert distance(done, reference) < 1e-10
    if "no running statistics" not in case:
        held_out = done.predictions["rows"]
        x, y = (torch.from_numpy(np.load(lab.path / "data.npz")[key][held_out]) for key in "xy")
        assert done.fold["metrics"]["loss"] == pytest.approx(loss(reference.eval()(x.double()), y).item(), rel=1e-9)


def test_adam_makes_no_steps_of_the_rounding_in_a_bias_before_batch_norm(lab):
    lab.config(model("mlp") | {"optimizer.lr": 0.02})
    exact = lab.train(settings={"train.precision": "float64"}).weights
    for name, values in lab.train().weights.items():
        np.testing.assert_allclose(values, exact[name], atol=1e-4, err_msg=name)


def test_batch_norm_by_shard_is_another_model(lab):
    lab.config(IN_ORDER | model("mlp"))
    whole, joined = lab.train(settings={"train.shard_size": 16}), lab.train()
    by_shard = lab.train(settings={"train.batch_norm": "shard"})
    np.testing.assert_allclose(joined.weights["4.weight"], whole.weights["4.weight"], atol=1e-9)
    assert np.abs(by_shard.weights["4.weight"] - whole.weights["4.weight"]).max() > 1e-3
    assert "Set train.shard_size too" in lab.refusal(settings={"train": {"batch_norm": "shard"}})


def test_a_gradient_penalty_passes_through_batch_norm(lab):
    lab.config(IN_ORDER | model("mlp") | {"optimizer": {}, "metrics": []})
    phase = {"name": "only", "layers": ["*"], "loss": part("batches:with_penalty"), "optimizer": "sgd"}
    whole, cut = (lab.train(settings={"phases": [phase], "train.shard_size": size}) for size in (16, 5))
    for name, values in whole.weights.items():
        np.testing.assert_allclose(cut.weights[name], values, rtol=0, atol=1e-10)


BY_DEFAULT = {"train": {"epochs": 1, "batch_size": 64}, "evaluation": {}}
LIGHTNING = {"model.lightning": True, "optimizer": {}}
RARELY_LONG = {"dataset": part("batches:one_long_item"), "collate": part("batches:padded")}
NOT_JOINABLE = {
    "rows that are mixed, behind a gate": (model("Gated"), "a row's output depends on the other rows"),
    "ghost BatchNorm": (model("Ghost"), "shard"),
    "padding that counts, and is rare": (model("Base") | {"data": RARELY_LONG}, "depends on the other rows"),
    "a buffer": (model("Largest"), "the buffer largest depends on the rows"),
    "an activation in an attribute": (model("Keeping"), "shard"),
    "a draw in an attribute": (model("KeepingADraw"), "keeps something in an attribute"),
}
DOUBTFUL = {
    "a layer that is skipped at random": (model("Skipping"), "draws a random number for the whole batch"),
    "a later epoch": (model("WarmingUp"), "follows the epoch"),
    "mixup": (model("Base") | {"data.transform": part("batches:mixup")}, "data.transform mixes rows"),
    "a branch": (model("Branching"), "reads a value before a BatchNorm layer"),
    "a count in a step": (model("Step", kind="counted") | LIGHTNING, "may keep from being a plain mean"),
}


@pytest.mark.parametrize("case", one_in(2, NOT_JOINABLE | DOUBTFUL))
def test_what_cannot_be_joined_is_not_cut(lab, case):
    settings, reason = (NOT_JOINABLE | DOUBTFUL)[case]
    lab.config(settings | BY_DEFAULT)
    done = lab.train()
    (line,) = [line for line in done.stderr.splitlines() if line.endswith("(train.shard_size).")]
    assert line.startswith("A batch is one shard of 64 rows, since") and reason in line.partition("since")[2]
    assert not done.json["warnings"]
    if case in NOT_JOINABLE:
        assert reason in lab.refusal(settings={"train.shard_size": 8}).partition("cannot be cut into shards, since")[2]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (model("scripted"), "shard"),
        (model("Gated") | {"train.shard_size": 1}, "shard"),
        ({"model": part("traps:Contrastive"), "loss": {"name": "model", "args": {"targets_as": "y"}}}, "in shards and"),
    ],
)
def test_a_cut_that_would_train_another_model_is_refused(lab, settings, reason):
    lab.config(settings)
    assert reason in lab.refusal().partition("cannot be cut into shards, since")[2]


@pytest.mark.parametrize("settings", [model("Base"), model("Step") | LIGHTNING], ids=["a model", "a LightningModule"])
def test_the_default_cut_is_printed_and_recorded_and_follows_neither_workers_nor_command(lab, settings):
    lab.config(settings | BY_DEFAULT)
    done, swept = lab.train(), lab.sweep("--folds", 1, threads=2)
    assert "A batch is cut into 2 shards of 32 rows" in done.stderr
    assert RunFolder.open(done.run).config(1).train.shard_size == 32
    assert done.bits()[0] == swept.bits()[0] == lab.train(settings={"train.shard_size": 32}).bits()[0]
    assert "one shard of 64 rows, since smaller ones" in lab.train(settings={"model": "mlp"}).stderr


def test_a_buffer_that_begins_to_follow_the_rows_later_has_its_batches_computed_whole(lab):
    lab.config(IN_ORDER | model("Largest", from_epoch=2))
    done = lab.train(threads=2)
    assert done.weights["largest"] == pytest.approx(sum(x.max().item() for x, _ in batches_of(done)))


def test_rows_that_are_mixed_in_evaluation_are_evaluated_together(lab):
    lab.data(**blobs(900))
    lab.config({"model": part("traps:Centring")} | BY_DEFAULT)
    done = lab.train()
    x = np.load(lab.path / "data.npz")["x"][done.predictions["rows"]]
    expected = (x - x.mean(0)) @ done.weights["head.weight"].T + done.weights["head.bias"]
    np.testing.assert_allclose(done.predictions["outputs"], expected, atol=1e-5)
    assert not done.json["warnings"]


def test_a_loss_sees_all_held_out_rows_unless_it_makes_their_pairs(lab):
    lab.data(**blobs(27_000))
    lab.config(model("mlp", norms=[]) | {"train": {"epochs": 1, "batch_size": 2048}, "evaluation": {}})
    done = lab.train(settings={"loss": part("batches:hardest_half")})
    outputs, targets = (torch.from_numpy(done.predictions[name]) for name in ("outputs", "targets"))
    assert done.fold["metrics"]["loss"] == pytest.approx(batches.hardest_half(outputs, targets).item(), rel=1e-6)
    assert not done.json["warnings"]
    assert "sees at most 8,192" in lab.train(settings={"loss": part("batches:negatives_by_row")}).json["warnings"][0]

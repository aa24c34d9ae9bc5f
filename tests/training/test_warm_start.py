import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from parallel_trainer.training.types.fingerprint import fingerprint
from tests.support.lab import part
from tests.support.parts import models


@pytest.fixture
def weights(lab):
    lab.config({"model": part("models:normed")})
    torch.manual_seed(0)
    model = models.normed()
    model(torch.randn(8, 6))
    return model.state_dict()


def test_safetensors_and_state_dicts_give_the_same_start(lab, weights):
    save_file(weights, lab.path / "a.safetensors")
    torch.save(weights, lab.path / "b.pt")
    torch.save(
        {"state_dict": {f"module.{name}": value for name, value in weights.items()}, "epoch": 3}, lab.path / "c.ckpt"
    )
    runs = [lab.train(threads=2, settings={"warm_start.path": name}) for name in ("a.safetensors", "b.pt", "c.ckpt")]
    assert runs[0].fold["initial_fingerprint"] == fingerprint(weights)
    assert runs[0].bits() == runs[1].bits() == runs[2].bits()
    (copy,) = (runs[1].run / "warm-start").iterdir()
    assert torch.equal(load_file(copy)["any/model/1.weight"], weights["1.weight"])


def test_other_weights_are_another_experiment(lab, weights):
    lab.config({"model": part("models:normed"), "warm_start.path": "w.pt"})
    torch.save(weights, lab.path / "w.pt")
    lab.train(out="run")
    torch.save(weights | {"1.bias": torch.zeros(3)}, lab.path / "w.pt")
    assert "the warm start's weights changed" in lab.refusal(out="run")


def test_mismatched_keys_are_listed_and_can_be_ignored_by_name(lab, weights):
    del weights["1.bias"]
    torch.save({**weights, "1.weight": torch.zeros(10, 6), "pooler.weight": torch.zeros(1)}, lab.path / "w.pt")
    assert lab.refusal(settings={"warm_start.path": "w.pt"}).splitlines()[1:4] == [
        "  missing from it: 1.bias",
        "  not in the model: pooler.weight",
        "  of another shape: 1.weight (10, 6) for (3, 6)",
    ]
    done = lab.train(
        settings={"warm_start": {"path": "w.pt", "ignore": ["1", "pool*"]}, "model.frozen": ["0"], "optimizer": "adamw"}
    )
    np.testing.assert_array_equal(done.weights["0.weight"], weights["0.weight"])
    assert done.fold["fingerprint"] != done.fold["initial_fingerprint"]


class Payload:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_a_pickle_is_refused_without_being_run(lab):
    torch.save({"weight": Payload()}, lab.path / "w.pt")
    assert "without running code" in lab.refusal(settings={"warm_start.path": "w.pt"})
    assert not (lab.path / "unpickled").exists()


@pytest.mark.usefixtures("weights")
def test_another_runs_folds_with_their_optimizer_and_a_first_epoch_go_on_exactly(lab):
    lab.sweep(out="earlier")
    whole = [fold["fingerprint"] for fold in lab.sweep(settings={"train.epochs": 4}).json["folds"]]
    for optimizer in (True, False):
        start = {"path": "earlier", "optimizer": optimizer, "first_epoch": 3}
        done = lab.sweep(threads=2, settings={"train.epochs": 4, "warm_start": start})
        assert ([fold["fingerprint"] for fold in done.json["folds"]] == whole) == optimizer
    assert "damaged" not in lab.sweep(out=done.run, settings={"train.epochs": 4, "warm_start": start}).stderr


def test_starting_from_another_fold_of_the_same_rows_is_refused(lab):
    lab.train(out="earlier")
    assert "no finished fold 2" in lab.refusal("--fold", 2, settings={"warm_start.path": "earlier"})
    settings = {"warm_start": {"path": "earlier", "fold": 1}}
    assert "was trained on" in lab.refusal("--fold", 2, settings=settings)
    assert "was trained on" not in lab.train("--fold", 1, settings=settings).stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"train.ema": 0.9},
        {"optimizer": "torch.optim:RMSprop"},
        {"schedule": {"name": "torch.optim.lr_scheduler:StepLR", "args": {"step_size": 1, "gamma": 0.5}}},
    ],
)
def test_an_average_a_borrowed_optimizer_and_a_scheduler_go_on_exactly_too(lab, settings):
    lab.config(settings)
    lab.train(out="earlier")
    later = {"train.epochs": 4, "warm_start": {"path": "earlier", "optimizer": True, "first_epoch": 3}}
    assert lab.train(settings=later).history == lab.train(settings={"train.epochs": 4}).history[2:]


def test_a_borrowed_optimizer_keeps_its_own_settings_and_refuses_anothers_state(lab):
    lab.config({"optimizer": "torch.optim:RMSprop"})
    lab.train(out="earlier")
    start = {"warm_start": {"path": "earlier", "optimizer": True}}
    assert lab.train(settings=start).history != lab.train(settings=start | {"optimizer.args.alpha": 0.5}).history
    assert "Use the same optimizer" in lab.refusal(settings=start | {"optimizer": "torch.optim:Adagrad"})


def test_a_sweep_takes_an_optimizers_state_for_some_layers_only(lab):
    lab.sweep(out="earlier")
    lab.config({"warm_start": {"path": "earlier", "optimizer": True, "ignore": ["3"]}})
    assert lab.sweep().bits()[0][:1] == lab.train().bits()[0]

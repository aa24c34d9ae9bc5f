"""The built-in mlp: one arithmetic, which equals autograd's, and a fold's bits are the same in any stack."""

import os
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from parallel_trainer.config.error_messages import section_in
from parallel_trainer.config.schema import Config
from parallel_trainer.training.stacks import eligibility
from parallel_trainer.training.stacks.eligibility import Use
from parallel_trainer.training.stacks.mlp import batch_invariant
from parallel_trainer.training.stacks.mlp.dropout import Dropout
from parallel_trainer.training.stacks.stack import Stack
from tests.support.faults import on_call
from tests.support.lab import blobs
from tests.support.plain_loop import IN_ORDER, batches_of, distance, plain_loop, start_of

DATA = blobs(100, (7,))  # folds of 66 and 67 training rows
TARGETS = {
    "cross_entropy": (DATA["y"], 3, functional.cross_entropy),
    "binary_cross_entropy": (
        DATA["y"] % 2,
        1,
        lambda z, y: functional.binary_cross_entropy_with_logits(z[:, 0], y.double()),
    ),
    "mse": (DATA["x"][:, 0] * 2, 1, lambda z, y: functional.mse_loss(z[:, 0], y)),
    "l1": (DATA["x"][:, :2] * 2, 2, functional.l1_loss),
}
ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "elu": nn.ELU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}
PAIRS = list(zip(ACTIVATIONS, [*TARGETS, *TARGETS], strict=False))


def configure(lab, activation, loss, settings):
    lab.data(x=DATA["x"], y=TARGETS[loss][0])
    model = {"name": "mlp", "args": {"hidden": [9, 5], "dropout": 0.25, "activation": activation}}
    lab.config({"model": model, "loss": loss, **settings})


def counting_stacks():
    """A hook that notes how many members each stacked epoch has."""
    train_epoch = Stack.train_epoch

    def counted(stack, members, check):
        with open("stacks.txt", "a") as file:  # noqa: PTH123
            file.write(f"{len(members)}\n")
        train_epoch(stack, members, check)

    Stack.train_epoch = counted


def stack_sizes(lab):
    sizes = set(map(int, (lab.path / "stacks.txt").read_text().split()))
    (lab.path / "stacks.txt").unlink()
    return sizes


@pytest.mark.parametrize(("activation", "loss"), PAIRS)
def test_the_written_out_gradient_equals_autograd(lab, activation, loss):
    configure(lab, activation, loss, {**IN_ORDER, "train.batch_size": 18, "optimizer": {"name": "sgd", "lr": 0.1}})
    pattern = np.random.default_rng(0).random((80, 14)) > 0.25

    class Masked(nn.Module):
        def __init__(self, units):
            super().__init__()
            self.units, self.row = units, 0

        def forward(self, x):
            first, self.row = self.row, (self.row + len(x)) % 66
            return x * torch.from_numpy(pattern[first : first + len(x), self.units]) / 0.75

    def known_masks():
        Dropout.kept = lambda self, epochs_run, first, count: pattern[first : first + count]

    kind, (_, outputs, reference) = ACTIVATIONS[activation], TARGETS[loss]
    layers = nn.Linear(7, 9), kind(), Masked(slice(9)), nn.Linear(9, 5), kind(), Masked(slice(9, 14))
    model, done = start_of(lab, nn.Sequential(*layers, nn.Linear(5, outputs))), lab.train(threads=2, hook=known_masks)
    batches = batches_of(done, 18)
    assert distance(done, plain_loop(model, torch.optim.SGD(model.parameters(), lr=0.1), reference, batches)) < 1e-10
    untrained = lab.train(settings={"optimizer.lr": 0}, hook=known_masks)
    start_of(lab, model)
    expected = sum(reference(model(x), y).item() * len(x) for x, y in batches) / 66
    assert untrained.history[0]["train"]["loss"] == pytest.approx(expected, abs=1e-10)


def test_dropout_keeps_its_share_of_units_and_any_stretch_can_be_drawn_alone():
    class Fake:
        hidden, dropout, id, seed = [9, 5], 0.3, (1, 0), 1

    Fake.config = Fake
    dropout = Dropout(Fake, Fake)
    whole = dropout.kept(1, 0, 2000)
    assert whole.mean() * dropout.scale == pytest.approx(1, abs=0.02)
    assert (dropout.kept(1, 700, 5) == whole[700:705]).all()
    assert (dropout.kept(2, 0, 2000) == whole).mean() == pytest.approx(0.58, abs=0.02)


@pytest.mark.parametrize(
    ("activation", "loss", "settings"),
    [
        *((activation, loss, {"train.shard_size": 16}) for activation, loss in PAIRS),
        ("relu", "cross_entropy", {"train": {"epochs": 2, "batch_size": 11, "shard_size": 4}, "schedule": "cosine"}),
        ("relu", "mse", {"train": {"epochs": 2, "batch_size": 5, "precision": "float64"}, "model.args.hidden": []}),
        ("tanh", "cross_entropy", {"optimizer": {"name": "sgd", "momentum": 0.9, "clip_value": 0.1}}),
        ("relu", "cross_entropy", {"model.args.hidden": [64, 64], "train": {"epochs": 2, "batch_size": 32}}),
    ],
)
def test_a_fold_has_the_same_bits_alone_and_in_any_stack(lab, activation, loss, settings):
    configure(lab, activation, loss, settings | {"grid": {"optimizer.lr": [0.01, 0.03], "seed": [1, 2]}})
    together = lab.sweep(hook=counting_stacks).bits()
    assert stack_sizes(lab) == {12}
    assert lab.sweep(threads=3, hook=counting_stacks).bits() == together
    assert stack_sizes(lab) == {4}
    assert lab.train("--trial", 3, "--fold", 2, threads=2).bits()[0] == [together[0][7]]
    assert [fold["fingerprint"] for fold in lab.sweep("--debug").json["folds"]] == [
        f[0]["fingerprint"] for f in together[0]
    ]


def test_members_stop_early_back_off_and_fail_on_their_own(lab):
    stopping = {"patience": 1, "regimes": [{"lr": 0.01}]}
    grid = {"optimizer.lr": [0.5, 1e30], "model.args.dropout": [0.1, 0.5]}
    configure(
        lab, "relu", "cross_entropy", {"early_stopping": stopping, "train.epochs": 60, "optimizer": "sgd", "grid": grid}
    )
    stacked, alone = (
        lab.sweep(hook=counting_stacks, status=1).json["folds"],
        lab.sweep("--debug", "--trial", 3).json["folds"],
    )
    assert len(stack_sizes(lab)) > 2
    assert [fold["fingerprint"] for fold in stacked[6:9]] == [fold["fingerprint"] for fold in alone]
    assert stacked[3]["error"] == lab.train("--trial", 2, status=1).fold["error"]
    assert "NaN or infinite in epoch 1, batch" in stacked[3]["error"]


@pytest.mark.parametrize(("number", "threads"), [(signal.SIGINT, 1), (signal.SIGINT, 2), (signal.SIGKILL, 2)])
def test_a_stack_that_is_stopped_or_lost_goes_on_in_another(lab, number, threads):
    configure(lab, "relu", "cross_entropy", {"train.epochs": 40, "grid.seed": [1, 2], "checkpoint.every_seconds": 0.02})
    expected = lab.sweep().bits()

    def strike():
        on_call(
            Stack, "_advance", 4, lambda: os.kill(os.getpid() if number == signal.SIGKILL else os.getsid(0), number)
        )()

    if number == signal.SIGKILL:
        done = lab.sweep(threads=threads, hook=strike)
        assert "A new one" in done.stderr
    else:
        lab.sweep(threads=threads, out="run", hook=strike, status=130)
        done = lab.sweep(threads=3, out="run")
        assert "Resuming" in done.stderr
    assert done.bits() == expected


def test_an_operation_whose_bits_depend_on_the_stack_is_run_member_by_member():
    checked = batch_invariant.BatchInvariant(lambda stack: stack + len(stack))
    assert checked(torch.zeros(3, 2)).tolist() == [[1, 1]] * 3


def unclassified(section, prefix=""):
    for name, field in section.model_fields.items():
        key, inner = prefix + name, section_in(field.annotation)
        if inner is None and key not in eligibility.USES:
            yield key
        elif inner is not None and eligibility.USES.get(key) not in (Use.ALONE, Use.NEITHER):
            yield from unclassified(inner, f"{key}.")


def test_every_config_key_is_classified_for_stacks(monkeypatch):
    assert list(unclassified(Config)) == [], "list it in training/stacks/eligibility.py"
    for key in list(eligibility.USES):
        with monkeypatch.context() as patch:
            patch.delitem(eligibility.USES, key)
            assert any(f"{found}.".startswith(f"{key}.") for found in unclassified(Config)), f"{key} is no setting"


def test_a_key_that_is_not_classified_keeps_a_trial_out_of_stacks(lab):
    def hook():
        counting_stacks()
        del eligibility.USES["optimizer.clip_value"]

    lab.sweep(hook=hook)
    assert stack_sizes(lab) == {3}
    lab.sweep(hook=hook, settings={"optimizer.clip_value": 0.1})
    assert not (lab.path / "stacks.txt").exists()

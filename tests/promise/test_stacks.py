"""A fold's bits are the same alone and in any stack."""

import signal

import pytest
import torch
from torch import nn
from torch.nn import functional

from parallel_trainer.training.stacks.stack import Stack
from tests.support.faults import on_call, suicide
from tests.support.lab import Spy, blobs, signal_command
from tests.support.plain_loop import IN_ORDER, batches_of, distance, plain_loop, start_of
from tests.support.slow import slow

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


@Spy
def counting_stacks(patch):
    """A hook that notes how many members each stacked epoch has."""
    take_steps = Stack.take_steps

    def counted(stack, members):
        with open("stacks.txt", "a") as file:  # noqa: PTH123
            file.write(f"{len(members)}\n")
        return take_steps(stack, members)

    patch.setattr(Stack, "take_steps", counted)


def stack_sizes(lab):
    sizes = set(map(int, (lab.path / "stacks.txt").read_text().split()))
    (lab.path / "stacks.txt").unlink()
    return sizes


@pytest.mark.parametrize(("activation", "loss"), PAIRS)
def test_the_built_in_mlp_equals_plain_pytorch(lab, activation, loss):
    settings = {"train.batch_size": 18, "optimizer": {"name": "sgd", "lr": 0.1}, "model.args.dropout": 0}
    configure(lab, activation, loss, IN_ORDER | settings)
    kind, (_, outputs, reference) = ACTIVATIONS[activation], TARGETS[loss]
    layers = nn.Linear(7, 9), kind(), nn.Linear(9, 5), kind(), nn.Linear(5, outputs)
    model, done = start_of(lab, nn.Sequential(*layers)), lab.train(threads=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert distance(done, plain_loop(model, optimizer, reference, batches_of(done, 18))) < 1e-10


@pytest.mark.parametrize(
    ("activation", "loss", "settings"),
    [
        *(pytest.param(*pair, {"train.shard_size": 16}, marks=[slow] if pair[0] != "gelu" else []) for pair in PAIRS),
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
    assert lab.train("--trial", 3, "--fold", 2).bits()[0] == [together[0][7]]
    assert [fold["fingerprint"] for fold in lab.sweep("--debug").json["folds"]] == [
        f[0]["fingerprint"] for f in together[0]
    ]


def test_members_stop_early_back_off_and_fail_on_their_own(lab):
    stopping = {"patience": 1, "regimes": [{"lr": 0.01}]}
    grid = {"optimizer.lr": [0.5, 1e30], "seed": [1, 2]}
    configure(
        lab, "relu", "cross_entropy", {"early_stopping": stopping, "train.epochs": 60, "optimizer": "sgd", "grid": grid}
    )
    stacked, alone = (
        lab.sweep(hook=counting_stacks, status=1).json["folds"],
        lab.sweep("--debug", "--trial", 2).json["folds"],
    )
    assert len(stack_sizes(lab)) > 2
    assert [fold["fingerprint"] for fold in stacked[3:6]] == [fold["fingerprint"] for fold in alone]
    assert stacked[6]["error"] == lab.train("--trial", 3, status=1).fold["error"]
    assert "NaN or infinite in epoch 1, batch" in stacked[6]["error"]


@pytest.mark.parametrize(
    ("number", "threads"),
    [pytest.param(signal.SIGINT, 1, marks=slow), (signal.SIGINT, 2), pytest.param(signal.SIGKILL, 2, marks=slow)],
)
def test_a_stack_that_is_stopped_or_lost_goes_on_in_another(lab, number, threads):
    configure(lab, "relu", "cross_entropy", {"train.epochs": 10, "grid.seed": [1, 2], "checkpoint.every_seconds": 0.02})
    expected = lab.sweep().bits()

    def strike():
        on_call(Stack, "_advance", 4, suicide() if number == signal.SIGKILL else signal_command)()

    if number == signal.SIGKILL:
        done = lab.sweep(threads=threads, hook=strike)
        assert "A new one" in done.stderr
    else:
        lab.sweep(threads=threads, out="run", hook=strike, status=130)
        done = lab.sweep(threads=3, out="run")
        assert "Resuming" in done.stderr
    assert done.bits() == expected


def test_stacks_follow_what_the_settings_declare(lab):
    lab.sweep(hook=counting_stacks, settings={"grid.optimizer.clip_value": [0.1, 0.2]})
    assert stack_sizes(lab) == {6}
    lab.sweep(hook=counting_stacks, settings={"grid.train.batch_size": [8, 16]})
    assert stack_sizes(lab) == {3}
    assert "Not stacked: train.batches_per_round is set" in lab.sweep(settings={"train.batches_per_round": 2}).stderr

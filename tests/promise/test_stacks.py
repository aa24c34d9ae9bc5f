"""A fold's bits are the same alone and in any stack."""

import itertools
import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from parallel_trainer.execution import driver, local, stacking
from parallel_trainer.support.environment import EAGER
from parallel_trainer.training.gradients.trace import threads
from parallel_trainer.training.stacks import feed, stack, variants
from parallel_trainer.training.stacks.stack import Stack
from tests.support.faults import on_call, suicide
from tests.support.lab import Spy, blobs, part, signal_command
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


def alone_and_stacked(lab, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setenv(EAGER, "1")
        expected = lab.sweep().bits()
    done = lab.sweep(hook=counting_stacks, **options)
    assert done.bits() == expected
    return done


@pytest.mark.parametrize(
    ("grid", "sizes"),
    [
        ({"model.args.dropout": [0.1, 0.5], "model.args.slope": [0.1, 0.3]}, {12}),
        ({"model.dropout": [0.1, 0.3], "loss.args.label_smoothing": [0.1, 0.2]}, {12}),
        ({"model.args.dropout": [0.0, 0.1, 0.2]}, {3, 6}),
        ({"model.args.scale": [0.5, 1.0], "model.args.momentum": [0.1, 0.5]}, {3}),
    ],
)
def test_folds_that_differ_in_plain_numbers_share_a_stack(lab, monkeypatch, grid, sizes):
    lab.config({"model": part("traceable:leaky"), "loss": "cross_entropy", "train.shard_size": 8, "grid": grid})
    assert "outside" not in alone_and_stacked(lab, monkeypatch).stderr
    assert stack_sizes(lab) == sizes


@pytest.mark.parametrize(
    "settings",
    [
        {"data.transform": part("traceable:mixed_up")},
        {"data.transform": part("pipelines:OwnGenerator"), "train.shard_size": 16},
        {"data.collate": part("traceable:as_keywords"), "model": {"name": part("models:Named"), "output": "logits"}},
    ],
)
def test_folds_with_transforms_share_a_stack(lab, monkeypatch, settings):
    lab.data(**blobs(100))
    lab.config(settings | {"grid": {"optimizer.lr": [0.01, 0.03], "seed": [1, 2]}})
    assert "outside" not in alone_and_stacked(lab, monkeypatch).stderr
    assert stack_sizes(lab) == {12}


@pytest.mark.parametrize(
    ("model", "transform", "data"),
    [
        ({"name": part("untraceable:remembered")}, "following_the_model", blobs()),
        ({"name": part("models:Lstm")}, "dropping_a_step", blobs(96, (5, 6))),
    ],
)
def test_a_transform_that_a_stack_cannot_follow_keeps_its_bits(lab, monkeypatch, model, transform, data):
    lab.data(**data)
    lab.config({"model": model, "data.transform": part(f"untraceable:{transform}"), "train.strict": False})
    stderr = alone_and_stacked(lab, monkeypatch).stderr
    assert "outside their stack" in stderr or "Not stacked" in stderr


def test_data_that_is_too_large_to_hold_is_preprocessed_as_it_comes(lab, monkeypatch):
    lab.data(**DATA, w=1 + DATA["y"])
    lab.config({"data.normalize": "standard", "data.weights": "w", "grid": {"optimizer.lr": [0.01, 0.03]}})
    monkeypatch.setattr(feed, "_HELD_VALUES", 0)
    alone_and_stacked(lab, monkeypatch)
    assert stack_sizes(lab) == {6}


def test_a_stack_that_is_full_leaves_the_rest_to_the_next(lab, monkeypatch):
    lab.config({"grid": {"optimizer.lr": [0.01, 0.03]}})
    monkeypatch.setattr(stacking, "_try_models", lambda plan, jobs: 32)
    monkeypatch.setattr(stack, "_MOST_MEMBERS", 4)
    alone_and_stacked(lab, monkeypatch)
    assert stack_sizes(lab) == {4, 2}


ONE_SHARD = {"train": {"epochs": 20, "batch_size": 6, "shard_size": 6}}


def test_a_single_fold_of_many_steps_is_a_stack_of_one(lab):
    lab.config({"model": part("traceable:Tabular"), "schedule": "cosine"} | ONE_SHARD)
    done = lab.train(hook=counting_stacks)
    assert stack_sizes(lab) == {1}
    debugged = lab.train("--debug")
    assert (debugged.fold["fingerprint"], debugged.history) == (done.fold["fingerprint"], done.history)


def test_a_single_fold_that_cannot_be_stacked_trains_without_a_word(lab):
    lab.config({"model": {"name": part("untraceable:Around"), "args": {"what": "branch"}}} | ONE_SHARD)
    done = lab.train()
    assert "stack" not in done.stderr
    assert done.fold["fingerprint"] == lab.train("--debug").fold["fingerprint"]


@pytest.mark.parametrize("portable", [False, True])
def test_idle_cores_take_part_in_large_products_and_change_no_bit(lab, monkeypatch, portable):
    def always_faster():
        times = itertools.count()
        threads._timed = lambda call: -next(times)
        on_call(Stack, "_take_mean", 9, lambda: Path("threads.txt").write_text(str(torch.get_num_threads())))()

    def with_other_bits():
        always_faster()
        call_on = threads.call_on
        threads.call_on = lambda count, *args, **kwargs: call_on(count, *args, **kwargs).mul_(1 + (count > 1))

    monkeypatch.setattr(local, "usable_cpus", lambda: 3)
    monkeypatch.setattr(driver, "_STEPS_THAT_PAY", 1)
    train = {"epochs": 6, "batch_size": 32, "shard_size": 32, "portable": portable}
    lab.config({"model": part("traceable:wide"), "train": train})
    expected = lab.train().bits()
    if_faster = ("3",) if portable else ("1", "3")  # a library may sum otherwise on three
    for hook, used in ((always_faster, if_faster), (with_other_bits, ("1",))):
        assert lab.train(threads=3, hook=hook).bits() == expected
        assert (lab.path / "threads.txt").read_text() in used
        (lab.path / "struck").unlink()


def test_a_runner_traces_each_model_once_for_all_rungs(lab):
    def noting_traces():
        trace_shard = variants.trace_shard
        variants.trace_shard = lambda *args: (os.write(2, b"tracing in\n"), trace_shard(*args))[1]

    lab.config(
        {"grid.optimizer.lr": [0.01, 0.02, 0.03, 0.04], "pruning": {"name": "halving", "factor": 2, "min_epochs": 1}}
    )
    settings = {"train": {"epochs": 4, "batch_size": 8, "shard_size": 8}, "split.inner": 0}
    stderr = lab.sweep(hook=noting_traces, settings=settings).stderr
    assert stderr.count("Stacked") == 3
    assert stderr.count("tracing in") == 1


def test_a_stack_of_one_goes_on_after_a_stop(lab):
    lab.config({"model": part("traceable:Tabular")} | ONE_SHARD)
    lab.train(out="run", hook=on_call(Stack, "take_steps", 5, signal_command), status=128 + signal.SIGINT)
    resumed = lab.train(out="run", threads=2)
    assert "Resuming" in resumed.stderr
    assert resumed.bits() == lab.train().bits()

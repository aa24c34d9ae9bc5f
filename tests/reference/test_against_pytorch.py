"""Two equal runs can both be wrong, so sharded training is checked against plain PyTorch."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.lab import blobs, part
from tests.support.parts import models, objectives
from tests.support.plain_loop import IN_ORDER, batches_of, distance, plain_loop, start_of
from tests.support.slow import one_in

PLAIN = {**IN_ORDER, "model": part("models:plain"), "train.shard_size": 3}
SGD = {"name": "sgd", "lr": 0.1}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"lr": 0.05, "betas": [0.8, 0.5], "amsgrad": True, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("Adadelta", {}),
        ("Adadelta", {"rho": 0.95, "weight_decay": 0.1}),
    ],
)
def test_each_optimizer_equals_pytorchs_on_unsplit_batches(lab, name, settings):
    lab.config({**PLAIN, "optimizer": {"name": name.lower(), **settings}})
    model, done = start_of(lab, models.plain()), lab.train(threads=3)
    assert distance(done, model) > 1e-4
    optimizer = getattr(torch.optim, name)(model.parameters(), **settings)
    assert distance(done, plain_loop(model, optimizer, functional.cross_entropy, batches_of(done))) < 1e-10


def test_an_update_shared_among_threads_equals_one_threads_and_pytorchs(lab):
    lab.config({**IN_ORDER, "model.args": {"hidden": [1100, 1100]}, "optimizer": "adam", "train.shard_size": 8})
    layers = nn.Linear(6, 1100), nn.ReLU(), nn.Linear(1100, 1100), nn.ReLU(), nn.Linear(1100, 3)
    model, done = start_of(lab, nn.Sequential(*layers)), lab.train(threads=2)
    assert done.fold["fingerprint"] == lab.train().fold["fingerprint"]
    plain_loop(model, torch.optim.Adam(model.parameters()), functional.cross_entropy, batches_of(done))
    assert distance(done, model) < 1e-10


@pytest.mark.parametrize(("per_round", "agrees"), [(3, True), (1, False)])
def test_a_round_takes_three_gradients_and_then_three_steps(lab, per_round, agrees):
    lab.config({**PLAIN, "optimizer": {**SGD, "momentum": 0.9}, "train.batches_per_round": 3})
    model, done = start_of(lab, models.plain()), lab.train(threads=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    plain_loop(model, optimizer, functional.cross_entropy, batches_of(done), per_round=per_round)
    assert (distance(done, model) < 1e-10) == agrees


def test_clipping_a_schedule_and_a_constraint_equal_a_plain_loop(lab):
    optimizer = {**SGD, "clip_value": 0.1, "clip_norm": 0.2, "constraint": part("models:cap_rows")}
    lab.config({**PLAIN, "optimizer": optimizer, "schedule": {"name": "cosine", "warmup": 0.25}})
    model, done = start_of(lab, models.plain()), lab.train(threads=2)
    optimizer = sgd(model)
    factors = [0.5, 1, *((1 + math.cos(math.pi * step / 6)) / 2 for step in range(7))]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)

    def clip():
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)

    def after():
        models.cap_rows(model)
        scheduler.step()

    plain_loop(model, optimizer, functional.cross_entropy, batches_of(done), before_step=clip, after_step=after)
    assert distance(done, model) < 1e-10


def weighted(**options):
    return nn.CrossEntropyLoss(torch.tensor([1.0, 10, 100], dtype=torch.float64), **options)


SORTED = np.arange(96) // 6 % 3  # so that most shards hold one class
REALS = np.random.default_rng(1).normal(size=(96, 3))
LOSSES = {
    "class weights": (SORTED, {"name": "cross_entropy", "args": {"weight": [1, 10, 100]}}, weighted()),
    "smoothing": (
        SORTED,
        {"name": "cross_entropy", "args": {"weight": [1, 10, 100], "label_smoothing": 0.2}},
        weighted(label_smoothing=0.2),
    ),
    "ignored rows": (
        np.where(np.arange(96) % 13 < 8, -1, SORTED),
        {"name": "cross_entropy", "args": {"ignore_index": -1}},
        nn.CrossEntropyLoss(ignore_index=-1),
    ),
    "probabilities": (np.exp(REALS) / np.exp(REALS).sum(1, keepdims=True), "cross_entropy", nn.CrossEntropyLoss()),
    "binary": (
        1.0 * (REALS > 0),
        {"name": "binary_cross_entropy", "args": {"pos_weight": [1, 2, 3]}},
        nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3])),
    ),
    "mse": (REALS, "mse", nn.MSELoss()),
    "l1": (REALS, "l1", nn.L1Loss()),
    "own, per row": (SORTED, part("objectives:per_row"), objectives.scalar),
    "own, scalar": (SORTED, part("objectives:scalar"), objectives.scalar),
    "own, sum and weight": (SORTED, part("objectives:weighted_pair"), weighted()),
    "a class of torch's": (REALS, {"name": "torch.nn:HuberLoss", "args": {"delta": 0.5}}, nn.HuberLoss(delta=0.5)),
}


@pytest.mark.parametrize("case", one_in(2, LOSSES))
def test_each_loss_gives_the_unsplit_gradient_and_value(lab, case):
    targets, loss, reference = LOSSES[case]
    lab.data(x=blobs()["x"], y=targets)
    lab.config({**PLAIN, "loss": loss, "optimizer": SGD})
    model, done = start_of(lab, models.plain()), lab.train(threads=2)
    assert distance(done, plain_loop(model, sgd(model), reference, batches_of(done))) < 1e-10
    outputs, truth = (torch.from_numpy(done.predictions[name]) for name in ("outputs", "targets"))
    assert done.fold["metrics"]["loss"] == pytest.approx(reference(outputs, truth).item(), abs=1e-10)
    assert "Sharding changes" not in done.stderr


def test_shards_with_0_1_and_50_valid_targets(lab):
    targets = np.random.default_rng(0).integers(7, size=(12, 50))
    targets[0::3], targets[1::3, 1:] = -100, -100
    lab.data(x=np.random.default_rng(1).integers(7, size=(12, 50)), y=targets, fold=np.repeat([-1, 0], [9, 3]))
    train = {"epochs": 2, "batch_size": 3, "shard_size": 1}
    lab.config(
        {
            "train": train,
            **IN_ORDER,
            "model": part("models:PerToken"),
            "loss": "cross_entropy",
            "optimizer": SGD,
            "split": {"column": "fold"},
        }
    )
    model, done = start_of(lab, models.PerToken()), lab.train(threads=3)
    assert distance(done, plain_loop(model, sgd(model), functional.cross_entropy, batches_of(done, 3))) < 1e-10


def test_each_named_term_is_divided_by_its_own_weight(lab):
    lab.data(x=blobs()["x"], y=SORTED)
    lab.config(
        {**PLAIN, "model": part("models:Named"), "loss": part("objectives:named"), "metrics": [], "optimizer": SGD}
    )
    model, done = start_of(lab, models.Named()), lab.train(threads=3)

    def loss(output, target):
        terms = objectives.named(output, target)
        return terms["class"].mean() + terms["size"] + terms["masked"][0] / terms["masked"][1]

    assert distance(done, plain_loop(model, sgd(model), loss, batches_of(done))) < 1e-10
    figures = done.fold["metrics"]
    assert figures["loss"] == pytest.approx(figures["loss/class"] + figures["loss/size"] + figures["loss/masked"])
    assert done.predictions["outputs"].keys() == {"logits", "extra"}


@pytest.mark.parametrize(("name", "settings"), [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})])
def test_parameters_without_a_gradient_are_left_alone(lab, name, settings):
    data = blobs()
    data["x"][[30, 31, 32, 90, 91], 0] = 200
    lab.data(**data)
    settings = {"lr": 0.05, "weight_decay": 0.1, **settings}
    lab.config({**PLAIN, "model": part("models:Heads"), "optimizer": {"name": name.lower(), **settings}})
    model, done = start_of(lab, models.Heads()), lab.train(threads=3)
    assert 0 < sum(bool((x > 100).any()) for x, _ in batches_of(done)) < 4
    optimizer = getattr(torch.optim, name)(model.parameters(), **settings)
    assert distance(done, plain_loop(model, optimizer, functional.cross_entropy, batches_of(done))) < 1e-10


@pytest.mark.parametrize("arguments", [{"tied": True}, {"sparse": True}])
def test_tied_and_sparse_embeddings(lab, arguments):
    lab.data(x=np.random.default_rng(0).integers(7, size=(96, 5)), y=np.arange(96) % 7)
    lab.config({**PLAIN, "model": {"name": part("models:Tokens"), "args": arguments}, "optimizer": SGD})
    model, done = start_of(lab, models.Tokens(**arguments)), lab.train(threads=2)
    assert distance(done, plain_loop(model, sgd(model), functional.cross_entropy, batches_of(done))) < 1e-10


@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_are_those_of_the_unsplit_batches(lab, momentum):
    lab.config(
        {
            **PLAIN,
            "model": {"name": part("models:normed"), "args": {"momentum": momentum}},
            "train.batches_per_round": 3,
        }
    )
    done, reference = lab.train(threads=3), nn.BatchNorm1d(6, momentum=momentum).double()
    for x, _ in batches_of(done) * 2:
        reference(x)
    for name, value in reference.named_buffers():
        np.testing.assert_allclose(done.weights[f"0.{name}"], value, rtol=0, atol=1e-12)


def test_a_layer_called_twice_advances_twice_and_other_buffers_once_a_round(lab):
    lab.config({**PLAIN, "model": part("models:Stateful"), "train.batches_per_round": 2})
    done, reference = lab.train(threads=3), nn.BatchNorm1d(6).double()
    for x, _ in batches_of(done) * 2:
        reference(2 * x)
        reference(x)
    for name, value in reference.named_buffers():
        np.testing.assert_allclose(done.weights[f"norm.{name}"], value, rtol=0, atol=1e-12)
    assert (done.weights["calls"], done.weights["announcements"]) == (4, 2)  # rounds and epochs
    assert done.weights["doubled"] == 8

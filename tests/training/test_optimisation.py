"""Optimizers, schedules, regimes, layer rules and streams: each keeps the promise and does what it says."""

import itertools
import json
import math
import signal

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file
from torch.nn import functional

from parallel_trainer.config.schema import Config
from parallel_trainer.data import samplers
from parallel_trainer.data.augment import FlipAndCrop
from parallel_trainer.data.targets import Targets
from parallel_trainer.engine.inline import InlineEngine
from parallel_trainer.optim.method import Rates
from parallel_trainer.optim.schedules import RateSchedule
from tests.support.lab import blobs, part, signal_after, signal_command
from tests.support.parts import models
from tests.support.plain_loop import IN_ORDER, batches_of, distance, plain_loop, start_of
from tests.support.slow import one_in

SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9}
SCHEDULER = "torch.optim.lr_scheduler:"
STEPS = 4  # in an epoch

# Every optimizer and every schedule, each in at least one pair.
PAIRS = {
    "sgd, inv": ({**SGD, "momentum_growth": 0.001}, {"name": "inv", "gamma": 0.1}),
    "sgd, sched": (SGD, "sched_2x1e-1_40x5e-2"),
    "sgd, starts": (SGD, {"name": "starts", "starts": [{"epoch": 1, "lr": 0.1}, {"epoch": 3, "lr": 0.2}]}),
    "caffe_sgd, step": ({**SGD, "name": "caffe_sgd"}, {"name": "step", "gamma": 0.9, "step_size": 3}),
    "asgd, estep": ({"name": "asgd", "lr": 0.3}, {"name": "estep", "gamma": 0.9, "step_size": 2}),
    "adam, expep": (
        {"name": "adam", "lr": 0.1, "average_from_epoch": 2},
        {"name": "expep", "gamma": 0.9, "step_size": 2},
    ),
    "adamw, poly": ({"name": "adamw", "lr": 0.1}, {"name": "poly", "gamma": 2}),
    "adadelta, milestones": ({"name": "adadelta"}, {"name": "milestones", "milestones": [2, 4], "gamma": 0.5}),
    "lbfgs, fractions": ({"name": "lbfgs", "lr": 0.1, "max_iter": 2}, {"name": "fractions", "fractions": [0.1]}),
    "NAdam, linear": ({"name": "torch.optim:NAdam", "lr": 0.1}, {"name": "linear", "warmup": 0.1}),
    "RMSprop, cosine": ({"name": "torch.optim:RMSprop", "momentum": 0.5, "args": {"centered": True}}, "cosine"),
    "sgd, CyclicLR": (
        SGD,
        {"name": f"{SCHEDULER}CyclicLR", "per": "step", "args": {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 5}},
    ),
    "adam, MultiStepLR": ({"name": "adam"}, {"name": f"{SCHEDULER}MultiStepLR", "args": {"milestones": [2, 3]}}),
    "sgd, ReduceLROnPlateau": (SGD, {"name": f"{SCHEDULER}ReduceLROnPlateau", "args": {"patience": 0}}),
}


@pytest.mark.parametrize("pair", one_in(7, PAIRS))
def test_a_stop_just_before_and_just_after_a_regime_change_changes_nothing(lab, pair):
    optimizer, schedule = PAIRS[pair]
    # No later epoch can be better by 100, so the regimes begin after epochs 3 and 3 again.
    stopping = {"patience": 2, "min_delta": 100, "regimes": [{"lr": 0.02}, {"lr": 0.01}]}
    settings = {"optimizer": optimizer, "schedule": schedule, "early_stopping": stopping, "train.epochs": 9}
    lab.config(settings | {"model": part("models:normed"), "train.precision": "float64"})
    done = lab.check_promise(threads=(3,), stops=(3 * STEPS, 3 * STEPS + 1))
    assert [(line["regime"], line["epoch"]) for line in done.history] == [
        (1, 1),
        *itertools.product((1, 2, 3), (2, 3)),
    ]


def test_a_kill_between_the_last_bad_epoch_and_the_rollback(lab):
    stopping = {"patience": 1, "min_delta": 100, "regimes": [{"lr": 0.01, "momentum": 0.5}], "optimizer": "kept"}
    checkpoint = {"every_seconds": 0, "snapshot_every": 1}
    lab.config({"optimizer": SGD, "early_stopping": stopping, "train.epochs": 5, "checkpoint": checkpoint})
    lab.train(out="run", hook=signal_after(2 * STEPS + 1, signal.SIGKILL), status=-9)
    assert lab.train(out="run", threads=2).bits() == lab.train().bits()


def test_a_repeated_epoch_gets_a_new_shuffle(lab):
    stopping = {"patience": 1, "min_delta": 100, "regimes": [{"lr": 0.01}]}
    for shuffle in (False, True):
        lab.config({"model": part("models:plain"), "early_stopping": stopping, "train.shuffle": shuffle})
        _, rejected, repeated = (line["fingerprint"] for line in lab.train().history)
        assert (rejected != repeated) == shuffle


@pytest.mark.parametrize("name", one_in(2, ["lbfgs", "cg"]))
def test_a_line_search_keeps_the_promise_even_if_stopped_in_the_middle(lab, name):
    lab.config({"model": part("models:Noisy"), "optimizer": {"name": name, "max_iter": 3, "weight_decay": 0.1}})
    done = lab.check_promise(threads=(3,))
    assert done.weights["layers.1.num_batches_tracked"] == 2 * STEPS

    def stop_within_a_search():
        gradients, earlier = InlineEngine.gradients, []

        def stopping(engine, round_, upcoming):
            earlier.append(round_[0][0].batch)
            if earlier[-3:] == [2, 2, 2]:
                signal_command()
            return gradients(engine, round_, upcoming)

        InlineEngine.gradients = stopping

    lab.train(out="run", hook=stop_within_a_search, status=130)
    resumed = lab.train(out="run")
    assert "after 2 of" in resumed.stderr
    assert resumed.bits() == done.bits()


@pytest.mark.parametrize(
    ("name", "settings", "scheduler", "arguments"),
    [
        ("Adagrad", {"lr": 0.1, "weight_decay": 0.1}, "ExponentialLR", {"gamma": 0.8}),
        ("AdamW", {}, "OneCycleLR", {"max_lr": 0.1, "total_steps": 2 * STEPS}),
        ("adam", {}, "OneCycleLR", {"max_lr": 0.1, "total_steps": 2 * STEPS}),
    ],
)
def test_classes_from_torch_equal_a_plain_loop(lab, name, settings, scheduler, arguments):
    lab.config({**IN_ORDER, "model": part("models:plain")})
    model = start_of(lab, models.plain())
    given = arguments | ({"total_steps": "total_steps"} if "total_steps" in arguments else {})
    done = lab.train(
        threads=3,
        settings={
            "optimizer": {"name": name if name.islower() else f"torch.optim:{name}", **settings},
            "schedule": {"name": SCHEDULER + scheduler, "args": given, "per": "step"},
        },
    )
    optimizer = getattr(torch.optim, name.replace("adam", "Adam"))(model.parameters(), **settings)
    after = getattr(torch.optim.lr_scheduler, scheduler)(optimizer, **arguments).step
    plain_loop(model, optimizer, functional.cross_entropy, batches_of(done), after_step=after)
    assert distance(done, model) < 1e-10


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "milestones", "milestones": [2, 4]}, [1, 0.1, 0.1, 0.01]),
        ({"name": "fractions", "fractions": [0.5, 0.75]}, [1, 1, 0.1, 0.01]),
        ({"name": "linear", "warmup": 0.5}, [0.5, 1, 1, 0.5]),
        ({"name": "poly", "gamma": 2, "step_size": 2}, [1, 0.25, 0, 0]),
    ],
)
def test_rates_by_epoch(schedule, expected):
    config = Config.model_validate(
        {"data": {"path": "x"}, "model": "mlp", "train": {"epochs": 4}, "schedule": schedule}
    )
    pace = RateSchedule(config, Rates(1.0, 0.0, 0.0), 1, None)
    assert [pace.rates(steps, steps + 1, 0).lr for steps in range(4)] == pytest.approx(expected)


@pytest.mark.parametrize("monitor", ["loss", "accuracy"])
def test_a_plateau_is_judged_in_the_monitors_direction_and_marks_the_score(lab, monitor):
    schedule = {"name": f"{SCHEDULER}ReduceLROnPlateau", "args": {"patience": 1}}
    done = lab.train(
        settings={"schedule": schedule, "evaluation.monitor": monitor, "train.epochs": 4, "split.inner": 0}
    )
    assert [line["best"] for line in done.history[:3]] == [True] * 3
    assert [line["lr"] for line in done.history] == [0.01] * 4
    assert done.fold["optimistic"]


def test_a_regime_may_outlast_a_schedulers_total(lab):
    schedule = {"name": f"{SCHEDULER}OneCycleLR", "args": {"max_lr": 0.1, "total_steps": "total_steps"}}
    stopping = {"patience": 1, "min_delta": 100, "regimes": [{"lr": 0.01}], "optimizer": "kept"}
    _, last, beyond = lab.train(settings={"schedule": schedule, "early_stopping": stopping}).history
    assert beyond["lr"] == last["lr"] < 1e-5


def test_initialisers_ties_and_a_forced_dropout_rate(lab):
    rules = [
        {"name": "5", "init": {"name": "gauss", "std": 2, "bias": 0.25}},
        {"type": "Linear", "index": 1, "init": {"name": "uniform", "bound": 0.08}},
    ]
    lab.config({"model": {"name": part("models:deep"), "tie": [["3", "4"]]}, "optimizer": {"name": "sgd", "lr": 0}})
    weights = lab.train(settings={"model.init": "he", "layers": rules}).weights
    assert weights["3.weight"].std() == pytest.approx(math.sqrt(2 / 200), rel=0.02)
    assert weights["5.weight"].std() == pytest.approx(2, rel=0.1)
    assert 0.07 < abs(weights["0.bias"]).max() <= 0.08
    assert [set(weights[name]) for name in ("3.bias", "5.bias", "1.weight")] == [{0}, {0.25}, {1}]
    assert lab.train(settings={"model.init": "nin"}).weights["3.weight"].std() == pytest.approx(0.05, rel=0.02)

    trained = lab.train(settings={"optimizer.lr": 0.1})
    assert (trained.weights["3.weight"] == trained.weights["4.weight"]).all()
    same, other = (lab.train(settings={"optimizer.lr": 0.1, "model.dropout": rate}).fold for rate in (0.1, 0.5))
    assert same["fingerprint"] == trained.fold["fingerprint"] != other["fingerprint"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"layers": [{"name": "encoder", "lr_factor": 2}]}, '"encoder" in layers.0 matches nothing'),
        ({"layers": [{"type": "Linear", "index": 3, "lr_factor": 2}]}, "The layers are: 0 (Linear), 3 (Linear)"),
        ({"layers": [{"name": "0"}]}, "the rule does nothing"),
        ({"model.tie": [["0", "3"]]}, "cannot be tied"),
        ({"optimizer": "lbfgs", "train.batches_per_round": 2}, "Set train.batches_per_round to 1"),
        ({"optimizer": "torch.optim:LBFGS", "train.batches_per_round": 2}, "Set train.batches_per_round to 1"),
        ({"optimizer": {"name": "torch.optim:Adam", "momentum": 0.9}}, 'no argument "momentum"'),
        ({"optimizer": {"name": "torch.optim:Adam", "args": {"eps": -1}}}, "Invalid epsilon"),
        ({"early_stopping.regimes": [{"lr": 0.1, "momentum": 0.9}]}, "adam has none"),
        ({"optimizer": "cg", "schedule": "cosine"}, "no learning rate"),
        ({"optimizer": "sgd", "schedule": "sched_1x1e-2"}, "ends before epoch 2"),
        ({"schedule": "sched_5x1e-3"}, "optimizer.lr has no effect"),
        ({"schedule": {"name": "step", "gamma": 0.5}}, "step needs step_size"),
        ({"optimizer": {"name": "torch.optim:Adagrad", "momentum_growth": 0.1}}, "needs a momentum"),
        ({"loss": "model", "early_stopping.patience": 2}, "no loss in evaluation"),
        ({"strategy": 1}, "strategy 1 sets optimizer.name to sgd"),
    ],
)
def test_what_cannot_work_is_refused(lab, settings, words):
    assert words in lab.refusal(settings=settings)


def test_short_forms_of_set(lab):
    lab.config({"optimizer": {}})
    short = lab.train("--strategy", 2, "--patience", 1, "--epochs", 3, "--batch-size", 8, "--seed", 7, out=None)
    settings = {"strategy": 2, "early_stopping.patience": 1, "train.epochs": 3, "train.batch_size": 8, "seed": 7}
    assert "already finished" in lab.train(settings=settings, out=None).stderr
    assert short.history[0]["lr"] == pytest.approx(0.5, rel=1e-4)
    assert "disagree" in lab.refusal("--seed", 1, settings={"seed": 2})


def test_an_endless_stream_keeps_its_place_between_epochs(lab):
    whole, halves = (
        lab.train(settings={"model": part("models:plain"), "train.epoch_size": size, "train.epochs": 6 // size})
        for size in (6, 3)
    )
    assert whole.fold["fingerprint"] == halves.fold["fingerprint"]
    drawn = np.concatenate(list(itertools.islice(samplers.passes(np.arange(10), 4, np.random.default_rng(0)), 5)))
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert drawn[:10].tolist() != drawn[10:].tolist()


@pytest.mark.parametrize(("background", "shares"), [(0, [0.5, 0.5, 0]), (2, [0.25, 0.25, 0.5])])
def test_the_balanced_sampler_draws_a_class_and_then_its_next_row(background, shares):
    labels = np.zeros((100, 3))
    labels[:3, 0] = labels[3:50, 1] = 1
    targets = Targets("multilabel", (3,), 3, values=labels)
    drawn = next(samplers.balanced(np.arange(100), 4000, np.random.default_rng(0), targets, background))
    assert np.histogram(drawn, [0, 3, 50, 100])[0] / 4000 == pytest.approx(shares, abs=0.03)
    assert all(sorted(three) == [0, 1, 2] for three in drawn[drawn < 3][:300].reshape(-1, 3))


def test_training_pass_metrics_timers_and_snapshots_with_their_scores(lab):
    settings = {"train.metrics": True, "train.epochs": 3, "checkpoint.snapshot_every": 1, "optimizer.lr": 0}
    lab.config({"model": part("models:plain"), "metrics": ["accuracy", "f1"], "train.precision": "float64", **settings})
    model, done = start_of(lab, models.plain()), lab.train(threads=2)
    right = [(model(x).argmax(1) == y).sum().item() for x, y in batches_of(done)]
    assert done.history[-1]["train"] == {
        "loss": pytest.approx(done.history[0]["train"]["loss"]),
        "accuracy": sum(right) / 64,
    }
    with safe_open(done.folder / "snapshots/epoch-0002.safetensors", "np") as snapshot:
        assert [line | {"seconds": None} for line in json.loads(snapshot.metadata()["history"])] == done.history[1:2]
    lines = [line for line in (done.run / "log.txt").read_text().splitlines() if "lr 0" in line]
    assert ["ms a step" in line for line in lines] == [False, False, True]  # the first ten steps are left out


@pytest.mark.parametrize("channels", ["first", "last"])
def test_flip_and_crop_moves_each_image_within_its_padding(channels):
    image = torch.from_numpy(blobs(1, (3, 6, 8))["x"][0])
    padded = functional.pad(image, [1] * 4)
    possible = [side[:, y : y + 6, x : x + 8] for side in (padded, padded.flip(2)) for y in range(3) for x in range(3)]
    torch.manual_seed(0)
    batch = image.expand(300, -1, -1, -1)
    crops = FlipAndCrop(padding=1)(batch if channels == "first" else batch.movedim(1, 3), None)[0]
    crops = crops if channels == "first" else crops.movedim(3, 1)
    assert {[crop.equal(one) for one in possible].index(True) for crop in crops} == set(range(18))


def test_the_momentum_of_a_weight_that_gets_no_gradient_ends_at_zero_and_not_at_a_denormal(lab):
    x = blobs()["x"]
    x[:, 0] = np.arange(96) == 0  # so its weights have a gradient in one batch of an epoch
    lab.data(x=x, y=blobs()["y"], fold=np.where(np.arange(96) < 64, -1, 1))
    train = {"epochs": 2, "batch_size": 1, "shuffle": False}
    lab.config(
        {"split": {"column": "fold"}, "train": train, "optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0.22}}
    )
    state = load_file(lab.train().folder / "checkpoint.safetensors")
    first = next(value for name, value in state.items() if "momentum" in name and value.shape == (8, 6))
    assert not first[:, 0].any() and first[:, 1:].any()

"""The optimisation methods, through the real trainer, against trajectories computed with Torch7."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from parallel_trainer.execution.fold_run import FoldRun
from parallel_trainer.objectives.metrics import Weighted, average_precision, interpolated_map
from parallel_trainer.objectives.scored_rows import ScoredRows
from tests.support.lab import part
from tests.support.slow import ALL_TESTS
from tests.support.torch7 import REFERENCE, cases

A, B, START = (np.array(REFERENCE["problem"][name], dtype=float) for name in ("A", "b", "x0"))
PROBLEM = {
    "data.task": "regression",
    "model": {"name": part("least_squares:Solution"), "args": {"start": START.tolist()}},
    "loss": part("least_squares:half_squared_error"),
    "split": {"column": "fold", "inner": 0},
    "train": {"epochs": 4, "batch_size": 6, "shard_size": 2, "shuffle": False, "precision": "float64"},
}


def vector(path):
    weights = load_file(path)
    return np.concatenate([weights[f"module{n}.{kind}"].ravel() for n in (1, 2) for kind in ("weight", "bias")])


def follow(lab, settings, expected, tolerance=1e-9, hook=None):
    """Check the weights after each epoch."""
    lab.data(x=np.vstack([A, A[:2]]), y=np.append(B, B[:2]), fold=np.repeat([-1, 1], [18, 2]))
    lab.config(PROBLEM | settings | {"optimizer.constraint": part("least_squares:record")})
    for threads in (1, 3) if ALL_TESTS else (1,):
        done, log = lab.train(threads=threads, hook=hook), lab.path / "steps.jsonl"
        steps = [json.loads(line) for line in log.read_text().splitlines()]
        log.unlink()
        np.testing.assert_allclose(steps[2::3], expected, rtol=0, atol=tolerance)
    return done


@cases("toolbox")
def test_toolbox(lab, case):
    opt = case["opt"]
    momentum, dampening = opt.get("momentum", 0), opt.get("momdampening", -1)
    optimizer = {
        "SGD": {"name": "sgd", "momentum": momentum, "dampening": momentum if dampening == -1 else dampening},
        "SGDCaffe": {"name": "caffe_sgd", "momentum": momentum},
        "Adam": {"name": "adam"},
        "ASGD": {"name": "asgd", "average_from_epoch": opt.get("asgdE0")},
        "LBFGS": {"name": "lbfgs", "max_iter": opt.get("maxIter", 5)},
    }[opt.get("optimization", "SGD")] | {
        "lr": opt.get("learningRate", 0.1),
        "weight_decay": opt.get("weightDecay", 0),
        "caffe_biases": opt.get("caffeBiases", False),
        "decay_until_epoch": opt.get("weightDecayMaxEpoch"),
    }
    effects, kinds = {"lrFactor": "gradient_factor", "decayFactor": "decay_factor"}, {"W": "weight", "B": "bias"}
    settings = {
        "optimizer": optimizer,
        "schedule": {
            "name": opt.get("lrdPolicy", "fixed"),
            "gamma": opt.get("lrdGamma"),
            "step_size": opt.get("lrdStep"),
        },
        "layers": [
            {"name": name, "parameters": kinds[tag[-1]], effects[tag[:-1]]: value}
            for name, tags in case["tags"].items()
            for tag, value in tags.items()
        ],
        "checkpoint.snapshot_every": 1 if "ax" in case else None,
    }
    done = follow(lab, settings, case["x"], 1e-6 if optimizer["name"] == "adam" else 1e-9)
    if "ax" in case:
        saved = [*sorted(done.folder.glob("snapshots/*")), done.folder / "weights.safetensors"]
        np.testing.assert_allclose(list(map(vector, saved)), [*case["ax"], case["ax"][-1]], rtol=0, atol=1e-9)
        np.testing.assert_allclose(done.predictions["outputs"], A[:2] @ case["ax"][-1], atol=1e-9)


@cases("regimes")
def test_regimes(lab, case):
    given = case["settings"]
    script = {"name": part("least_squares:Scripted"), "args": {"values": given["scripted_validation_losses"]}}
    settings = {
        "strategy": given["strategy"],
        "optimizer": {"clip_value": given["clamp"]},
        "train.batches_per_round": given["frequency"],
        "train.epochs": given["epochs"],
        "early_stopping": {"patience": given["patience"], "optimizer": given["optimizer_on_regime_change"]},
        "metrics": [script | {"better": "lower"}],
        "evaluation": {"monitor": "Scripted", "report": "best"},
    }

    def start_late():
        original = FoldRun.start

        def start(self, new_engine):
            original(self, new_engine)
            self.state.progress.steps = given["start_evalCounter"]

        FoldRun.start = start

    done = follow(lab, settings, case["x"], hook=start_late)
    assert [line["epoch"] for line in done.history] == case["epochs"]
    assert done.fold["reported_epoch"] == case["best"]["epoch"]
    np.testing.assert_allclose(vector(done.folder / "weights.safetensors"), case["best"]["x"], rtol=0, atol=1e-9)


@cases("sgd")
def test_plain_sgd(lab, case):
    given, config = case["settings"], case["settings"]["config"]
    rates = given["lr_by_epoch"]
    settings = {
        "optimizer": {
            "name": "sgd",
            "lr": rates[0],
            "momentum": config["momentum"],
            "dampening": config.get("dampening", config["momentum"]),
            "nesterov": config.get("nesterov", False),
            "weight_decay": config.get("weightDecay", config.get("weightDecays", [0])[0]),
            "clip_value": given.get("clamp"),
        }
    }
    if first := given.get("reset_state_at_epoch"):
        settings["schedule"] = {"name": "starts", "starts": [{"epoch": e, "lr": rates[e - 1]} for e in (1, first)]}
    elif len(set(rates)) > 1:
        settings["schedule"] = {"name": "fractions", "fractions": [0.5, 0.75]}
    if factors := config.get("learningRates"):
        settings["layers"] = [
            {"type": "Linear", "index": 2, "parameters": kind, "lr_factor": factor}
            for kind, factor in zip(("weight", "bias"), factors[3:], strict=True)
        ]
    follow(lab, settings, case["x"])


@pytest.mark.parametrize("name", ["cg", "lbfgs"])
@pytest.mark.parametrize("decay", [0, 0.05])
def test_a_line_search_reaches_the_least_squares_minimum(lab, name, decay):
    lab.data(x=np.vstack([A, A[:2]]), y=np.append(B, B[:2]), fold=np.repeat([-1, 1], [18, 2]))
    optimizer = {"name": name, "weight_decay": decay} | ({"line_search_fn": "strong_wolfe"} if name == "lbfgs" else {})
    lab.config(PROBLEM | {"optimizer": optimizer, "train.batch_size": 18})
    minimum = np.linalg.solve(A.T @ A / 18 + decay * np.eye(5), A.T @ B / 18)
    for threads in (1, 3):
        found = vector(lab.train(threads=threads).folder / "weights.safetensors")
        np.testing.assert_allclose(found, minimum, atol=1e-6 if name == "cg" else 1e-4)


def check_criterion(lab, outputs, settings, loss, gradient):
    model = {"name": part("least_squares:Table"), "args": {"outputs": outputs}}
    train = {"epochs": 1, "batch_size": 4, "shard_size": 1, "precision": "float64"}
    lab.config(
        {"model": model, "split": {"column": "fold"}, "train": train, "optimizer": {"name": "sgd", "lr": 1}} | settings
    )
    for threads in (1, 3):
        done = lab.train(threads=threads)
        assert done.history[0]["train"]["loss"] == pytest.approx(loss, abs=1e-9)
        np.testing.assert_allclose(outputs - done.weights["outputs"], gradient, rtol=0, atol=1e-9)


def twice(**arrays):
    """The rows to train on, and the same again to hold out."""
    rows = len(next(iter(arrays.values())))
    arrays["x"] = np.arange(rows)[:, None]
    return {name: np.concatenate([a, a]).astype(float) for name, a in arrays.items()} | {
        "fold": np.repeat([-1, 1], rows)
    }


@cases("criteria", "cosine")
def test_the_cosine_embedding_loss(lab, case):
    lab.data(**twice(embeddings=case["targets"], y=case["outcomes"]))
    settings = {
        "data.targets": {"embeddings": "embeddings", "outcomes": "y"},
        "loss": {"name": "cosine_embedding", "args": {"margin": case["margin"]}},
    }
    check_criterion(lab, case["predictions"], settings, case["loss"], case["grad_predictions"])


@cases("criteria", "2d")
def test_the_multilabel_loss(lab, case):
    lab.data(**twice(y=case["labels"]))
    check_criterion(lab, case["logits"], {"loss": "binary_cross_entropy"}, case["loss"], case["grad_logits"])


@cases("map")
def test_interpolated_map(case):
    reading = Weighted(ScoredRows("multilabel", np.array(case["scores"], dtype=float), np.array(case["labels"])))
    assert interpolated_map(reading).item() == pytest.approx(np.nan if case["mAP"] == -1 else case["mAP"], nan_ok=True)
    if case["name"] == "one_label":
        assert average_precision(reading).item() == pytest.approx(7 / 12)

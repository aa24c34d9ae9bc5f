"""What goes wrong between workers and users' models."""

import json
import os
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.lab import ROOT, blobs, forked, part, read_h5
from tests.support.slow import slow

RUDE_MODEL = """
import torch
torch.set_num_threads(4)
torch.manual_seed(0)
ORDER = list({"alpha", "beta", "gamma", "delta", "epsilon", "zeta"})

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(600, 600), torch.nn.ReLU(), torch.nn.Linear(600, 3))

    def forward(self, x):
        print("noise on stdout")
        return super().forward(x) * len(ORDER[0] + ORDER[1] * 2)
"""


@slow
def test_thread_counts_and_hash_seeds_of_the_environment_change_nothing(lab):
    lab.data(**blobs(shape=(600,)))
    lab.write("rude.py", RUDE_MODEL)
    lab.config({"model": "rude.py:Net", "train.shard_size": 8})
    runs = [
        lab.python(
            ROOT / "cli.py",
            *lab.arguments(threads=threads),
            environment={"OMP_NUM_THREADS": omp, "MKL_NUM_THREADS": omp, "PYTHONHASHSEED": seed},
        )
        for threads, omp, seed in [(1, "6", "2"), (2, None, None)]
    ]
    assert runs[0].bits() == runs[1].bits() == lab.train().bits()
    assert "noise on stdout" in runs[1].stderr
    assert len({fold["initial_fingerprint"] for fold in lab.sweep(threads=2).json["folds"]}) == 3


def test_a_transforms_draws_differ_between_generators_shards_epochs_and_folds(lab):
    lab.config({"data.transform": part("pipelines:jitter")})
    lab.sweep(threads=2, hook=lambda: os.environ.update(DRAWS="draws.txt"))
    shards = set((lab.path / "draws.txt").read_text().splitlines())  # a stack reads those that it checks twice
    draws = [draw for line in shards for draw in json.loads(line)]
    assert len(draws) == len(set(draws)) == 3 * (3 * 2 * 16)  # training shards only


def test_seeds_0_1_and_2_to_the_32_differ_but_share_their_folds(lab):
    runs = [lab.train(settings={"seed": seed}) for seed in (0, 1, 2**32)]
    assert len({done.fold["fingerprint"] for done in runs}) == 3
    assert len({done.predictions["rows"].tobytes() for done in runs}) == 1


@pytest.mark.parametrize(
    ("model", "sizes", "steps"),
    [
        ("normed", {"batch_size": 16}, 2),
        ("normed", {"batch_size": 16, "shard_size": 4}, 2),
        ("plain", {"batch_size": 1}, 33),
        ("plain", {"batch_size": 16, "shard_size": 1}, 2),
    ],
)
def test_33_rows_are_all_trained_on(lab, model, sizes, steps):
    lab.data(**blobs(43), fold=np.repeat([-1, 0], [33, 10]))
    lab.config(
        {
            "model": part(f"models:{model}"),
            "train": {"epochs": 1, **sizes},
            "split": {"column": "fold"},
            "data.transform": part("pipelines:count_rows"),
        }
    )
    done = lab.train(threads=2)
    shards = list(map(int, (lab.path / "rows.txt").read_text().split()))
    assert (sum(shards), done.history[0]["steps"]) == (33, steps)
    assert (max(shards) == 1) == (model == "plain")


def test_a_model_built_in_evaluation_mode_trains_with_dropout(lab):
    first, second = (
        lab.train(threads=2, settings={"model": part(f"models:in_{mode}_mode")}) for mode in ("evaluation", "training")
    )
    assert first.fold["fingerprint"] == second.fold["fingerprint"]
    weights, x = first.weights, blobs()["x"][first.predictions["rows"]]
    np.testing.assert_allclose(first.predictions["outputs"], x @ weights["1.weight"].T + weights["1.bias"], atol=1e-5)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("model", "arguments", "name"),
    [
        ("Tokens", {"max_norm": 0.1}, "embedding.weight"),
        ("Clamping", {"assign": True}, "weight"),
        ("Clamping", {"assign": False}, "weight"),
    ],
)
def test_a_forward_pass_that_writes_to_a_parameter_is_refused_by_name(lab, threads, model, arguments, name):
    if model == "Tokens":
        lab.data(x=np.arange(96 * 5).reshape(96, 5) % 7, y=np.arange(96) % 7)
    message = lab.refusal(threads=threads, settings={"model": {"name": part(f"models:{model}"), "args": arguments}})
    assert f'"{name}"' in message
    assert "optimizer.constraint" in message


def test_10_held_out_rows_on_3_workers_are_each_scored_once_in_order(lab):
    data = blobs(30)
    lab.data(**data)
    done = lab.train(threads=3, settings={"evaluation.shard_size": 3, "model.args": {"hidden": []}})
    rows, weights = done.predictions["rows"], done.weights
    assert rows.tolist() == sorted(set(rows)) == read_h5(done.run / "splits.h5")["fold-1"]["held_out"].tolist()
    assert len(rows) == 10
    np.testing.assert_allclose(
        done.predictions["outputs"], data["x"][rows] @ weights["0.weight"].T + weights["0.bias"], atol=1e-5
    )
    assert done.fold["metrics"]["accuracy"] == np.mean(done.predictions["outputs"].argmax(1) == data["y"][rows])


def test_weights_are_saved_under_every_key_of_the_state_dict(lab):
    lab.data(x=np.arange(96 * 5).reshape(96, 5) % 7, y=np.arange(96) % 7)
    done = lab.train(settings={"model": {"name": part("models:Tokens"), "args": {"tied": True}}})
    weights = load_file(done.folder / "weights.safetensors")
    np.testing.assert_array_equal(weights["embedding.weight"], weights["output.weight"])


def test_more_workers_than_shards_are_not_started(lab):
    message = lab.train(threads=8).stderr
    assert "Using 4 of 8 workers" in message
    assert "train.shard_size" in message


def poison_row(lab, how, row=21):
    """The rehearsal meets only the first batch."""
    data = blobs()
    data["x"][row, 0] = 1000
    lab.data(**data, fold=np.repeat([-1, 0, 1], 32))
    lab.config(
        {
            "model": {"name": part("models:Failing"), "args": {"how": how}},
            "split": {"column": "fold"},
            "train.shuffle": False,
        }
    )


@pytest.mark.parametrize(
    ("how", "threads", "words"),
    [
        ("nan", 1, ["NaN"]),
        ("nan", 3, ["NaN"]),
        ("raise", 1, ["Traceback", "models.py", "ZeroDivisionError: the user's own mistake"]),
        ("raise", 3, ["Traceback", "models.py", "ZeroDivisionError: the user's own mistake"]),
        (int(signal.SIGKILL), 2, ["3 workers in a row", "SIGKILL"]),
    ],
)
def test_a_shard_that_always_fails_ends_the_fold_and_is_named(lab, how, threads, words):
    poison_row(lab, how)
    done = lab.train(threads=threads, status=1)
    assert (done.fold["status"], done.fold["metrics"]) == ("failed", None)
    for word in [*words, "epoch 1, batch 2, rows 20, 21, 22, 23"]:
        assert word in done.fold["error"]
        assert word in done.stderr
    assert ("again" in done.stderr) == isinstance(how, int)  # an exception is not retried


def test_in_a_sweep_a_shard_that_always_crashes_is_named_too(lab):
    poison_row(lab, int(signal.SIGKILL))
    for fold in lab.sweep(threads=2, status=1).json["folds"]:
        assert "rows 20, 21, 22, 23" in fold["error"]


def test_code_that_crashes_in_the_rehearsal_is_an_error_that_names_its_trial(lab):
    poison_row(lab, "nan", row=5)
    done = lab.sweep(threads=2, settings={"grid.model.args.how": ["nan", int(signal.SIGKILL)]}, status=1)
    assert "trial 2 on the first rows of fold 1 was lost 3 times. The last was killed by SIGKILL" in done.json["error"]


def test_debug_leaves_the_exception_to_a_debugger(lab):
    poison_row(lab, "raise")
    assert "gradients/runner.py" in lab.train("--debug", status=1, hook=forked).stderr

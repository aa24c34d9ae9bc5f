"""Shards that exchange BatchNorm's moments keep the promise, wherever they are computed and whoever dies meanwhile."""

import threading

import pytest

from parallel_trainer.support.environment import EAGER
from parallel_trainer.training.gradients.trace.traced import Checks
from parallel_trainer.training.passes.shard import ShardPasses
from tests.support.faults import once, suicide
from tests.support.lab import Spy, blobs, part
from tests.support.ranks import agreed, on_ranks
from tests.support.rehearsals import rehearsing

NORMS = ["plain", "called twice", "sync", "sync, subclassed"]
EIGHT_SHARDS = {"train": {"epochs": 2, "batch_size": 24, "shard_size": 3}}


def model(name, **args):
    return {"model": {"name": part(f"batches:{name}"), "args": args}}


def dying_between_layers(*, always=False):
    """A hook: a worker dies in its second turn of a batch, when its shards wait at the second BatchNorm layer."""

    def hook():
        resume = ShardPasses.resume

        def resuming(passes, shard):
            if shard.turn.number == 2 and shard.batch == 1 and shard.position == 7 and not rehearsing.is_set():
                suicide()() if always else once("struck", suicide())
            resume(passes, shard)

        ShardPasses.resume = resuming

    return hook


def test_workers_ranks_and_a_death_between_two_layers_change_no_bit(lab):
    lab.config(model("mlp", norms=NORMS, dropout=0.2) | EIGHT_SHARDS)
    expected = lab.check_promise(threads=(2, 3, 8)).bits()
    assert agreed(on_ranks(lab, 3)).bits() == expected
    lost = lab.train(threads=3, hook=dying_between_layers())
    assert "SIGKILL" in lost.stderr and lost.bits() == expected
    error = lab.train(threads=2, hook=dying_between_layers(always=True), status=1).fold["error"]
    assert "3 workers in a row were lost" in error and "train.batch_norm is shard" in error


@pytest.mark.parametrize(
    "settings",
    [
        model("Drawing"),
        model("spectral") | {"train.batches_per_round": 3},
        model("mlp") | {"train.precision": "bfloat16"},
    ],
    ids=["generators", "buffers, and a short batch in the round", "autocast"],
)
def test_shards_that_wait_in_one_process_leave_each_other_alone(lab, settings):
    lab.data(**blobs(76))  # the last batch is one shard
    lab.config(EIGHT_SHARDS | settings)
    assert lab.train().bits() == lab.train(threads=3).bits()


@pytest.mark.parametrize("threads", [1, 3])
def test_shards_that_reach_different_layers_end_in_an_error(lab, threads):
    data = blobs()
    data["x"][-2:] = 1000
    lab.data(**data)
    lab.config(model("Branching") | {"train.shuffle": False, "train.epochs": 1, "split.kind": "kfold"})
    error = lab.train(threads=threads, status=1).fold["error"]
    assert 'one is at "norm" while another is at the end' in error and "Set train.shard_size" in error


def test_no_thread_outlives_a_fold(lab):
    lab.config(model("mlp"))
    lab.train("--debug")
    for thread in threading.enumerate():
        if thread.name == "shard":
            thread.join(10)
            assert not thread.is_alive()


PHASES = [
    {"name": "head", "layers": ["5"], "loss": part("batches:first_phase"), "optimizer": "sgd"},
    {"name": "body", "layers": ["0", "1", "4"], "loss": part("batches:second_phase"), "optimizer": "adam"},
]
TRACED = {
    "a loss of the whole batch": model("mlp", dropout=0.2) | {"loss": part("batches:class_weights")},
    "the same without BatchNorm": model("mlp", norms=[]) | {"loss": part("batches:hardest_half")},
    "phases": model("mlp", dropout=0.2) | {"phases": PHASES, "optimizer": {}},
    "a LightningModule": model("Step") | {"model.lightning": True, "optimizer": {}},
    "shards without a valid target": model("mlp")
    | {"loss": {"name": "cross_entropy", "args": {"ignore_index": 0}}, "train.shard_size": 2},
}


@pytest.mark.parametrize("case", TRACED)
def test_it_is_traced_with_the_eager_bits(lab, monkeypatch, case):
    passed, original = [], Checks.passed
    lab.config(TRACED[case])
    done = lab.train(hook=Spy(lambda patch: patch.setattr(Checks, "passed", lambda own: passed.append(original(own)))))
    assert len(passed) >= 2
    monkeypatch.setenv(EAGER, "1")
    assert done.bits() == lab.train().bits()

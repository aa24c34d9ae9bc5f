"""How many workers a fold uses follows their cost, and `train.math_threads` does not. Neither changes the result."""

import os
import signal
import time
from types import SimpleNamespace

import pytest
import torch

from parallel_trainer.engine.placement import Placement
from parallel_trainer.execution import local
from parallel_trainer.optim.optimizer import Optimizer
from parallel_trainer.support.environment import ALL_WORKERS
from parallel_trainer.training.types.shards import Clock
from tests.support.cases import use_case
from tests.support.faults import on_call, suicide
from tests.support.lab import blobs, part, signal_after
from tests.support.plain_loop import IN_ORDER, batches_of, distance, plain_loop, start_of
from tests.support.slow import one_in, slow


@pytest.fixture
def by_cost(monkeypatch):
    """On a machine of three cores."""
    monkeypatch.delenv(ALL_WORKERS)
    monkeypatch.setattr(local, "usable_cpus", lambda: 3)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [({8: 4, 4: 3, 2: 2, 1: 1}, 1), ({8: 3, 4: 2, 2: 4}, 4), ({8: 1, 4: 2}, 8), ({8: 500}, 8)],
)
def test_the_fastest_number_of_workers_is_kept(monkeypatch, seconds, expected):
    now, said = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.delenv(ALL_WORKERS)
    policy = Placement(clock := Clock(), SimpleNamespace(emit=lambda notice: said.append(notice.text)), is_timed=True)
    for batch in range(1, 81):
        now[0] += seconds[workers := policy.workers(8, [[SimpleNamespace(epochs_run=0, batch=batch)]])] / 1000
        clock.waiting = now[0] / 2
    assert workers == expected
    assert [f"{expected} of 8 workers" in text for text in said] == [True] * (expected < 8)


@pytest.mark.parametrize(
    "case", one_in(2, ["buffers and set_epoch", "cnn, 1 a round", "read ahead from disk", "named losses"])
)
def test_a_coordinator_that_computes_too_gives_the_same_bits(lab, by_cost, case):
    use_case(lab, case)
    expected = lab.train().bits()
    lab.train(threads=2, out="run", hook=signal_after(3), status=128 + signal.SIGINT)
    resumed = lab.train(threads=8, out="run")
    assert "Using 3 of 8 workers: this process may use 3 cores." in resumed.stderr
    assert resumed.bits() == expected


def test_a_coordinator_that_crashes_is_replaced(lab, by_cost):
    done = lab.train(threads=2, hook=on_call(Optimizer, "step", 3, suicide()))
    assert "A new one goes on" in done.stderr
    assert done.bits() == lab.train().bits()


@slow
def test_math_threads_are_part_of_the_experiment_and_not_of_the_machine(lab):
    def on_one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    lab.data(**blobs(192, (1, 6, 6)))
    lab.config({"model": part("models:cnn"), "train": {"epochs": 2, "batch_size": 64, "shard_size": 32}})
    single = lab.train(out=None)
    lab.config(
        {"model": part("models:cnn"), "train": {"epochs": 2, "batch_size": 64, "shard_size": 32, "math_threads": 2}}
    )
    reference = lab.check_promise()
    assert lab.train(hook=on_one_core).bits() == reference.bits() != single.bits()
    own = lab.train(out=None)
    assert own.run != single.run
    lab.command("export", own.run, "--output", "exported")


def test_math_threads_give_plain_pytorchs_weights(lab):
    lab.config(
        {
            **IN_ORDER,
            "model": {"name": part("traceable:sequential"), "args": {"dropout": 0}},
            "train.math_threads": 3,
            "optimizer": {"name": "sgd", "lr": 0.1},
        }
    )
    layers = torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Identity(), torch.nn.Linear(16, 3)
    model, done = start_of(lab, torch.nn.Sequential(*layers)), lab.train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert distance(done, plain_loop(model, optimizer, torch.nn.functional.cross_entropy, batches_of(done, 16))) < 1e-10


@pytest.mark.parametrize(
    "optimizer", one_in(3, [{"name": "adam"}, {"name": "sgd", "momentum": 0.9}, {"name": "adadelta"}])
)
def test_threads_that_step_a_long_vector_between_them_give_the_same_bits(lab, by_cost, optimizer):
    lab.config({"model": {"name": part("traceable:sequential"), "args": {"width": 110_001}}, "optimizer": optimizer})
    expected = lab.train().bits()
    lab.train(threads=2, out="run", hook=signal_after(3), status=128 + signal.SIGINT)
    assert lab.train(threads=3, out="run").bits() == expected

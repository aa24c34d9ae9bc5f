"""`verify` passes what keeps the promise, and names the culprit in what does not."""

import pytest

from parallel_trainer.audit import verify
from parallel_trainer.engine.workers.coordinator import ProcessEngine
from tests.support.lab import ROOT, part
from tests.support.slow import one_in, slow

WITHOUT_DATA = ("sonar", "reviews")  # their data is not shipped
SHIPPED = [None, *(path for path in sorted(ROOT.glob("configs/**/*.yaml")) if path.parent.name not in WITHOUT_DATA)]


def around(layer):
    return {"model": {"name": part("faults:around"), "args": {"layer": layer}}}


FAULTS = {
    "os.urandom": (around("Urandom"), {"stage": "module", "name": "culprit", "round": 1, "shard": 1}, "os.urandom"),
    "a counter": (around("Counting"), {"stage": "module", "name": "culprit", "round": 1}, "attribute calls"),
    "its caller": (around("Wrapping"), {"stage": "module", "name": "culprit"}, "generator in generator"),
    "step 50": (
        {**around("Late"), "train": {"epochs": 2, "batch_size": 2}},
        {"stage": "module", "name": "culprit", "round": 50, "epoch": 2, "batch": 18},
        "os.urandom",
    ),
    "the process id": (
        {"data.transform": part("faults:by_process")},
        {"stage": "data", "name": "data.transform", "round": 1},
        "process id",
    ),
    "a dataset": (
        {"data": {"dataset": part("faults:Unseeded")}},
        {"stage": "data", "name": "data.dataset", "round": 1},
        "set_random_seed",
    ),
    "a backward pass": (around("NoisyBackward"), {"stage": "gradient", "name": "culprit"}, "autograd"),
    "a factory": ({"model": part("faults:unseeded_weights")}, {"stage": "initial weights", "name": "bias"}, "factory"),
    "a loss": ({"loss": part("faults:noisy_loss")}, {"stage": "loss"}, "os.urandom"),
    "a constraint": ({"optimizer.constraint": part("faults:noisy_constraint")}, {"stage": "update"}, "constraint"),
    "a metric": ({"metrics": [part("faults:noisy_metric")]}, {"stage": "metrics"}, "os.urandom"),
}


def verified(lab, *more, **options):
    return lab.command("verify", "config.yaml", "--json", "--threads", "1,2", *more, **options).json


@pytest.mark.parametrize("config", one_in(6, SHIPPED), ids=lambda path: path.stem if path else "built in")
def test_every_shipped_config_passes(lab, config):
    def briefly():
        verify.STEPS = 6

    trial = ["--trial", 1]
    done = lab.command("verify", *filter(None, [config]), *trial, "--threads", "1,3", "--json", hook=briefly)
    assert done.json["ok"]
    is_uncut = config and config.stem in ("chunks", "pose", "toolbox", "video")  # small, and with no shard_size
    assert [text.partition(",")[0] for text in done.json["warnings"]] == (["A round has 1 shard"] if is_uncut else [])


@pytest.mark.parametrize("fault", one_in(10, FAULTS))
def test_a_fault_is_named(lab, fault):
    settings, expected, cure = FAULTS[fault]
    lab.config({"train.epochs": 1, **settings})
    found = verified(lab, status=1)
    assert not found["ok"]
    assert {key: found["cause"][key] for key in expected} == expected, found["cause"]
    assert cure in found["cause"]["cure"]


def test_it_trains_each_time_and_leaves_runs_alone(lab):
    def note_losses():
        replace = ProcessEngine._replace
        ProcessEngine._replace = lambda *arguments: (lab.write("lost", ""), replace(*arguments))

    trained = lab.train(out=None)
    before = {path: path.stat().st_mtime_ns for path in (lab.path / "runs").rglob("*")}
    found = verified(lab, hook=note_losses)
    assert (found["ok"], found["complete"], found["steps"], found["cause"]) == (True, True, 8, None)
    assert [scenario["fingerprint"] for scenario in found["scenarios"]] == [trained.fold["fingerprint"]] * 7
    assert (lab.path / "lost").exists()
    assert {path: path.stat().st_mtime_ns for path in (lab.path / "runs").rglob("*")} == before


@slow
def test_it_stops_after_100_steps_unless_asked_for_all(lab):
    lab.config({"train": {"epochs": 4, "batch_size": 2}})
    bounded, full = verified(lab, "--threads", 1), verified(lab, "--threads", 1, "--full")
    assert [(found["steps"], found["complete"]) for found in (bounded, full)] == [(100, False), (128, True)]


@slow
def test_the_table_the_cause_and_a_warning_are_shown(lab):
    lab.config({**around("Counting"), "loss": part("faults:in_batch_negatives")})
    shown = lab.command("verify", "config.yaml", "--threads", "1,2", status=1).stdout
    verdicts = [line.split()[-1] for line in shown.splitlines()[2:7]]
    assert verdicts == ["reference", "same", "DIFFERS", "DIFFERS", "DIFFERS"]
    assert 'The module "culprit" (Counting)' in shown
    lab.config({"model": part("traps:Shuffling")})
    assert "could not compare" in lab.command("verify", "config.yaml", "--threads", 1).stdout


def test_bad_input_is_refused_as_train_refuses_it(lab):
    assert "numbered 1 to 3" in verified(lab, "--fold", 9, status=2)["error"]
    assert "from 1 to" in verified(lab, "--threads", "0,1", status=2)["error"]

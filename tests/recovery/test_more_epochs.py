"""A finished sweep, some of whose folds are trained further."""

import json
import signal

import h5py
import pytest

from parallel_trainer.storage.results import folds as fold_result
from tests.support.faults import on_call
from tests.support.lab import after_steps, crash, signal_after

LONGER = {"train.epochs": 3}


@pytest.fixture
def short(lab):
    lab.config({"grid": {"optimizer.lr": [0.01, 0.1]}})
    return lab.sweep(out="run")


def scores(result):
    return result["trials"], result["ranking"], [fold["fingerprint"] for fold in result["folds"]]


def summaries(run):
    files = {str(path.relative_to(run)): path.read_bytes() for path in run.glob("trial-*/out-of-fold.*")}
    return scores(json.loads((run / "summary.json").read_text())), files


def predicted(lab, run, *more):
    lab.command("predict", run, "data.npz", "--trial", 1, "--output", "predicted.csv", *more)
    return (lab.path / "predicted.csv").read_bytes()


def test_the_shorter_results_serve_until_every_fold_has_the_longer(lab, short):
    long = lab.sweep(out="long", settings=LONGER)
    before, of_all_folds = summaries(short.run), predicted(lab, "run")
    one = lab.train("--trial", 1, out="run", settings=LONGER)
    assert one.fold["fingerprint"] == long.json["folds"][0]["fingerprint"]
    assert "summary and ranking are those of 2" in one.stderr
    assert summaries(short.run) == before
    assert scores(lab.sweep(out="run", hook=after_steps(1, crash)).json) == scores(short.json)
    assert predicted(lab, "run") == of_all_folds
    assert predicted(lab, "run", "--fold", 1) == predicted(lab, "long", "--fold", 1)
    assert lab.command("replay", "run", "--json", "--threads", 1).json["fingerprint"] == short.json["fingerprint"]

    lab.sweep("--trial", 1, out="run", settings=LONGER)
    assert summaries(short.run)[0] == before[0]
    assert predicted(lab, "run") == predicted(lab, "long")
    assert "3 for A, and 2 for B" in lab.command("compare", "run", "run", "--trial", 1, "--trial", 2, "--json").stdout

    assert lab.sweep(out="run", threads=2, settings=LONGER).bits() == long.bits()
    assert summaries(short.run) == summaries(long.run)
    assert not list(short.run.rglob("epochs-*"))


@pytest.mark.parametrize(
    "hook", [signal_after(2, signal.SIGKILL), on_call(fold_result, "checksums", 1, crash)], ids=["early", "late"]
)
def test_a_crash_on_the_way_to_more_epochs_loses_no_result(lab, short, hook):
    lab.train("--trial", 1, out="run", settings=LONGER | {"checkpoint.every_seconds": 0}, hook=hook, status=-9)
    assert scores(lab.sweep(out="run", hook=after_steps(1, crash)).json) == scores(short.json)


def test_out_of_fold_files_that_do_not_state_their_epochs_are_replaced_too(lab, short):
    with h5py.File(short.run / "trial-1/out-of-fold.h5", "r+") as file:
        del file.attrs["epochs"]
    assert summaries(lab.sweep(out="run", settings=LONGER).run) == summaries(lab.sweep(settings=LONGER).run)


def test_a_damaged_shorter_result_names_a_cure_that_works(lab, short):
    lab.train("--trial", 1, out="run", settings=LONGER)
    (short.run / "trial-1/fold-1/epochs-2/weights.safetensors").write_bytes(b"cut")
    cure = "sweep all folds to that many epochs"
    assert cure in lab.sweep(out="run").stderr
    assert cure in lab.command("predict", "run", "data.npz", "--trial", 1, "--output", "p.csv", status=2).stderr
    lab.sweep(out="run", settings=LONGER)
    assert predicted(lab, "run")

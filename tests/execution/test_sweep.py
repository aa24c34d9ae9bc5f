"""Many folds through one pool: the same bits as one by one, and honest summaries."""

import csv
import json
import os
import signal
import statistics
import time

import numpy as np
import pytest

from parallel_trainer.engine.workers.coordinator import ProcessEngine
from parallel_trainer.training.gradients.eager import Eager
from parallel_trainer.training.passes.shard import ShardPasses
from tests.support.faults import fill_the_disk, on_call, pause, suicide
from tests.support.lab import after_steps, blobs, part, read_h5, signal_after, wait_for
from tests.support.slow import ALL_TESTS, slow

GRID = {"model": part("models:Noisy"), "grid": {"optimizer.lr": [0.01, 0.03], "seed": [1, 2]}}


def test_a_sweep_is_the_same_on_any_workers_after_a_kill_and_fold_by_fold(lab):
    lab.config(GRID)
    reference = lab.sweep(threads=1)
    assert len({fold["fingerprint"] for fold in reference.json["folds"]}) == 12
    runs = [lab.sweep(threads=threads) for threads in ((2, 20) if ALL_TESTS else (5,))]

    lab.sweep(threads=2, out="killed", hook=signal_after(21, signal.SIGKILL), status=-9)
    runs.append(lab.sweep(threads=3, out="killed"))

    for trial in (4, 3, 2, 1):
        for fold in (3, 1, 2):
            lab.train("--trial", trial, "--fold", fold, threads=fold, out="single")
    runs.append(lab.sweep(out="single"))
    assert "12 of 12 folds already finished" in runs[-1].stderr

    for done in runs:
        assert done.bits() == reference.bits()
        for name in ("summary.json", "trial-2/out-of-fold.csv", "trial-2/out-of-fold.h5"):
            assert (done.run / name).read_bytes() == (reference.run / name).read_bytes()


def test_a_trial_has_the_bits_of_its_config_trained_alone(lab):
    in_sweep = lab.sweep("--folds", "3", threads=2, settings=GRID).json["folds"][3]
    alone = lab.train("--fold", 3, settings={"model": GRID["model"], "optimizer.lr": 0.03, "seed": 2}).fold
    assert in_sweep["fingerprint"] == alone["fingerprint"]


def test_a_sweep_killed_in_fold_2_of_5_keeps_fold_1_and_resumes_fold_2(lab):
    lab.config({"model": GRID["model"], "split.folds": 5, "checkpoint.every_seconds": 0})
    lab.sweep(out="run", hook=signal_after(14, signal.SIGKILL), status=-9)
    resumed = lab.sweep(threads=2, out="run")
    assert "1 of 5 folds already finished" in resumed.stderr
    assert "fold-2 after 3 of 10 steps" in resumed.stderr
    assert resumed.bits() == lab.sweep().bits()


def slowly():
    """Make rounds long enough for a runner to hear from its supervisor."""
    train = ShardPasses._read
    ShardPasses._read = lambda *args: time.sleep(0.02) or train(*args)


def test_a_stop_saves_every_running_fold(lab):
    def hook():
        slowly()
        after_steps(3, lambda: os.killpg(os.getsid(0), signal.SIGTERM))()

    lab.config({"model": GRID["model"], "train.epochs": 10})
    lab.sweep(threads=2, out="run", hook=hook, status=143)
    resumed = lab.sweep(threads=3, out="run")
    assert resumed.stderr.count("Resuming") == 2
    assert resumed.bits() == lab.sweep().bits()


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "no progress for 2 s")]
)
def test_a_worker_lost_with_a_whole_fold_is_replaced(lab, number, words):
    lab.config({"model": GRID["model"]})
    done = lab.sweep(
        threads=2, hook=on_call(Eager, "train", 20, suicide(number)), settings={"workers.timeout_seconds": 2}
    )
    assert words in done.stderr
    assert done.bits() == lab.sweep().bits()


def test_a_full_disk_ends_a_sweep_with_a_plain_message(lab):
    lab.config({"model": GRID["model"]})
    assert "No space left" in lab.sweep(threads=2, hook=after_steps(3, fill_the_disk), status=1).json["error"]


def test_free_workers_join_the_fold_that_is_still_running(lab):
    def hook():
        slowly()
        on_call(ProcessEngine, "gradients", 1, lambda: None)()

    lab.config({"grid": {"train.epochs": [1, 10]}})
    done = lab.sweep("--folds", "1", threads=2, hook=hook)
    assert (lab.path / "struck").exists()
    assert done.bits() == lab.sweep("--folds", "1").bits()


def test_a_failed_fold_is_shown_and_the_others_go_on(lab):
    lab.write(
        "net.py",
        "import torch\ndef build(info, bad):\n assert info.fold != bad, 'no luck'\n return torch.nn.Linear(6, 3)\n",
    )
    lab.config({"model": {"name": "net.py:build"}, "grid": {"model.args.bad": [2, 0]}})
    answer = lab.sweep(threads=2, status=1).json
    assert [fold["status"] for fold in answer["folds"]] == ["finished", "failed", *["finished"] * 4]
    assert "no luck" in answer["folds"][1]["error"]
    assert answer["trials"][0]["mean"]["accuracy"] is None
    assert [(entry["rank"], entry["trials"]) for entry in answer["ranking"]] == [(1, [2]), (None, [1])]
    assert "Failed: trial 1 fold 2" in lab.command("sweep", "config.yaml", status=1).stdout


def test_a_fold_held_by_another_command_is_left_to_it_and_waited_for(lab):
    holder = lab.start(*lab.arguments("train", "--fold", 2, out="run"), hook=after_steps(1, pause))
    wait_for((lab.path / "paused").exists)
    sweep = lab.start(*lab.arguments("sweep", out="run"))
    wait_for(lambda: f"process {holder.pid} on" in sweep.stderr)
    assert [(lab.path / f"run/trial-1/fold-{fold}/result.json").exists() for fold in (1, 2, 3)] == [True, False, True]
    (lab.path / "go").touch()
    trained, swept = holder.wait(), sweep.wait()
    assert (swept.status, swept.json["folds"][1]) == (0, trained.fold)


def test_seeds_are_pooled_and_ranked_as_one(lab):
    answer = lab.sweep(threads=2, settings={**GRID, "evaluation.rank_by": "loss"}).json
    losses = np.array([fold["metrics"]["loss"] for fold in answer["folds"]]).reshape(2, 2, 3)  # lr, seed, fold
    assert answer["trials"][0]["std"]["loss"] == pytest.approx(losses[0, 0].std(ddof=1))
    for entry, index in zip(answer["ranking"], np.argsort(losses.mean((1, 2))), strict=True):
        assert entry["trials"] == [2 * index + 1, 2 * index + 2]
        assert entry["settings"] == {"optimizer.lr": [0.01, 0.03][index]}
        assert entry["mean"] == pytest.approx(losses[index].mean())
        assert entry["std"] == pytest.approx(losses[index].mean(0).std(ddof=1))
        assert entry["seed_std"] == pytest.approx(losses[index].mean(1).std(ddof=1))


@slow
def test_nested_folds_choose_a_trial_for_each_fold(lab):
    search = {"trials": 3, "space": {"optimizer.lr": {"log_uniform": [0.01, 1]}}}
    lab.config({"model": GRID["model"], "split.nested": 2, "search": search, "evaluation.rank_by": "loss"})
    done = lab.sweep(threads=2)
    inner = np.array([fold["metrics"]["loss"] for fold in done.json["nested_folds"]]).reshape(3, 3, 2)
    held_out = np.array([fold["metrics"]["loss"] for fold in done.json["folds"]]).reshape(3, 3)
    winners, nested = inner.mean(2).argmin(0), done.json["nested"]
    assert [choice["trials"] for choice in nested["folds"]] == [[winner + 1] for winner in winners]
    assert nested["mean"] == pytest.approx(statistics.mean(held_out[winners, range(3)]))
    lab.sweep(threads=1, out="run", hook=signal_after(30), status=130)
    assert lab.sweep(threads=8, out="run").bits() == done.bits()


def test_random_labels_give_chance_accuracy_in_every_fold(lab):
    generator = np.random.default_rng(0)
    lab.data(x=generator.normal(size=(600, 40)), y=generator.integers(2, size=600))
    done = lab.sweep(threads=2, settings={"model.args": {"hidden": [128]}, "train": {"epochs": 20}})
    for fold in done.json["folds"]:
        assert abs(fold["metrics"]["accuracy"] - 0.5) < 0.12
        last = (done.run / f"trial-1/fold-{fold['fold']}/history.jsonl").read_text().splitlines()[-1]
        assert json.loads(last)["train"]["loss"] < 0.05  # it did memorise its own rows


def test_a_score_is_marked_optimistic_when_the_held_out_fold_picks_the_epoch(lab):
    lab.config({"evaluation.report": "best", "split.inner": 0})
    assert lab.train().fold["optimistic"]
    assert "split.inner" in lab.command("train", "config.yaml").stdout
    cured = lab.train(settings={"split.inner": None})
    assert not cured.fold["optimistic"]
    assert cured.fold["metrics"] not in [line["validation"] for line in cured.history]


def test_out_of_fold_predictions_are_in_row_order_and_the_users_labels(lab):
    data, labels = blobs(), np.array(["=1+1", "b,c", "ü"])
    lab.data(x=data["x"], y=labels[data["y"]])
    done = lab.sweep(threads=2, settings={"split.repeats": 2})
    joined = read_h5(done.run / "trial-1/out-of-fold.h5")
    assert joined["rows"].tolist() == sorted([*range(96)] * 2)
    for fold in done.json["folds"]:
        own = read_h5(lab.path / fold["predictions"])
        np.testing.assert_array_equal(joined["outputs"][joined["folds"] == fold["fold"]], own["outputs"])
    with (done.run / "trial-1/out-of-fold.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    as_text = np.array(["'=1+1", "b,c", "ü"])
    assert [row["target"] for row in table] == as_text[data["y"]].repeat(2).tolist()
    assert [row["prediction"] for row in table] == as_text[joined["outputs"].argmax(1)].tolist()
    assert [float(row["probability_ü"]) for row in table] == joined["probabilities"][:, 2].tolist()


def test_fold_all_trains_on_every_row_outside_the_test_set(lab):
    done = lab.train("--fold", "all", settings={"split.test": 0.25, "train.batch_size": 4})
    assert (done.fold["fold"], done.fold["metrics"], done.fold["predictions"]) == ("all", None, None)
    assert done.history[0]["steps"] == 72 / 4
    tested = read_h5(done.folder / "test-predictions.h5")
    assert done.fold["test_metrics"]["accuracy"] == np.mean(tested["outputs"].argmax(1) == blobs()["y"][tested["rows"]])


def test_a_test_file_is_scored_and_never_trained_on(lab):
    data = blobs()
    np.savez(lab.path / "test.npz", x=data["x"][1::3] + 0.01, y=data["y"][1::3])  # one class only
    done, without = lab.train(threads=2, settings={"split.test": "test.npz"}), lab.train()
    assert done.fold["fingerprint"] == without.fold["fingerprint"]
    assert done.fold["test_metrics"]["accuracy"] == np.mean(
        read_h5(done.folder / "test-predictions.h5")["outputs"].argmax(1) == 1
    )

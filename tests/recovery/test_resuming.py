"""Stops, crashes and damage: the same command again ends on the bits of an undisturbed run."""

import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from parallel_trainer.engine import messages
from parallel_trainer.engine.workers import worker
from parallel_trainer.processes.channel import Channel
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from parallel_trainer.training.gradients.eager import Eager
from parallel_trainer.training.gradients.runner import ShardRunner
from tests.support.faults import fill_the_disk, on_call, once, paused, suicide
from tests.support.lab import ROOT, after_steps, check_no_shared_memory_left, crash, history_of, signal_after, wait_for
from tests.support.slow import ALL_TESTS, one_in, slow
from tools import chaos

ROUNDS = 12
EVERY_ROUND = {"checkpoint.every_seconds": 0}


@pytest.mark.parametrize("last_round", one_in(4, range(1, ROUNDS + 1)))
def test_resuming_after_any_round_on_other_workers(lab, expected, last_round):
    lab.train(threads=1 + last_round % 3, out="run", hook=signal_after(last_round), status=130)
    assert not (lab.path / "run/trial-1/fold-1/result.json").exists()
    resumed = lab.train(threads=1 + (last_round + 1) % 3, out="run")
    assert f"after {last_round} of {ROUNDS} steps" in resumed.stderr
    assert resumed.bits() == expected


def test_patience_and_the_best_epoch_survive_a_kill(lab):
    lab.config(
        {
            "optimizer.lr": 0.3,
            "train.epochs": 40,
            "early_stopping.patience": 3,
            "evaluation.report": "best",
            "split.inner": 0,
            **EVERY_ROUND,
        }
    )
    whole = lab.train()
    best = whole.fold["best_epoch"]
    assert (whole.fold["epochs"], whole.fold["reported_epoch"], whole.fold["stopped_early"]) == (best + 3, best, True)
    assert whole.fold["metrics"]["loss"] == min(line["validation"]["loss"] for line in whole.history)
    lab.train(threads=2, out="run", hook=signal_after(4 * (best + 2) + 1, signal.SIGKILL), status=-9)
    assert lab.train(threads=3, out="run").bits() == whole.bits()


def hand_in_half():
    def send(channel, message):
        channel.socket.sendall((1000).to_bytes(8, "little") + b"half a message")
        os.kill(os.getpid(), signal.SIGKILL)

    Channel.send = send


@pytest.mark.parametrize(
    "hook",
    [
        on_call(worker._Worker, "__init__", 1, suicide()),
        on_call(Eager, "take_gradient", 9, suicide()),
        on_call(Eager, "take_gradient", 9, lambda: os._exit(3)),
        on_call(ShardRunner, "_evaluate", 3, suicide()),
        on_call(messages, "pack_sum", 5, hand_in_half),
    ],
    ids=["starting", "computing", "by exit", "evaluating", "handing in"],
)
def test_a_worker_that_dies_is_replaced(lab, expected, hook):
    done = lab.train(threads=2, hook=hook)
    assert "A new one" in done.stderr
    assert done.bits() == expected


@pytest.mark.parametrize("victims", [slice(2, 3), slice(2, None), slice(1, 2)], ids=["one", "all", "fork server"])
def test_killing_workers_during_the_update(lab, expected, victims):
    running = paused(lab, threads=3)
    first_worker = running.processes()[2]
    for pid in running.processes()[victims]:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: first_worker not in running.processes())  # the fork server's workers outlive it by a moment
    (lab.path / "go").touch()
    done = running.wait()
    assert "A new one" in done.stderr
    assert done.bits() == expected


def test_a_fork_server_that_is_killed_twice_in_a_row_is_made_again(lab, expected):
    def hook():
        serve = ForkServer._serve
        ForkServer._serve = lambda *args: once("first", suicide()) or once("second", suicide()) or serve(*args)

    assert lab.train(threads=2, hook=hook).bits() == expected
    assert (lab.path / "second").exists()


def test_a_stopped_worker_is_named_and_then_replaced(lab, expected):
    running = paused(lab, threads=2, settings={"workers.timeout_seconds": 2})
    victim = running.processes()[-1]
    os.kill(victim, signal.SIGSTOP)
    (lab.path / "go").touch()
    done = running.wait()
    assert f"(pid {victim}) has made no progress" in done.stderr
    assert f"(pid {victim}) made no progress for 2 s" in done.stderr
    assert done.bits() == expected


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [
        (os.killpg, signal.SIGINT, 130),
        (os.killpg, signal.SIGTERM, 143),
        (os.kill, signal.SIGTERM, 143),
        (os.kill, signal.SIGKILL, -9),
    ],
)
def test_a_signal_leaves_nothing_behind_and_the_run_resumes(lab, expected, send, number, status):
    shared_before = set(Path("/dev/shm").glob("*"))
    running = paused(lab, threads=3)
    assert len(running.processes()) == 5
    os.kill(running.processes()[-1], signal.SIGSTOP)  # not even a hung worker delays it, or outlives it
    send(running.pid, number)
    (lab.path / "go").touch()
    assert running.wait().status == status
    check_no_shared_memory_left(shared_before)
    resumed = lab.train(threads=2, out="run")
    assert ("Resuming" in resumed.stderr) == (number != signal.SIGKILL)
    assert resumed.bits() == expected


def test_a_second_ctrl_c_leaves_at_once(lab, expected):
    running = paused(lab, threads=2, settings=EVERY_ROUND)
    os.killpg(running.pid, signal.SIGINT)
    wait_for(lambda: "Saving" in running.stderr)
    os.killpg(running.pid, signal.SIGINT)
    assert running.wait().status == 130
    resumed = lab.train(out="run")
    assert "after 4 of" in resumed.stderr
    assert resumed.bits() == expected


def test_a_kill_at_each_stage_of_each_save(lab, expected):
    """Every file is synced and renamed, so dying before the n-th of those calls covers the whole run's stages."""

    def die_at(count):
        def hook():
            counter = itertools.count(1)

            def guard(original):
                return lambda *args: crash() if next(counter) == count else original(*args)

            os.fsync, os.replace = guard(os.fsync), guard(os.replace)

        return hook

    lab.train(out="run", hook=signal_after(2), status=130)
    shutil.copytree(lab.path / "run", lab.path / "stopped")
    for resuming in (False, True):
        for count in itertools.count(1) if ALL_TESTS else itertools.count(1 + resuming, 2):
            shutil.rmtree(lab.path / "run")
            if resuming:
                shutil.copytree(lab.path / "stopped", lab.path / "run")
            if lab.start(*lab.arguments(out="run"), hook=die_at(count)).wait().status == 0:
                break
            assert lab.train(out="run").bits() == expected, count
        assert count > 15


@pytest.mark.parametrize("damage", one_in(2, ["cut", "empty", "tensor byte", "header byte", "both"]))
def test_a_damaged_checkpoint_falls_back_to_the_one_before(lab, expected, damage):
    lab.train(out="run", settings=EVERY_ROUND, hook=signal_after(7, signal.SIGKILL), status=-9)
    checkpoints = Checkpoints(lab.path / "run/trial-1/fold-1")
    content = checkpoints.newest.read_bytes()
    damaged = {
        "tensor byte": content[:-1] + bytes([content[-1] ^ 1]),
        "header byte": content.replace(b'steps\\": 6', b'steps\\": 7'),
        "cut": content[:-10],
    }.get(damage, b"")
    assert damaged != content
    checkpoints.newest.write_bytes(damaged)
    if damage == "both":
        checkpoints.previous.write_bytes(b"")
    resumed = lab.train(threads=2, out="run")
    assert "checkpoint.safetensors is damaged" in resumed.stderr
    assert ("Going on from the start" if damage == "both" else "after 5 of") in resumed.stderr
    assert resumed.bits() == expected


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


@pytest.mark.parametrize(("action", "cause"), [(fill_the_disk, "No space left"), (limit_file_size, "File too large")])
def test_a_full_disk_gets_a_plain_message_and_spares_the_older_checkpoint(lab, expected, action, cause):
    failed = lab.train(out="run", settings=EVERY_ROUND, hook=after_steps(6, action), status=1)
    assert cause in failed.stderr
    assert "Traceback" not in failed.stderr
    resumed = lab.train(out="run")
    assert "after 5 of" in resumed.stderr
    assert resumed.bits() == expected


@slow
def test_a_model_of_100_mb_needs_nothing_from_dev_shm(lab):
    lab.config(
        {
            "model.args.hidden": [5000, 5000],
            "optimizer": "sgd",
            "train": {"epochs": 1, "batch_size": 64, "shard_size": 32},
        }
    )
    running = paused(lab, steps=1, threads=2)

    def mapped(pid):
        return {line.split()[5] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/dev/shm" in line}

    for pid in running.processes():
        assert mapped(pid) <= mapped(os.getpid())  # a fork inherits what earlier tests have mapped
    running.kill()
    small_shm = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "-"]
    if shutil.which("unshare") and subprocess.run([*small_shm, "true"], capture_output=True).returncode == 0:
        command = [*small_shm, sys.executable, ROOT / "cli.py", *map(str, lab.arguments(threads=2))]
        assert subprocess.run(command, cwd=lab.path, capture_output=True).returncode == 0


def test_checkpoints_follow_the_clock(lab):
    def slow_round():
        time.sleep(0.6)

    def hook():
        after_steps(3, slow_round)()
        after_steps(4, crash)()

    lab.train(out="run", settings={"checkpoint.every_seconds": 0.5}, hook=hook, status=-9)
    assert "after 3 of" in lab.train(out="run").stderr


def test_a_history_line_cut_short_is_not_repeated(lab, expected):
    lab.train(out="run", hook=signal_after(6), status=130)
    with (lab.path / "run/trial-1/fold-1/history.jsonl").open("a") as file:
        file.write('{"epoch": 2, "ste')
    assert lab.train(out="run").bits() == expected
    assert [line["epoch"] for line in history_of(lab.path / "run/trial-1/fold-1")] == [1, 2, 3]


@slow
def test_random_kills(tmp_path):
    assert chaos.run(tmp_path, kills=20, seed=0).kills.total() >= 20

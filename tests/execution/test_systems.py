"""File systems and operating systems that lack something."""

import errno
import fcntl
import os
import signal
import socket
import sys

import pytest

import parallel_trainer
from parallel_trainer.__main__ import main
from parallel_trainer.support import locks
from parallel_trainer.training.types import spool
from tests.support.faults import pause
from tests.support.lab import after_steps, wait_for


def without_flock(machine, then=lambda: None):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def hook():
        fcntl.flock, socket.gethostname, locks.LEASE_SECONDS = refuse, lambda: machine, 1.5
        then()

    return hook


def test_without_flock_a_fold_is_held_while_its_holder_runs_and_no_longer(lab):
    first = lab.start(*lab.arguments(out="run"), hook=without_flock("first", after_steps(3, pause)))
    wait_for((lab.path / "paused").exists)
    assert f"process {first.pid} on first" in lab.refusal(out="run", hook=without_flock("second"))
    os.killpg(first.pid, signal.SIGSTOP)  # to another machine, that is as good as dead
    requeued = lab.train(out="run", hook=without_flock("second"))
    assert "has no flock" in requeued.stderr
    os.killpg(first.pid, signal.SIGCONT)
    assert "was taken over" in first.wait().stderr
    assert requeued.bits() == lab.train().bits()


def test_calls_that_only_linux_has_are_not_needed(lab):
    def elsewhere():
        del os.posix_fallocate, os.memfd_create, os.sched_getaffinity
        spool.MEMORY_BYTES = 0

    settings = {"data.preload": False, "data.cache": "cache"}
    assert (
        lab.train(threads=2, hook=elsewhere, settings=settings).fold["fingerprint"] == lab.train().fold["fingerprint"]
    )


def test_windows_is_pointed_to_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="WSL"):
        main()
    with pytest.raises(parallel_trainer.TrainerError, match="WSL"):
        parallel_trainer.train()

"""Hooks that make a command fail, or wait, at a chosen moment."""

import errno
import itertools
import os
import signal
from pathlib import Path

from tests.support.lab import after_steps, wait_for
from tests.support.rehearsals import rehearsing

# While the file "hold" exists, a process dawdles in its second epoch, and leaves its rank and its id.
DAWDLING_NET = """
import atexit, os, pathlib, time, torch
class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.2), torch.nn.Linear(6, 3))
    def set_epoch(self, epoch):
        self.epoch = epoch
    def forward(self, x):
        if self.epoch == 2 and pathlib.Path("hold").exists():
            pathlib.Path(f"held-{os.environ.get('RANK')}-{os.getpid()}").touch()
            time.sleep(0.5)
        return super().forward(x)
"""


def once(name, action):
    """Call `action` in the first process that gets here."""
    try:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return
    action()


def on_call(owner, name, count, action):
    """Return a hook that calls `action`, once in all, at a process's `count`-th call of a function in training."""

    def hook():
        original, counter = getattr(owner, name), itertools.count(1)

        def patched(*args, **kwargs):
            if not rehearsing.is_set() and next(counter) == count:
                once("struck", action)
            return original(*args, **kwargs)

        setattr(owner, name, patched)

    return hook


def suicide(number=signal.SIGKILL):
    return lambda: os.kill(os.getpid(), number)


def pause():
    """Say that the moment has come, and wait until the test has acted."""
    Path("paused").touch()
    wait_for(Path("go").exists)


def paused(lab, steps=5, **options):
    running = lab.start(*lab.arguments(out="run", **options), hook=after_steps(steps, pause))
    wait_for((lab.path / "paused").exists)
    return running


def fill_the_disk():
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = fsync

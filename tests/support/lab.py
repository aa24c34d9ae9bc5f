"""Runs the real command line, without paying for the slow imports each time.

A command on one worker runs in the test's process, unless it has a `hook` that is no `Spy`. Any other is forked into a
session of its own, and has the process tree that users get. A `hook` runs in that fork first, so what it patches
reaches all its processes. Every forked command is checked to leave no process behind.
"""

import gc
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import sklearn.datasets
import sklearn.model_selection  # noqa: F401
import torch
import torch._dynamo
from safetensors.numpy import load_file

import parallel_trainer.sweeps.run
import parallel_trainer.terminal  # noqa: F401
from parallel_trainer.commands import program
from parallel_trainer.config import yaml_text
from parallel_trainer.config.keys import with_settings
from parallel_trainer.execution import pool
from parallel_trainer.experiment import experiment
from parallel_trainer.optim.optimizer import Optimizer
from parallel_trainer.support import user_code
from tests.support.in_process import as_a_command
from tests.support.rehearsals import remembering_rehearsals
from tests.support.slow import ALL_TESTS

ROOT = Path(__file__).parents[2]
PARTS = Path(__file__).with_name("parts")

BASE = {
    "data": {"path": "data.npz"},
    "model": {"name": f"{PARTS / 'default.py'}:mlp", "args": {"hidden": [8], "dropout": 0.2}},
    "split": {"folds": 3},
    "train": {"epochs": 2, "batch_size": 16, "shard_size": 4},
    "evaluation": {"shard_size": 8},
    "optimizer": {"name": "adam", "lr": 0.01},
}


def part(name):
    """Name a callable of tests/support/parts, as in part("models:Lstm")."""
    module, _, attribute = name.partition(":")
    return f"{PARTS / module}.py:{attribute}"


def blobs(rows=96, shape=(6,), classes=3, seed=0):
    generator = np.random.default_rng(seed)
    y = np.arange(rows) % classes
    x = generator.normal(size=(classes, *shape))[y] + generator.normal(size=(rows, *shape))
    return {"x": x.astype(np.float32), "y": y}


def read_h5(path):
    def read(item):
        return {name: read(child) for name, child in item.items()} if isinstance(item, h5py.Group) else item[()]

    with h5py.File(path) as file:
        return read(file)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return value


def check_no_shared_memory_left(before):
    """What a test running beside this one has in /dev/shm goes when that test ends. A leak stays."""
    new = set(Path("/dev/shm").glob("*")) - before
    wait_for(lambda: not any(path.exists() for path in new))


def after_steps(count, action):
    """Return a hook that calls `action` when a process has taken `count` optimizer steps."""

    def hook():
        step, counter = Optimizer.step, itertools.count(1)

        def counting(*args):
            step(*args)
            if next(counter) == count:
                with user_code.paused():  # the files that it opens are no part of the experiment
                    action()

        Optimizer.step = counting

    return hook


def signal_command(number=signal.SIGINT):
    """Signal the supervisor. A runner goes no further than its next check, however late the stop reaches it."""
    check = pool._RunnerHost.check

    def waiting(host):
        while True:
            host._checked_at = 0
            check(host)
            time.sleep(0.002)

    pool._RunnerHost.check = waiting
    os.kill(os.getsid(0), number)
    if number == signal.SIGKILL:
        signal.pause()  # until this process dies with its parent


def crash():
    """Kill the whole command. A runner that died alone would be replaced."""
    signal_command(signal.SIGKILL)


def signal_after(count, number=signal.SIGINT):
    return after_steps(count, lambda: signal_command(number))


@dataclass
class Done:
    status: int
    stdout: str
    stderr: str
    cwd: Path

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def fold(self):
        (fold,) = self.json["folds"]
        return fold

    @property
    def run(self):
        return self.cwd / self.json["run"]

    @property
    def folder(self):
        return (self.cwd / self.fold["weights"]).parent

    @property
    def weights(self):
        return load_file(self.folder / "weights.safetensors")

    @property
    def predictions(self):
        return read_h5(self.folder / "predictions.h5")

    @property
    def history(self):
        return history_of(self.folder)

    @property
    def trained(self):
        """The trial and label of each fold that this run's own folder has trained an epoch of."""
        log = (self.run / "log.txt").read_text()
        return {(int(trial or 1), fold) for trial, fold in re.findall(r":\d\d (?:trial (\d+) )?fold (\S+) epoch", log)}

    def bits(self):
        """Return all that the promise covers, for each fold, in a form that == compares exactly."""
        folds = []
        for fold in self.json["folds"] + self.json["nested_folds"]:
            fold = fold | {"reused_from": None}
            if fold["weights"] is None:
                folds.append([fold])
                continue
            folder = (self.cwd / fold["weights"]).parent
            others = [*folder.glob("*.h5"), *folder.glob("steps.jsonl")]
            files = {path.name: path.read_bytes() for path in [folder / "weights.safetensors", *others]}
            is_of_a_fit = (folder / "output.log").exists()
            members = sorted(folder.parent.glob(f"{folder.name}-member-*"))
            checkpoints = [] if is_of_a_fit else [own / "checkpoint.safetensors" for own in members or [folder]]
            state = [{name: value.tobytes() for name, value in load_file(own).items()} for own in checkpoints]
            folds.append([fold | {"weights": None, "predictions": None}, files, state, history_of(folder)])
        nested = self.json["nested"] and self.json["nested"] | {"predictions": None}
        return folds, self.json["trials"], self.json["ranking"], nested


def history_of(folder):
    return [json.loads(line) | {"seconds": None} for line in (folder / "history.jsonl").read_text().splitlines()]


class Running:
    def __init__(self, arguments, cwd, stem, hook):
        self.cwd, self._out, self._err = cwd, stem.with_suffix(".out"), stem.with_suffix(".err")
        self._status = None
        with self._out.open("w") as out, self._err.open("w") as err:
            self.pid = os.fork()
            if self.pid == 0:
                gc.freeze()  # or a collection would copy every page that the test's process has touched
                self._become(arguments, out, err, hook)
        wait_for(lambda: os.getsid(self.pid) == self.pid)

    def _become(self, arguments, out, err, hook):
        status = 1
        try:
            os.setsid()
            os.chdir(self.cwd)
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            user_code.forget()  # what earlier tests loaded is no part of this command
            os.fsync = lambda descriptor: None  # it is slow, and only a lost machine could tell
            pool.TICK_SECONDS = 0.02
            experiment.check_in_fork = remembering_rehearsals(self.cwd)
            if hook:
                hook()
            program(arguments, prog_name="parallel-trainer")
        except SystemExit as end:
            status = end.code
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status or 0)

    @property
    def stderr(self):
        return self._err.read_text()

    def processes(self):
        """Return the command's live processes, oldest first: the supervisor, the fork server, runners and workers."""
        found = []
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) == self.pid and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    found.append((process.create_time(), pid))
        return [pid for _, pid in sorted(found)]

    def ended(self):
        if self._status is None and (waited := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(waited[1])
        return self._status is not None

    def wait(self):
        wait_for(self.ended, 150)
        wait_for(lambda: not self.processes(), 5)
        return Done(self._status, self._out.read_text(), self.stderr, self.cwd)

    def kill(self):
        if not self.ended():
            os.killpg(self.pid, signal.SIGKILL)
            self.wait()


@dataclass
class Spy:
    """A hook that only patches, through the `MonkeyPatch` that it is given, and so needs no process of its own."""

    patch: Callable[[pytest.MonkeyPatch], None]

    def __call__(self):
        self.patch(pytest.MonkeyPatch())


def forked():
    """A hook that does nothing, for a command on one worker whose processes are the point."""


class Lab:
    """A folder with data.npz and config.yaml, and the commands that run in it."""

    def __init__(self, path):
        self.path = path
        self._started = []
        self._numbers = itertools.count(1)
        self.data(**blobs())
        self.config()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for running in self._started:
            running.kill()

    def data(self, **arrays):
        np.savez(self.path / "data.npz", **arrays)

    def config(self, settings=None):
        self.write("config.yaml", yaml_text.dump(with_settings(BASE, settings or {})))

    def fit(self, name, settings=None, /, **args):
        """Have config.yaml name a function of tests/support/parts/fits.py, or any other by its path."""
        fit = {"name": name if ":" in name else part(f"fits:{name}"), "args": args}
        document = {"data": BASE["data"], "split": BASE["split"], "fit": fit}
        self.write("config.yaml", yaml_text.dump(with_settings(document, settings or {})))

    def write(self, name, text):
        (self.path / name).write_text(text)

    def start(self, *arguments, hook=None):
        running = Running(list(map(str, arguments)), self.path, self.path / f".command-{next(self._numbers)}", hook)
        self._started.append(running)
        return running

    def command(self, *arguments, status=0, hook=None):
        words = list(map(str, arguments))
        if isinstance(hook, Spy | None) and not self._needs_processes(words):
            done = self._run_here(words, hook and hook.patch)
        else:
            done = self.start(*words, hook=hook).wait()
        assert done.status in np.ravel(status), done.stderr
        return done

    def _needs_processes(self, words):
        threads = [after for word, after in itertools.pairwise(words) if word in ("--threads", "--workers")]
        if threads[-1] != "1" if threads else words[0] in ("train", "sweep", "replay"):
            return True
        # Threads of this process would not survive its later forks. Where there is a GPU, a backward pass starts some.
        has_threads = "math_threads" in " ".join(words) or b"math_threads" in (self.path / "config.yaml").read_bytes()
        return has_threads or torch.cuda.is_available() or not {"verify", "--gpus", "--scheduler"}.isdisjoint(words)

    def _run_here(self, words, spy):
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            with as_a_command(self.path, out, err, spy), pytest.raises(SystemExit) as end:
                program(words, prog_name="parallel-trainer")
            out.seek(0), err.seek(0)
            return Done(end.value.code or 0, out.read(), err.read(), self.path)

    def arguments(self, command="train", *more, threads=1, out="", settings=None):
        """Without `out`, a new folder is used; with None, the default."""
        out = f"run{next(self._numbers)}" if out == "" else out
        words = [command, "config.yaml", "--json", "--threads", threads, *(["--out", out] if out else []), *more]
        return words + [
            word for key, value in (settings or {}).items() for word in ("--set", f"{key}={json.dumps(value)}")
        ]

    def train(self, *more, status=0, hook=None, **options):
        return self.command(*self.arguments("train", *more, **options), status=status, hook=hook)

    def sweep(self, *more, status=0, hook=None, **options):
        return self.command(*self.arguments("sweep", *more, **options), status=status, hook=hook)

    def refusal(self, *more, command="train", hook=None, **options):
        """Return the message for bad input, having checked its status and that it has no traceback."""
        done = self.command(*self.arguments(command, *more, **options), status=2, hook=hook)
        assert "Traceback" not in done.stderr
        return done.json["error"]

    def check_promise(self, threads=(2, 3, 8) if ALL_TESTS else (), stops=(3,)):
        """Check that config.yaml gives one worker's bits on others, and when stopped on two and resumed on three."""
        reference = self.train(threads=1)
        assert reference.fold["fingerprint"] != reference.fold["initial_fingerprint"]
        for count in threads:
            assert self.train(threads=count).bits() == reference.bits(), f"{count} workers"
        out = f"stopped{next(self._numbers)}"
        for before, stop in itertools.pairwise([0, *stops]):
            self.train(threads=2, out=out, hook=signal_after(stop - before), status=128 + signal.SIGINT)
        resumed = self.train(threads=3, out=out)
        assert "Resuming" in resumed.stderr
        assert resumed.bits() == reference.bits()
        return reference

    def python(self, *arguments, environment=None, status=0):
        """Run a new interpreter, for what a fork cannot show."""
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables = {**os.environ, "PYTHONPATH": paths, **(environment or {})}
        variables = {name: value for name, value in variables.items() if value is not None}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.path, env=variables, capture_output=True, text=True, timeout=150)
        assert done.returncode == status, done.stderr
        return Done(done.returncode, done.stdout, done.stderr, self.path)

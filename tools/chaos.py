"""Kills runs at random, restarts them on other numbers of workers, and checks that each ends on the same bits.

python -m tools.chaos --kills 1000
"""

import argparse
import itertools
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import tests.conftest  # noqa: F401  # pins the environment before torch loads
from parallel_trainer.support.environment import ALL_WORKERS
from parallel_trainer.sweeps import run as running_folds
from tests.support.lab import Lab, blobs, check_no_shared_memory_left, part

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


class Scenario(NamedTuple):
    command: str
    settings: dict
    epochs_before: int | None = None  # of a finished run in the same folder


_CNN = {"model": part("models:cnn"), "train": {"epochs": 12, "batch_size": 16, "shard_size": 2, "batches_per_round": 2}}
_MLP = {"train.epochs": 60, "grid": {"optimizer.lr": [0.01, 0.003]}}
_SEARCH = {
    "train.epochs": 5,
    "search": {"method": "tpe", "trials": 7, "wave": 4, "space": {"optimizer.lr": {"log_uniform": [1e-3, 1e-1]}}},
    "pruning": {"name": "halving", "factor": 2},
}
_REGIMES = {"patience": 2, "regimes": [{"lr": 0.03}, {"lr": 0.01}, {"lr": 0.003}]}
SCENARIOS = {
    "one fold": Scenario("train", _CNN),
    "a stacked sweep": Scenario("sweep", _MLP),
    "a stack of traces": Scenario("sweep", _MLP | {"model": part("traceable:Tabular"), "data.path": "rows.npz"}),
    "a sweep": Scenario("sweep", _CNN),
    "nested folds": Scenario("sweep", _CNN | {"train.epochs": 2, "split.nested": 2, "grid": _MLP["grid"]}),
    "regimes": Scenario("sweep", _CNN | {"optimizer.lr": 0.1, "early_stopping": _REGIMES, "split.inner": 0.2}),
    "a search": Scenario("sweep", _CNN | _SEARCH),
    "more epochs": Scenario("sweep", _MLP, epochs_before=20),
}


@dataclass
class Tally:
    kills: Counter = field(default_factory=Counter)
    runs: Counter = field(default_factory=Counter)
    restarts: int = 0


def run(folder, *, kills, seed):
    rng, tally, expected = random.Random(seed), Tally(), {}
    shared_before = set(Path("/dev/shm").glob("*"))
    with Lab(folder) as lab, mock.patch.dict(os.environ):
        lab.data(**blobs(192, (1, 6, 6)))
        np.savez(lab.path / "rows.npz", **blobs())
        for name, (command, settings, epochs_before) in itertools.cycle(SCENARIOS.items()):
            if tally.kills.total() >= kills:
                break
            tally.runs[name] += 1
            out = f"chaos-{tally.runs.total()}"
            lab.config(settings | {"checkpoint.every_seconds": 0.05})
            if name not in expected:
                expected[name] = _outcome(lab.command(*lab.arguments(command)))
                assert name != "regimes" or any(line["regime"] > 1 for line in expected[name][0][0][0][-1])
            if epochs_before:
                lab.command(*lab.arguments(command, out=out, settings={"train.epochs": epochs_before}))
            done = finish(lab, command, out, rng, tally, kills)
            assert _outcome(done) == expected[name], f"{done.run}, {name}, ended on other bits"
    check_no_shared_memory_left(shared_before)
    return tally


def finish(lab, command, out, rng, tally, kills):
    """Run one command again and again, under fire, until it is done. Waiting checks that no process is left."""
    threads, marker = None, lab.path / "killed-in-summaries"
    while True:
        threads = rng.choice([count for count in (1, 2, 3, 5, 8) if count != threads])
        hook = _kill_in_summaries(rng.randint(1, 8), marker) if tally.kills.total() < kills else None
        os.environ[ALL_WORKERS] = rng.choice("01")
        running, struck = lab.start(*lab.arguments(command, threads=threads, out=out), hook=hook), False
        while not struck and tally.kills.total() < kills:
            time.sleep(rng.uniform(0.05, 0.5))
            if running.ended():
                break
            others = [pid for pid in running.processes() if pid != running.pid]
            struck = not others or rng.random() < 0.4
            number = rng.choice(SIGNALS)
            with suppress(ProcessLookupError):
                os.kill(running.pid if struck else rng.choice(others), number)
                tally.kills["the supervisor" if struck else "another process", number.name] += 1
        done = running.wait()
        if done.status == 0:
            return done
        if marker.exists():
            marker.unlink()
            tally.kills["the supervisor as it wrote the summaries", "SIGKILL"] += 1
        else:
            assert struck, done.stderr
            assert done.status in (-number, 128 + number), done.stderr
        tally.restarts += 1


def _kill_in_summaries(count, marker):
    """That takes too short a time to be hit by chance. So die at the `count`-th sync or deletion, if there is one."""
    calls, write = itertools.count(1), running_folds.write_out_of_fold

    def deadly(function):
        def call(*args, **kwargs):
            if next(calls) == count:
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    def arm(*args):
        os.fsync, os.unlink, running_folds.write_out_of_fold = deadly(os.fsync), deadly(os.unlink), write
        write(*args)

    return lambda: setattr(running_folds, "write_out_of_fold", arm)


def _outcome(done):
    summaries = [done.run / "summary.json", *done.run.glob("trial-*/out-of-fold.*")]
    left_over = list(done.run.glob("trial-*/fold-*/epochs-*"))
    return done.bits(), {path.relative_to(done.run): path.read_bytes() for path in summaries}, left_over


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    with tempfile.TemporaryDirectory() as scratch:
        tally = run(Path(scratch), **vars(parser.parse_args()))
    for (victim, name), count in sorted(tally.kills.items()):
        print(f"{count:4} × {name} to {victim}")
    print(", ".join(f"{count} runs of {name}" for name, count in tally.runs.items()))
    print(f"{tally.kills.total()} kills and {tally.restarts} restarts: all runs ended on the undisturbed bits.")

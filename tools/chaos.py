"""Kills runs at random, restarts them on other numbers of workers, and checks that each ends on the same bits.

python -m tools.chaos --kills 200
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import tests.conftest  # noqa: F401  # pins the environment before torch loads
from tests.support.lab import Lab, blobs, check_no_shared_memory_left, part

SETTINGS = {
    "model": part("models:cnn"),
    "train": {"epochs": 12, "batch_size": 16, "shard_size": 2, "batches_per_round": 2},
    "checkpoint.every_seconds": 0.05,
}
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


@dataclass
class Tally:
    kills: Counter = field(default_factory=Counter)
    restarts: int = 0
    runs: int = 0


def run(folder, *, kills, seed):
    rng, tally = random.Random(seed), Tally()
    shared_before = set(Path("/dev/shm").glob("*"))
    with Lab(folder) as lab:
        lab.data(**blobs(192, (1, 6, 6)))
        lab.config(SETTINGS)
        expected = {"train": lab.train().bits(), "sweep": lab.sweep().bits()}
        while tally.kills.total() < kills:
            command = list(expected)[tally.runs % 2]
            tally.runs += 1
            done = finish(lab, command, f"chaos-{tally.runs}", rng, tally, kills)
            assert done.bits() == expected[command], f"{done.run} ended on other bits"
    check_no_shared_memory_left(shared_before)
    return tally


def finish(lab, command, out, rng, tally, kills):
    """Run one command again and again, under fire, until it is done. Waiting checks that no process is left."""
    threads = None
    while True:
        threads = rng.choice([count for count in (1, 2, 3, 5, 8) if count != threads])
        running, struck = lab.start(*lab.arguments(command, threads=threads, out=out)), False
        while not struck and tally.kills.total() < kills:
            time.sleep(rng.uniform(0.05, 0.5))
            if running.ended():
                break
            others = [pid for pid in running.processes() if pid != running.pid]
            struck = not others or rng.random() < 0.4
            number = rng.choice(SIGNALS)
            with suppress(ProcessLookupError):
                os.kill(running.pid if struck else rng.choice(others), number)
                tally.kills["coordinator" if struck else "worker", number.name] += 1
        done = running.wait()
        if done.status == 0:
            return done
        assert struck, done.stderr
        assert done.status in (-number, 128 + number), done.stderr
        tally.restarts += 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    with tempfile.TemporaryDirectory() as scratch:
        tally = run(Path(scratch), **vars(parser.parse_args()))
    for (victim, name), count in sorted(tally.kills.items()):
        print(f"{count:4} × {name} to a {victim}")
    print(
        f"{tally.kills.total()} kills, {tally.restarts} restarts, {tally.runs} runs: all ended on the undisturbed bits."
    )

"""What the machine grants, and sizes that are refused before they exhaust it."""

import os

import h5py
import numpy as np
import pytest

from parallel_trainer.support import machine
from parallel_trainer.training.model import size_limit
from tests.support.lab import blobs
from tests.support.sources import load, refusal


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max", "cpu.max": "50000 100000"}),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job",
            {"memory/job/memory.limit_in_bytes": "4096", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}
            | {"cpu/job/cpu.cfs_quota_us": "1000", "cpu/job/cpu.cfs_period_us": "1000"},
        ),
    ],
)
def test_a_control_group_or_one_above_it_sets_the_limits(tmp_path, monkeypatch, own, files):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert (machine.usable_cpus(), machine.usable_memory()) == (1, 4096)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"split": {"kind": "kfold", "folds": 50, "repeats": 1000, "nested": 40}}, "2,050,000 fits"),
        ({"train.epochs": 10**10}, "train.epochs"),
        ({"model.args.hidden": [10**6, 10**9]}, "The model's weights cannot be allocated"),
        ({"model.args.hidden": [4000, 4000]}, "The model's weights take 0.1 GiB or more"),
    ],
)
def test_a_size_past_its_limit_is_refused(lab, settings, words):
    assert words in lab.refusal(settings=settings, hook=lambda: setattr(size_limit, "usable_memory", lambda: 10**8))


def test_an_array_that_cannot_be_loaded_is_refused(tmp_path):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("x", (10**9, 10**5), "f4", chunks=(1, 1000))
    assert "do not fit" in refusal(tmp_path / "d.h5", preload=True)


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    def use(name):
        return load(tmp_path / f"{name}.npz", preload=False, cache="cache").inputs[0].values.filename

    monkeypatch.setenv("PARALLEL_TRAINER_CACHE_GIB", str(2.5 * blobs()["x"].nbytes / 2**30))
    for name in "abc":
        np.savez(tmp_path / name, **blobs())
    first, second = use("a"), use("b")
    for age, path in enumerate([first, second]):
        os.utime(path, (age, age))
    np.save(own := tmp_path / "cache/my-own.npy", np.zeros(10**4))
    kept = {use("a"), use("c"), own}
    assert set((tmp_path / "cache").glob("*.npy")) == kept

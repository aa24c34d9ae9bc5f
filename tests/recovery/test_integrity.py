"""Data, records and results that change or break between the commands of a run, or under one."""

import os
import shutil

import h5py
import numpy as np
import pytest

from parallel_trainer.data import arrays
from parallel_trainer.runs import out_of_fold
from parallel_trainer.runs.array_files import read_arrays
from parallel_trainer.training.evaluation import spool
from tests.support.faults import suicide
from tests.support.lab import after_steps, blobs
from tests.support.sources import load


def files_of(run):
    kept = [
        path for path in run.rglob("*") if path.is_file() and path.suffix != ".txt" and "checkpoint" not in path.name
    ]
    return {str(path.relative_to(run)): path.read_bytes() for path in kept if not path.name.startswith(".")}


@pytest.mark.parametrize("change", ["rewritten", "cut short"])
def test_nothing_is_kept_of_data_that_changes_under_the_run(lab, change):
    def write(seed):
        with h5py.File(lab.path / "data.h5", "w", locking=False) as file:
            file.update(blobs(seed=seed))

    write(0)
    lab.config({"data": {"path": "data.h5", "preload": False}, "checkpoint.every_seconds": 0})
    spoil = {"rewritten": lambda: write(1), "cut short": lambda: os.truncate("data.h5", 0)}[change]
    failed = lab.train(out="run", hook=after_steps(4, spoil), status=1)
    assert "data.h5 was written while" in failed.json["error"]
    write(0)
    assert lab.train(out="run").bits() == lab.train().bits()


def test_folds_without_their_record_serve_only_their_own_experiment(lab):
    first = lab.train(out="run")
    (first.run / "run.json").unlink()
    assert "has lost its run.json" in lab.refusal(out="run", settings={"optimizer.lr": 0.5})
    assert lab.train(out="run", hook=after_steps(1, suicide())).bits() == first.bits()
    shutil.copytree(first.folder, first.folder.with_name("fold-2"))
    assert "another experiment, trial or fold" in lab.refusal("--fold", 2, out="run")


def test_damaged_files_are_made_again_without_training_and_never_exported(lab):
    lab.config({"split.test": 0.1})
    run = lab.sweep(out="run").run
    whole, fold = files_of(run), run / "trial-1/fold-1"
    content = (fold / "weights.safetensors").read_bytes()
    (fold / "weights.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    for name in ("fold-2/history.jsonl", "fold-3/test-predictions.h5", "out-of-fold.csv"):
        (run / "trial-1" / name).unlink()
    assert "Damaged: " in lab.command("export", run, "--output", "exported", status=2).stderr
    assert lab.sweep(out="run", hook=after_steps(1, suicide())).stderr.count("Missing or damaged") == 3
    assert files_of(run) == whole


def test_a_finished_folder_that_cannot_be_written_is_reported(lab):
    def read_only():
        os.access = lambda path, mode: not mode & os.W_OK
        os.fsync = lambda descriptor: suicide()()

    first = lab.train(out="run")
    for lock in lab.path.rglob("*.lock"):
        lock.unlink()
    assert lab.train(out="run", hook=read_only).bits() == first.bits()
    assert not list(lab.path.rglob("*.lock"))


def test_a_failure_to_write_names_its_own_cure(lab):
    def out_of_descriptors():
        def fsync(descriptor):
            raise OSError(24, os.strerror(24))

        os.fsync = fsync

    error = lab.train(hook=out_of_descriptors, status=1).json["error"]
    assert "ulimit -n" in error
    assert "space" not in error


def test_one_long_id_widens_no_other(lab):
    ids = ["x" * 5000, *(f"r{row}" for row in range(95))]
    lab.write("t.csv", "id,a,y\n" + "".join(f"{name},{row},{row % 2}\n" for row, name in enumerate(ids)))
    run = lab.sweep(settings={"data": {"path": "t.csv", "id": "id"}, "model": "mlp"}).run
    stored = read_arrays(run / "trial-1/out-of-fold.h5")["ids"]
    assert (stored.tolist(), stored.nbytes) == (ids, 8 * len(ids))
    assert load(lab.path / "t.csv", id="id").description.ids.nbytes == 8 * len(ids)


def test_out_of_fold_files_that_outgrow_memory_are_the_same(lab):
    def with_little_memory():
        out_of_fold._MOST_BYTES = spool.MEMORY_BYTES = 0
        arrays._BLOCK_VALUES = 50

    lab.data(**blobs() | {"y": np.array(["é", "b", "c"])[blobs()["y"]], "id": np.arange(96).astype(str)})
    lab.config({"data.id": "id"})
    small, large = (lab.sweep(hook=hook).run / "trial-1" for hook in (None, with_little_memory))
    assert (large / "out-of-fold.csv").read_bytes() == (small / "out-of-fold.csv").read_bytes()
    np.testing.assert_equal(*(read_arrays(folder / "out-of-fold.h5") for folder in (large, small)))

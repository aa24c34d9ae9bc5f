"""Data, records and results that change or break between the commands of a run, or under one."""

import os
import shutil
import signal

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch

from parallel_trainer.runtime import arrays
from parallel_trainer.storage.files.arrays import read_arrays
from parallel_trainer.storage.files.tensors import write_tensors
from parallel_trainer.storage.results import out_of_fold
from parallel_trainer.training.types import spool
from tests.support.lab import after_steps, blobs, crash, signal_after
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
    assert lab.train(out="run", hook=after_steps(1, crash)).bits() == first.bits()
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
    assert lab.sweep(out="run", hook=after_steps(1, crash)).stderr.count("Missing or damaged") == 3
    assert files_of(run) == whole


def test_a_finished_folder_that_cannot_be_written_is_reported(lab):
    def read_only():
        os.access = lambda path, mode: not mode & os.W_OK
        os.fsync = lambda descriptor: crash()

    first = lab.train(out="run")
    for lock in lab.path.rglob("*.lock"):
        lock.unlink()
    assert lab.train(out="run", hook=read_only).bits() == first.bits()
    assert not list(lab.path.rglob("*.lock"))


def test_a_failure_to_write_names_its_own_fix(lab):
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


def test_a_checkpoint_does_not_grow_with_the_history_which_it_can_still_restore(lab):
    lab.config({"train": {"epochs": 160, "batch_size": 64}})
    whole, short = lab.train(), lab.train(out="run", settings={"train.epochs": 60})
    sizes = [(done.folder / "checkpoint.safetensors").stat().st_size for done in (short, whole)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.05)
    lab.train(out="run", hook=signal_after(45), status=130)
    (short.folder / "history.jsonl").unlink()
    older = short.folder / "checkpoint-history.jsonl"
    older.write_bytes(older.read_bytes()[:-5])
    resumed = lab.train(out="run")
    assert "checkpoint-history.jsonl is damaged" in resumed.stderr
    assert "after 60 of" in resumed.stderr
    assert resumed.bits() == whole.bits()
    (short.folder / "history.jsonl").unlink()
    assert lab.train(out="run", hook=after_steps(1, crash)).bits() == whole.bits()


def test_tensor_files_have_the_bytes_that_safetensors_gives(tmp_path):
    flat = torch.arange(24.0)
    tensors = {"é\n": flat[:6].view(2, 3).T, "tied": flat[:6], "scalar": torch.tensor(3), "none": flat[:0]}
    tensors |= {str(kind): flat.to(kind) for kind in (torch.bool, torch.bfloat16, torch.float64, torch.complex64)}
    write_tensors(tmp_path / "file", tensors, {"note": '"é"'})
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    assert (tmp_path / "file").read_bytes() == safetensors.torch.save(copies, {"note": '"é"'})


def test_ctrl_c_during_the_imports_prints_no_traceback(lab):
    lab.write("click.py", "import os, signal\nos.kill(os.getpid(), signal.SIGINT)\n")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        assert not lab.python("-m", "parallel_trainer", "train", status=-signal.SIGINT).stderr
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_cut_off_result_or_out_of_fold_file_is_made_again(lab):
    run = lab.sweep(out="run").run
    whole = files_of(run)
    os.truncate(run / "trial-1/fold-2/result.json", 0)
    os.truncate(run / "trial-1/out-of-fold.csv", 300)
    assert "result.json. Making that again." in lab.sweep(out="run").stderr
    assert files_of(run) == whole


def test_a_tensor_file_has_the_same_bytes_every_time(tmp_path):
    metadata, contents = {"format": "pt", "history": "[]", "frozen": "weights.safetensors"}, set()
    for _ in range(10):
        write_tensors(tmp_path / "file", {"weight": torch.ones(2)}, metadata)
        contents.add((tmp_path / "file").read_bytes())
    assert len(contents) == 1

"""A result belongs to the files that the user's code reads, and to every item of a Dataset."""

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from parallel_trainer.data import item_hashes
from tests.support.lab import Spy, after_steps, blobs

NET = """
import json, pathlib, torch
from safetensors.torch import load_file

HERE = pathlib.Path(__file__).parent

def scale():
    return json.loads((HERE / "scale.json").read_text())

{}

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        {}

    def set_epoch(self, epoch):
        {}

    def forward(self, x):
        return super().forward(x) * self.scale
"""
READERS = {
    "on import": ("SCALE = scale()", "self.scale = SCALE", "pass"),
    "in the factory": ("", "self.scale = scale()", "pass"),
    "late in training": ("", "pass", "self.scale = scale() if epoch > 1 else 1"),
}
KEPT_OPEN = "vars(self).get('more') or vars(self).setdefault('more', h5py.File('more.h5', driver='core'))"
FILES = """
import h5py, numpy, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, row):
        with open("calls", "a") as calls:
            calls.write(".")
        x = numpy.load(f"items/{{row}}.npy")
        return {}, row % 3
"""


def use(lab, *pieces):
    lab.write("net.py", NET.format(*pieces))
    lab.write("scale.json", "1")
    lab.config({"model": "net.py:Net"})


@pytest.mark.parametrize("when", READERS)
def test_a_file_that_the_code_reads_is_part_of_the_experiment(lab, when):
    use(lab, *READERS[when])
    first, predict = lab.train(out=None), ["data.npz", "--output", "p.csv"]
    lab.write("scale.json", "2")
    second = lab.train(out=None)
    assert (
        second.bits() == lab.train().bits() != first.bits()
        and "scale.json, which the code reads, changed" in second.stderr
    )
    assert "scale.json" in lab.refusal(out=first.run)
    assert "scale.json" in lab.command("predict", first.run, *predict, status=2).stderr
    assert lab.train(out=None).run == second.run
    lab.write("scale.json", "1")
    assert lab.train(out=None).run == first.run
    lab.command("export", first.run, "--output", "exported")
    assert (lab.path / "exported/code/scale.json").read_text() == "1"


def test_a_file_that_changes_during_training_stops_it(lab):
    use(lab, "", "pass", "self.scale = scale()")
    assert "has changed since" in lab.refusal(hook=after_steps(2, lambda: lab.write("scale.json", "2")))


def test_a_file_that_appears_counts_and_a_cache_or_a_log_does_not(lab):
    cache = "cache = HERE / 'cache'\nSIZE = int(cache.read_text()) if cache.exists() else cache.write_text('1')"
    use(lab, cache, "self.scale = scale() if (HERE / 'scale.json').exists() else 1", "open('log', 'a').write('x')")
    (lab.path / "scale.json").unlink()
    assert lab.train(out=None).run == lab.train("--fold", 2, out=None).run == (first := lab.train(out=None)).run
    lab.write("scale.json", "2")
    assert lab.train(out=None).bits() != first.bits()


def test_weights_that_a_library_loads_in_c_count_too(lab):
    use(lab, "", "self.load_state_dict(load_file(HERE / 'start.safetensors')); self.scale = 1", "pass")
    runs = []
    for value in (0.1, 0.2):
        save_file({"weight": torch.full((3, 6), value), "bias": torch.zeros(3)}, lab.path / "start.safetensors")
        for remembered in lab.path.glob(".rehearsal-*"):
            remembered.unlink()
        runs.append(lab.train(out=None))
    assert runs[0].bits() != runs[1].bits() == lab.train().bits()


OPENED_IN_C = {
    "side.h5": ("import h5py", "float(h5py.File(HERE / 'side.h5')['t/table']['values_block_0'][0, 0])"),
    "side.parquet": ("from pandas import read_parquet", "float(read_parquet(HERE / 'side.parquet').s[0])"),
    "side.safetensors": ("", "load_file(HERE / 'side.safetensors')['s'].item()"),
}


@pytest.mark.parametrize("name", OPENED_IN_C)
def test_a_number_that_a_library_loads_in_c_counts_too(lab, name):
    use(lab, OPENED_IN_C[name][0], f"self.scale = {OPENED_IN_C[name][1]}", "pass")
    runs = []
    for value in (1.0, 2.0):
        for old in [*lab.path.glob(".rehearsal-*"), *lab.path.glob("side.*")]:
            old.unlink()
        pd.DataFrame({"s": [value]}).to_parquet(lab.path / "side.parquet")
        pd.DataFrame({"s": [value]}).to_hdf(lab.path / "side.h5", key="t", format="table")
        save_file({"s": torch.tensor(value)}, lab.path / "side.safetensors")
        runs.append(lab.train(out=None))
    assert runs[0].bits() != runs[1].bits()
    if name != "side.safetensors":
        assert name in lab.command("predict", runs[0].run, "data.npz", "--output", "p.csv", status=2).stderr


def items_in_files(lab, inputs="x"):
    (lab.path / "items").mkdir()
    for row, x in enumerate(blobs()["x"]):
        np.save(lab.path / f"items/{row}.npy", x)
    lab.write("rows.py", FILES.format(inputs))
    lab.config({"data": {"dataset": "rows.py:Rows", "cache": "cache"}})


def calls_of(lab):
    """Count the items that a command reads when it has nothing to train."""
    before = (lab.path / "calls").stat().st_size
    assert "already finished" in lab.train(out=None).stderr
    return (lab.path / "calls").stat().st_size - before


def test_every_item_counts_and_unchanged_files_are_not_read_again(lab, monkeypatch):
    monkeypatch.setattr(item_hashes, "_FIRST_ROWS", 4)
    items_in_files(lab)
    in_forks = Spy(lambda patch: patch.setattr(item_hashes, "_WORTH_FORKING_SECONDS", 0))
    first, cached = lab.train(out=None, hook=in_forks), calls_of(lab)
    np.save(lab.path / "items/94.npy", blobs()["x"][94])  # written again, as it was
    assert calls_of(lab) == cached + 92
    np.save(lab.path / "items/94.npy", blobs()["x"][94] + 1)  # which is in no sample
    assert "items or frames changed" in lab.refusal(out=first.run)
    assert not lab.train(out=None).fold["reused_from"]


@pytest.mark.parametrize("more", ["h5py.File('more.h5')", KEPT_OPEN], ids=["opened for each", "kept open"])
def test_items_that_come_from_more_than_the_files_in_sight_are_always_read(lab, monkeypatch, more):
    monkeypatch.setattr(item_hashes, "_FIRST_ROWS", 4)
    items_in_files(lab, f"x + ({more})['x'][row]")
    with h5py.File(lab.path / "more.h5", "w") as file:
        file["x"] = np.zeros((96, 6), np.float32)
    lab.train(out="run")
    (lab.path / "more.h5").unlink()  # which may still be open
    with h5py.File(lab.path / "more.h5", "w") as file:
        file["x"] = np.float32(np.arange(96) == 94)[:, None].repeat(6, axis=1)
    assert "items or frames changed" in lab.refusal(out="run")

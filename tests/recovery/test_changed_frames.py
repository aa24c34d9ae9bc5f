"""A change in a frame that the data's hash passes over."""

import json
import shutil

import pytest

from parallel_trainer.data.sequences import frames as frames_module
from parallel_trainer.data.sequences import source
from tests.support.lab import after_steps, part
from tests.support.videos import made, write_frames, write_h5, write_lmdb


@pytest.fixture(params=["folders", "lmdb"])
def write(request, lab, monkeypatch):
    """Return a function that writes the videos, with a `change` in a pixel of each one's third frame."""

    def write(change):
        images, labels = made((3, 6, 8))
        for video in images.values():
            video[2, 0, 0, 0] ^= change
        write_h5(lab.path / "labels.h5", labels)
        shutil.rmtree(lab.path / "new", ignore_errors=True)
        if request.param == "folders":
            write_frames(lab.path / "new", images)
        else:
            write_lmdb(lab.path / "new", images, labels)
        shutil.copytree(lab.path / "new", lab.path / "frames", dirs_exist_ok=True)

    monkeypatch.setattr(source, "_MOST_DECODED", 4)
    monkeypatch.setattr(frames_module, "_MANY", 4)
    lab.config(
        {
            "data": {"path": "frames", "cache": str(lab.path / "cache")},
            "sequences": {"labels": "labels.h5", "length": 3, "per_step": True},
            "model": part("videos:frame_model"),
            "train": {"epochs": 1, "epoch_size": 4, "batch_size": 3},
        }
    )
    write(0)
    return write


def test_a_changed_frame_makes_another_experiment(lab, write):
    first = lab.train(out=None)
    write(1)
    assert "frames changed" in lab.refusal(out=first.run)
    assert "are not those" in lab.command("test", first.run, status=2).stderr
    second = lab.train(out=None)
    assert second.run != first.run
    assert lab.train(out=None).run == second.run
    write(0)
    assert lab.train(out=None).run == first.run


def test_an_older_folder_goes_on_and_notices_changes_from_then_on(lab, write):
    first = lab.train(out=None)
    record = json.loads((first.run / "run.json").read_text())
    record["trials"][0]["frames"] = None
    (first.run / "run.json").write_text(json.dumps(record))
    assert lab.train("--fold", 2, out=None).run == first.run
    write(1)
    assert "frames changed" in lab.refusal(out=first.run)


def test_nothing_is_kept_of_a_frame_that_changes_under_the_run(lab, write):
    failed = lab.train(out="run", hook=after_steps(1, lambda: write(1)), status=1)
    assert "was written while" in failed.json["error"]
    write(0)
    assert lab.train(out="run").bits() == lab.train().bits()

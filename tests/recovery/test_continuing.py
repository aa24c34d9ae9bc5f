"""Which folder a command continues, and what it refuses to continue."""

import json

import pytest
from safetensors.numpy import load_file

from parallel_trainer.execution import local as resources
from tests.support.cases import NOISY
from tests.support.faults import paused
from tests.support.lab import after_steps, blobs, crash, signal_after


@pytest.mark.parametrize("change", ["setting", "data", "code", "imported code"])
def test_a_changed_experiment_is_refused_by_out_and_gets_a_new_default_folder(lab, change):
    lab.write("sizes.py", "CLASSES = 3\n")
    lab.write("net.py", "import torch, sizes\ndef build(): return torch.nn.Linear(6, sizes.CLASSES)\n")
    lab.config({"model": "net.py:build"})
    first = lab.train(out=None)
    if change == "data":
        data = blobs()
        data["x"][50, 3] += 0.001
        lab.data(**data)
    elif change == "setting":
        lab.config({"model": "net.py:build", "optimizer.lr": 0.02})
    else:
        file = lab.path / ("net.py" if change == "code" else "sizes.py")
        file.write_text(file.read_text() + "EDITED = True\n")
    shown = {
        "setting": "optimizer.lr: 0.01 → 0.02",
        "data": "the data's values changed",
        "code": "the code in net.py changed",
        "imported code": "the code in sizes.py changed",
    }[change]
    assert lab.refusal(out=first.run).splitlines()[1:-1] == [f"  {shown}"]
    second = lab.train(out=None)
    assert second.run != first.run
    assert shown in second.stderr


def test_a_changed_platform_is_refused_unless_it_is_accepted(lab, expected):
    def upgrade():
        platform = resources.current_platform()
        resources.current_platform = lambda: platform | {"torch": "9.9"}

    lab.train(out="run", hook=signal_after(3), status=130)
    message = lab.train(out="run", hook=upgrade, status=2).json["error"]
    assert "→ 9.9" in message
    assert "--accept-platform" in message
    assert lab.train("--accept-platform", out="run", hook=upgrade).bits() == expected
    (change,) = json.loads((lab.path / "run/run.json").read_text())["platform_changes"]
    assert change["platform"]["torch"] == "9.9"


def test_two_commands_share_a_folder_but_not_a_fold(lab, expected):
    first = paused(lab)
    assert f"process {first.pid} on" in lab.refusal(out="run")
    assert lab.train("--fold", 2, out="run").fold["status"] == "finished"
    (lab.path / "go").touch()
    assert first.wait().bits() == expected
    assert len(json.loads((lab.path / "run/summary.json").read_text())["folds"]) == 2


@pytest.mark.parametrize("settings", [{}, {"evaluation.every": 2, "evaluation.report": "best"}])
def test_more_epochs_extend_a_finished_run_and_fewer_are_refused(lab, settings):
    lab.config(NOISY | settings)
    short = lab.train(out=None)
    longer = lab.train(out=None, threads=2, settings={"train.epochs": 6})
    assert longer.run == short.run
    assert "Resuming" in longer.stderr
    assert longer.bits() == lab.train(settings={"train.epochs": 6}).bits()
    assert "already reached epoch 6" in lab.refusal(out=None)


def test_epochs_are_part_of_the_experiment_when_a_schedule_uses_them(lab):
    lab.config({"schedule": "cosine"})
    lab.train(out="run")
    assert "train.epochs: 2 → 3" in lab.refusal(out="run", settings={"train.epochs": 3})


def test_a_finished_fold_is_reported_not_trained_even_after_a_move(lab, expected):
    lab.train(out="run")
    (lab.path / "run").rename(lab.path / "moved")
    again = lab.train(out="moved", hook=after_steps(1, crash))
    assert "already finished" in again.stderr
    assert again.bits() == expected


@pytest.mark.parametrize("out", [None, "run"])
def test_fresh_makes_a_numbered_folder_that_later_commands_continue(lab, expected, out):
    first = lab.train(out=out)
    lab.train("--fresh", out=out, hook=signal_after(2), status=130)
    continued = lab.train(out=out)
    assert continued.run.name == f"{first.run.name}-2"
    assert "Resuming" in continued.stderr
    assert continued.bits() == first.bits() == expected


def test_snapshots_are_numbered_and_only_the_last_are_kept(lab):
    done = lab.train(settings={"train.epochs": 7, "checkpoint": {"snapshot_every": 2, "keep_last": 2}})
    assert sorted(path.name for path in (done.folder / "snapshots").iterdir()) == [
        "epoch-0004.safetensors",
        "epoch-0006.safetensors",
    ]
    at_4 = lab.train(settings={"train.epochs": 4})
    snapshot = load_file(done.folder / "snapshots/epoch-0004.safetensors")
    assert {name: value.tobytes() for name, value in snapshot.items()} == {
        name: value.tobytes() for name, value in at_4.weights.items()
    }


@pytest.mark.parametrize("file", ["splits.h5", "trial-1/config.json"])
def test_a_damaged_folder_is_named_and_does_not_keep_a_fresh_one_from_starting(lab, file):
    first = lab.train(out=None)
    (first.run / file).write_bytes(b"")
    assert file in lab.refusal("--fold", 2, out=None)
    assert lab.train("--fresh", out=None).fold["fingerprint"] == first.fold["fingerprint"]


def test_the_copies_of_the_code_follow_an_edited_comment_and_are_restored(lab):
    lab.write("net.py", "import torch\ndef build(): return torch.nn.Linear(6, 3)\n")
    lab.config({"model": "net.py:build"})
    first = lab.train(out=None)
    (copy := first.run / "code/net.py").unlink()
    assert "net.py" in lab.command("diff", first.run, first.run, status=2).stderr
    lab.write("net.py", "import torch\ndef build(): return torch.nn.Linear(6, 3)  # a comment\n")
    assert lab.train("--fold", 2, out=None).run == first.run
    assert copy.read_text() == (lab.path / "net.py").read_text()

"""The run folder: what it records, and what it may hold."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch

from parallel_trainer.storage.run.folder import FORMAT
from tests.support.lab import PARTS, part, signal_after


def record_of(run):
    return json.loads((run / "run.json").read_text())


def test_the_record(lab):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.run(command, cwd=lab.path, check=True, capture_output=True, text=True).stdout.strip()

    shutil.copy(PARTS / "models.py", lab.path)
    git("init")
    git("add", "config.yaml", "models.py")
    git("commit", "--message", "Start")
    lab.config(
        {"model": "models.py:plain", "loss": part("objectives:per_row"), "data.transform": part("pipelines:jitter")}
    )
    done = lab.train(threads=2, settings={"seed": 5})

    record = record_of(done.run)
    assert (record["format"], record["number"], record["overrides"]) == (FORMAT, 1, {"seed": 5})
    assert record["git"]["commit"] == git("rev-parse", "HEAD")
    assert " M config.yaml" in record["git"]["status"]
    assert "+model: models.py:plain" in (done.run / "git.diff").read_text()
    assert (record["platform"]["torch"], record["packages"]["numpy"]) == (torch.__version__, np.__version__)
    assert (done.run / "config.yaml").read_text() == (lab.path / "config.yaml").read_text()
    config = json.loads((done.run / "trial-1/config.json").read_text())
    assert (config["seed"], config["split"]["kind"], config["optimizer"]["eps"]) == (5, "stratified", 1e-8)
    for name in ("models.py", "objectives.py", "pipelines.py"):
        assert (done.run / "code" / name).read_bytes() == (PARTS / name).read_bytes()
    assert "fold 1 epoch 2" in (done.run / "log.txt").read_text()
    line = json.loads((done.folder / "history.jsonl").read_text().splitlines()[0])
    assert line.keys() == {"epoch", "regime", "steps", "lr", "train", "validation", "best", "fingerprint", "seconds"}
    total, *shares = (line["seconds"][name] for name in ("total", "reading", "computing", "waiting"))
    assert min(shares) > 0
    assert sum(shares) == pytest.approx(total, abs=1e-5)
    kinds = {path.suffix for path in done.run.rglob("*") if path.is_file() and not path.name.startswith(".")}
    assert kinds <= {".json", ".jsonl", ".yaml", ".txt", ".csv", ".diff", ".py", ".safetensors", ".h5"}


def test_concurrent_starts_get_numbers_of_their_own(lab):
    jobs = [lab.start(*lab.arguments(out=None, settings={"seed": seed})) for seed in range(6)]
    assert sorted(record_of(job.wait().run)["number"] for job in jobs) == [1, 2, 3, 4, 5, 6]


def test_tensorboard_gets_each_epoch_once_after_a_resume(lab):
    from tensorboardX.proto.event_pb2 import Event

    lab.config({"logging.tensorboard": True, "train.epochs": 3})
    lab.train(out="run", hook=signal_after(10, 9), status=-9)
    done = lab.train(out="run")
    (content,), logged = [path.read_bytes() for path in (done.folder / "tensorboard").iterdir()], []
    while content:
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12:end]), content[end + 4 :]
        logged += [value.simple_value for value in event.summary.value if value.tag == "validation/loss"]
    assert logged == pytest.approx([line["validation"]["loss"] for line in done.history])


def test_a_newer_format_gets_a_clear_message(lab):
    run = lab.train().run
    (run / "run.json").write_text(json.dumps(record_of(run) | {"format": FORMAT + 1}))
    assert "Upgrade parallel-trainer" in lab.refusal(out=run)
    assert "Upgrade parallel-trainer" in lab.command("report", run, status=2).stderr

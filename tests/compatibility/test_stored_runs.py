"""Run folders of earlier releases open under every command, and predict as they did.

Their numerics revision is older than today's, so they are trained further only with --accept-platform, and their folds
are never reused. Another platform may round differently, hence the tolerances.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import parallel_trainer.analysis.report  # noqa: F401  # once, and not in each command
from parallel_trainer.commands import program
from tests.compatibility.public_names import json_fields, unannounced
from tests.support.lab import ROOT, read_h5

STORED = ROOT / "tests/stored"


@dataclass(frozen=True)
class Stored:
    folder: str
    data: str | None  # the file that `data.path` names
    trial: int = 1  # the best
    new_rows: str | None = "new.npz"  # that predicted.csv is of

    @property
    def moved(self) -> str:
        return f"--set data.path={self.data}" if self.data else ""

    def unpack(self, place: Path) -> None:
        shutil.copytree(STORED / self.folder, place, dirs_exist_ok=True)
        for archive in list(place.rglob("*.tar.gz")):
            shutil.unpack_archive(archive, archive.parent, filter="data")
            archive.unlink()


SWEEP = Stored("915b10c/sweep", "data.csv", trial=2, new_rows="new.csv")
HALVING = Stored("915b10c/halving", "data.npz", trial=3)
NESTED = Stored("915b10c/nested", None, trial=2)
FROZEN = Stored("915b10c/frozen", "data.npz")
FIRST = Stored("format-1", "data.npz", new_rows=None)

FINISHED = [SWEEP, HALVING, NESTED]
INTERRUPTED = [FROZEN, FIRST]  # fold 1 is finished, and fold 2 was stopped


def each(runs):
    return pytest.mark.parametrize("stored", runs, ids=lambda stored: stored.folder)


def fingerprints(summary):
    folds = summary["folds"] + summary.get("nested_folds", [])
    return {(fold["trial"], fold["fold"], fold["nested_fold"]): fold["fingerprint"] for fold in folds}


def trained_files(run):
    return {path: path.read_bytes() for path in run.glob("trial-*/fold-*/[!.]*") if path.is_file()}


class Commands:
    """Runs command lines with --json, and keeps their answers by the command's name."""

    def __init__(self, lab):
        self._lab, self.answers = lab, {}

    def __call__(self, line, statuses=(0,)):
        done = self._lab.command(*line.split(), "--json", status=statuses)
        self.answers[line.split()[0]] = done.json
        return done.json


@each(FINISHED + INTERRUPTED)
def test_a_stored_run_opens_under_every_command(lab, stored):
    stored.unpack(lab.path)
    run, folder, trial = Commands(lab), lab.path / "run", f"--trial {stored.trial}"
    before, summary = trained_files(folder), json.loads((folder / "summary.json").read_text())
    first_fold = folder / f"trial-{stored.trial}/fold-1"
    result = json.loads((first_fold / "result.json").read_text())

    assert fingerprints(run("inspect run")).items() >= fingerprints(summary).items()
    (listed,) = run("runs .")["runs"]
    assert listed["state"] == ("finished" if stored in FINISHED else "stopped")
    assert f"trial-{stored.trial}/fold-1/checkpoint.safetensors" in run("clean run --dry-run")["files"]
    assert run("diff run run")["ok"]

    tested = run(f"test run {trial} --threads 1 {stored.moved}")["folds"][0]
    assert tested["metrics"] == pytest.approx(result["metrics"], rel=1e-4)
    assert (tested["test_metrics"] or {}) == pytest.approx(result["test_metrics"] or {}, rel=1e-4)
    check_predictions(lab, run, stored)
    run(f"export run {trial} --output again")
    exported = load_file(lab.path / "again/fold-1/weights.safetensors")
    for name, values in load_file(first_fold / "weights.safetensors").items():
        np.testing.assert_array_equal(exported[name], values)

    # Today's numerics may give other bits, which is status 1.
    replayed = run(f"replay run {trial} --fold 1 --threads 1 {stored.moved}", statuses=(0, 1))["folds"][0]
    assert replayed["recorded"] == result["fingerprint"]
    assert replayed["fingerprint"] and replayed["epochs"] == result["epochs"]

    as_then = "--set split.inner=0" if stored is HALVING else ""  # the changelog's step
    again = run(f"train config.yaml {trial} --fold 1 --out run {as_then}")
    assert again["fingerprint"] == result["fingerprint"]
    if stored in FINISHED:
        assert run(f"sweep config.yaml --out run {as_then}")["fingerprint"] == summary["fingerprint"]
    assert trained_files(folder) == before

    if stored in INTERRUPTED:  # these three need every fold
        check_continuing(lab, stored, result)
    run(f"assess run --run-code --baselines none {stored.moved}")
    run(f"report run --baselines none {stored.moved}")
    assert "accuracy" in (folder / "report.html").read_text()
    comparison = run(f"compare run run {trial} {trial} --metric loss")
    assert comparison["a"]["scores"][0] == result["metrics"]["loss"]

    assert program.commands.keys() - run.answers.keys() <= {"init", "verify", "sweep"}  # which take a config, or data
    if stored is SWEEP:
        check_json_fields(run.answers)


def check_predictions(lab, run, stored):
    new_rows = stored.new_rows or stored.data
    run(f"predict run {new_rows} --trial {stored.trial} --threads 1 --output today.csv")
    today = pd.read_csv(lab.path / "today.csv")
    if stored.new_rows:
        pd.testing.assert_frame_equal(today, pd.read_csv(lab.path / "predicted.csv"), rtol=1e-4)
    else:
        held_out = read_h5(lab.path / "run/trial-1/fold-1/predictions.h5")
        odds = np.exp(held_out["outputs"])
        probabilities = today.filter(like="probability").to_numpy()[held_out["rows"]]
        np.testing.assert_allclose(probabilities, odds / odds.sum(axis=1, keepdims=True), rtol=1e-4)


def check_continuing(lab, stored, result):
    as_then = ["--set", "train.batch_norm=shard"] if stored is FIRST else []
    continued = lab.sweep("--accept-platform", *as_then, out="run", threads=2)
    assert "1 of 2 folds already finished" in continued.stderr
    assert "fold-2 after 4 of" in continued.stderr
    assert continued.json["folds"][0]["fingerprint"] == result["fingerprint"]
    weights = load_file(lab.path / "run/trial-1/fold-2/weights.safetensors")
    for name, values in load_file(lab.path / "fold-2-undisturbed.safetensors").items():
        np.testing.assert_allclose(weights[name], values, atol=1e-4)


def check_json_fields(answers):
    released = json.loads((STORED / "915b10c/names.json").read_text())
    released = {name: detail for name, detail in released.items() if name.startswith("json ")}
    today = dict(field for command, answer in answers.items() for field in json_fields(f"json {command}", answer))
    assert unannounced(released, today) == []


@each(FINISHED + INTERRUPTED)
def test_a_stored_run_gives_a_warm_start(lab, stored):
    """At a rate that is too small to count, the new run keeps the weights that it was given."""
    stored.unpack(lab.path)
    warm_start = {"path": "run", "trial": stored.trial, "fold": 1}
    settings = {"warm_start": warm_start, "optimizer.lr": 1e-12, "train.epochs": 1}
    weights = lab.train(settings=settings | {"grid": {}, "search": None, "pruning": None}).weights
    given = load_file(lab.path / f"run/trial-{stored.trial}/fold-1/weights.safetensors")
    parameters = [name for name in given if name.endswith(("weight", "bias"))]
    assert parameters
    for name in parameters:
        np.testing.assert_allclose(weights[name], given[name], atol=1e-8)


def test_the_stored_export_still_runs(lab):
    SWEEP.unpack(lab.path)
    script = "from exported.load import predict; print(predict('new.csv')[1].tolist())"
    expected = pd.read_csv(lab.path / "predicted.csv").filter(like="probability")
    np.testing.assert_allclose(lab.python("-c", script).json, expected, rtol=1e-4)


@each(INTERRUPTED)
def test_an_older_revision_is_not_continued_unasked(lab, stored):
    stored.unpack(lab.path)
    before = trained_files(lab.path / "run")
    refusal = lab.refusal("--fold", 2, out="run")
    assert "numerics" in refusal and "--accept-platform" in refusal
    assert trained_files(lab.path / "run") == before


def test_an_older_revision_gets_more_epochs_only_if_the_platform_is_accepted(lab):
    SWEEP.unpack(lab.path)
    more = ["--trial", 1, "--epochs", 3]
    assert "numerics" in lab.refusal(*more, out="run")
    more.append("--accept-platform")
    assert "add --set train.batch_norm=shard." in lab.refusal(*more, out="run")
    assert lab.train(*more, "--set", "train.batch_norm=shard", out="run").fold["epochs"] == 3


def test_folds_of_an_older_revision_are_never_reused(lab):
    SWEEP.unpack(lab.path)
    assert lab.train("--trial", 1, "--reuse", "run").fold["reused_from"] is None


@each([SWEEP, FIRST])
def test_a_command_in_its_default_folder_points_to_an_older_revisions_folder(lab, stored):
    stored.unpack(lab.path)
    experiment = json.loads((lab.path / "run/run.json").read_text())["experiment"]
    older = Path("runs", f"config-{experiment[:8]}")
    shutil.move(lab.path / "run", lab.path / older)
    before = trained_files(lab.path / older)
    done = lab.train("--trial", 1, out=None)
    assert str(older) in done.stderr and "--accept-platform" in done.stderr
    assert done.run != lab.path / older and done.fold["reused_from"] is None
    assert trained_files(lab.path / older) == before

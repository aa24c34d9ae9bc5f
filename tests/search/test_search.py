"""Halving and TPE: the decisions that the scores call for, and the same ones however the folds are trained."""

import math
import os
import signal
import statistics
import sys

import numpy as np
import pytest

from parallel_trainer.config.trials import Pruning, Search
from parallel_trainer.execution.fold_run import FoldRun
from parallel_trainer.storage.results.decisions import Decisions
from parallel_trainer.support.environment import EAGER
from parallel_trainer.sweeps import tpe
from tests.support.faults import on_call, suicide
from tests.support.lab import blobs, crash, history_of, part, read_h5
from tests.support.ranks import agreed, on_ranks
from tests.support.slow import one_in, slow
from tests.support.strict_gpu import strict_gpus

pytest.importorskip("optuna")

SPACE = {"optimizer.lr": {"log_uniform": [1e-4, 0.3]}, "optimizer.weight_decay": {"choice": [0, 0.01]}}
SMALL = {
    "model": part("traceable:sequential"),
    "split.folds": 2,
    "train": {"epochs": 5, "batch_size": 16, "shard_size": 8},
    "evaluation.rank_by": "loss",
}
HALVING = {"search": {"trials": 5, "space": SPACE}, "pruning": {"name": "halving", "factor": 2}}
TPE = {"search": {"method": "tpe", "trials": 7, "wave": 4, "space": SPACE}}
SEARCHES = {"both": HALVING | TPE, "halving": HALVING, "tpe": TPE}


def statuses(done):
    return {trial["trial"]: trial["status"] for trial in done.json["trials"]}


@pytest.mark.parametrize("name", one_in(3, SEARCHES))
def test_a_search_is_the_same_on_any_number_of_workers_stacked_or_not_and_after_kills(lab, name):
    lab.config(SMALL | SEARCHES[name] | {"checkpoint.every_seconds": 0})
    reference = lab.sweep()
    assert "Stacked" in reference.stderr
    assert ("pruned" in statuses(reference).values()) == (name != "tpe")
    assert lab.sweep(threads=2).bits() == reference.bits()
    assert lab.sweep(threads=3, hook=lambda: os.environ.update({EAGER: "1"})).bits() == reference.bits()
    # Within a rung's epochs, as a fold reaches it, and once it is decided.
    for moment in [(FoldRun, "_end_epoch", 3), (FoldRun, "end", 2), (Decisions, "write", 2), (FoldRun, "save", 5)]:
        (lab.path / "struck").unlink(missing_ok=True)
        lab.sweep(out="killed", hook=on_call(*moment, crash), status=-signal.SIGKILL)
    (lab.path / "struck").unlink()
    resumed = lab.sweep(out="killed", threads=2, hook=on_call(FoldRun, "start", 1, suicide()))
    assert resumed.bits() == reference.bits()
    assert (resumed.run / "search.json").read_text() == (reference.run / "search.json").read_text()


def test_a_search_is_the_same_on_ranks_on_devices_and_in_a_replay(lab):
    search = {"search.trials": 3, "search.wave": 2, "train.epochs": 2, "split": {"holdout": 0.5}}
    lab.config(SMALL | SEARCHES["both"] | search)
    reference = lab.sweep()
    assert agreed(on_ranks(lab, 2, command="sweep")).bits() == reference.bits()
    on_one, on_two = (lab.sweep("--gpus", "0,1", threads=count, hook=strict_gpus) for count in (1, 2))
    assert on_one.bits() == on_two.bits()
    lab.command("replay", reference.run, "--threads", 1, "--expect", reference.json["fingerprint"])
    history = reference.run / f"trial-{reference.json['ranking'][-1]['trials'][0]}/fold-1/history.jsonl"
    history.write_text(history.read_text().replace('"steps": 3', '"steps": 4'))
    assert "epoch 1: steps" in lab.command("replay", reference.run, "--threads", 1, status=1).stdout


@pytest.mark.parametrize(
    "settings",
    [
        {"schedule": "cosine", "split.inner": 0},
        {"split.inner": 0.25, "evaluation.every": 2, "evaluation.rank_by": "accuracy", "train.epochs": 7},
    ],
    ids=str,
)
def test_halving_keeps_the_trials_that_a_full_sweeps_curves_call_for_with_their_very_bits(lab, settings):
    grid = {"optimizer.lr": [3e-4, 3e-3, 0.02, 0.1, 0.5], "seed": [1, 2]}
    lab.config(SMALL | {"grid": grid} | settings)
    full, halved = lab.sweep(), lab.sweep(settings={"pruning": {"name": "halving", "factor": 2}})
    metric, sign = ("accuracy", -1) if settings["split.inner"] else ("loss", 1)

    def score(trials, epoch):
        folders = [full.run / f"trial-{trial}/fold-{fold}" for trial in trials for fold in (1, 2)]
        return statistics.fmean(history_of(folder)[epoch - 1]["validation"][metric] for folder in folders)

    live, expected = [(trial, trial + 1) for trial in range(1, 11, 2)], {}
    for rung in (2, 4) if settings["split.inner"] else (1, 2, 4):
        live.sort(key=lambda trials: (sign * score(trials, rung), trials))
        expected |= {trials: (rung, score(trials, rung)) for trials in live[math.ceil(len(live) / 2) :]}
        live = live[: math.ceil(len(live) / 2)]
    ranking = halved.json["ranking"]
    assert {tuple(c["trials"]): (c["pruned_at"], c["pruned_score"]) for c in ranking if not c["rank"]} == expected
    for ours, theirs in zip(halved.bits()[0], full.bits()[0], strict=True):
        fold = ours[0]
        if fold["status"] == "finished":
            assert ours == theirs
        else:
            curve = history_of(halved.run / f"trial-{fold['trial']}/fold-{fold['fold']}")
            assert fold["status"] == "pruned" and curve == theirs[-1][: fold["epochs"]]
    assert list(statuses(halved).values()).count("finished") == 2 * len(live)

    reused = lab.sweep("--reuse", full.run, settings={"pruning": {"name": "halving", "factor": 2}})
    assert reused.bits() == halved.bits() and not reused.trained


def test_rungs_fall_on_evaluated_epochs_before_the_last():
    assert Pruning(name="halving", min_epochs=2).rungs(54, 1) == [2, 6, 18]
    assert Pruning(name="halving", factor=2).rungs(20, 5) == [5, 10, 15]
    assert [Pruning(name="halving").rungs(epochs, 1) for epochs in (5, 30, 81)] == [[1, 3], [4, 12], [9, 27]]


@slow
def test_halving_with_regimes_and_early_stopping_is_the_same_whatever_has_been_trained_before(lab):
    stopping = {"patience": 1, "min_delta": 0.05, "regimes": [{"lr": 0.01}]}
    lab.config(SMALL | HALVING | {"early_stopping": stopping, "evaluation.report": "best", "train.epochs": 9})
    reference = lab.sweep()
    pruned = next(trial for trial, status in statuses(reference).items() if status == "pruned")
    assert statuses(lab.sweep("--trial", pruned, out="ahead")) == {pruned: "finished"}
    assert lab.sweep(out="ahead", threads=2).bits() == reference.bits()
    assert lab.sweep("--debug").json["fingerprint"] == reference.json["fingerprint"]


def test_a_trial_that_fails_drops_out_but_a_lost_machine_decides_nothing(lab):
    lab.config(SMALL | {"optimizer": "sgd", "grid": {"optimizer.lr": [0.01, 0.1, 1e30]}, "pruning": "halving"})
    done = lab.sweep(status=1)
    assert statuses(done) == {1: "pruned", 2: "finished", 3: "failed"}

    def out_of_memory():
        raise MemoryError

    stopped = lab.sweep(out="run", hook=on_call(FoldRun, "_end_epoch", 3, out_of_memory), status=1)
    assert "The search needs the score of trial" in stopped.json["error"]
    assert lab.sweep(out="run", status=1).bits() == done.bits()


@slow
def test_more_trials_go_on_from_the_saved_proposals(lab):
    lab.config(SMALL | SEARCHES["both"])
    longer = lab.sweep(settings={"search.trials": 10})
    first = lab.sweep(out="run", settings={"search.trials": 6})
    first_bits = first.bits()
    assert lab.sweep(out="run", settings={"search.trials": 10}).bits() == longer.bits()
    assert [trial["settings"] for trial in longer.json["trials"][:6]] == [t["settings"] for t in first.json["trials"]]
    assert lab.sweep(out="run", settings={"search.trials": 6}).bits() == first_bits
    assert lab.command("inspect", "run", "--json").json["ranking"] == longer.json["ranking"]
    assert "holds a search of 10 trials" in lab.refusal("--trial", "best", out="run", settings={"search.trials": 6})
    without_proposing = lab.sweep(out="run", settings={"search.trials": 10}, hook=lambda: delattr(tpe, "propose"))
    assert without_proposing.bits() == longer.bits() and not without_proposing.json["warnings"]


def test_tpe_closes_in_on_the_best_settings():
    space = {"x": {"uniform": [0, 1]}, "n": {"integer": [1, 9]}, "kind": {"choice": [[1], {"a": 2}, "c"]}}
    search = Search.model_validate({"method": "tpe", "space": space})
    draws = [search.draw(index) for index in range(40)]
    told = [tpe.Told(d, abs(d["x"] - 0.8) + (d["kind"] != [1]), 2 if d["x"] < 0.3 else None) for d in draws]
    wave = tpe.propose(search, told, 40, 8)
    assert wave[:3] == tpe.propose(search, told, 40, 3)
    assert statistics.median(abs(draw["x"] - 0.8) for draw in wave) < 0.15
    assert [draw["kind"] for draw in wave].count([1]) > 4


@pytest.mark.parametrize("name", one_in(2, ["both", "plain"]))
def test_a_nested_search_never_sees_the_rows_that_it_is_scored_on(lab, name):
    search = SEARCHES["both"] | {"search.trials": 6} if name == "both" else {"grid": {"optimizer.lr": [0.001, 0.1]}}
    lab.config(SMALL | search | {"split.nested": 2, "train.epochs": 2, "metrics": ["accuracy", "f1"]})
    done = lab.sweep()
    nested, saved = done.json["nested"], read_h5(done.cwd / done.json["nested"]["predictions"])
    assert saved["rows"].tolist() == list(range(96)) and (done.run / "nested/out-of-fold.csv").exists()
    for choice in nested["folds"]:
        own = saved["folds"] == choice["fold"]
        assert set(saved["trials"][own]) == set(choice["trials"])
        assert choice["metrics"]["accuracy"] == np.mean(saved["outputs"][own].argmax(1) == saved["targets"][own])
    assert nested["metrics"] == {
        name: statistics.fmean(choice["metrics"][name] for choice in nested["folds"])
        for name in ("loss", "accuracy", "f1")
    }

    def inside(run, fold):
        results = [f for f in run.json["nested_folds"] if f["fold"] == fold and f["nested_fold"]]
        return results and [(f["trial"], f["fingerprint"]) for f in results], run.json["nested"]["folds"][fold - 1][
            "settings"
        ]

    data = blobs()
    data["x"][saved["folds"] == 1] *= -1
    lab.data(**data)
    changed = lab.sweep(threads=2)
    assert inside(changed, 1) == inside(done, 1) and inside(changed, 2) != inside(done, 2)


@slow
def test_the_best_trial_can_be_named_wherever_a_trial_can(lab):
    lab.config(SMALL | SEARCHES["both"])
    assert "Run sweep first" in lab.refusal("--trial", "best", out=None)
    lab.sweep(out=None, hook=on_call(Decisions, "write", 3, crash), status=-signal.SIGKILL)
    assert "is not finished" in lab.refusal("--trial", "best", out=None)
    done = lab.sweep(out=None)
    best, runner_up = (candidate["trials"][0] for candidate in done.json["ranking"][:2])
    assert best > 1
    final = lab.train("--trial", "best", "--fold", "all", out=None)
    assert (final.fold["trial"], final.run) == (best, done.run)
    assert lab.train("--trial", best, "--fold", "all", out="elsewhere").bits() == final.bits()

    def answer(command, *words):
        return lab.command(command, *words, "--trial", "best", "--json").json

    assert answer("test", done.run)["trials"][0]["trial"] == best
    assert answer("predict", done.run, "data.npz", "--output", "p.csv")["trial"] == best
    assert answer("compare", done.run, "--trial", runner_up)["b"]["trials"] == [best]
    assert answer("verify", "config.yaml", "--threads", 1)["trial"] == best
    for found in (answer("replay", done.run, "--threads", 1), answer("diff", done.run, done.run)):
        assert {fold["trial"] for fold in found["folds"]} == {best}
    answer("report", done.run)
    page = (done.run / "report.html").read_text()
    assert f"Trial {best}:" in page and "Score against optimizer.lr" in page


@pytest.mark.parametrize(("rates", "edge"), [([1e-5, 1e-4, 1e-3], "upper"), ([1e-5, 0.03, 30.0], None)])
def test_the_report_warns_of_a_winner_at_the_edge(lab, rates, edge):
    lab.config({"grid": {"optimizer.lr": rates}, "evaluation.rank_by": "loss"})
    lab.command("report", run := lab.sweep("--folds", 1).run)
    page = (run / "report.html").read_text()
    assert f"at the {edge} edge" in page if edge else "edge of its range" not in page


@pytest.mark.parametrize(
    ("settings", "more", "words"),
    [
        ({"pruning": "halving", "grid": {"seed": [1, 2]}}, [], "there is only one"),
        (HALVING | {"pruning.min_epochs": 5}, [], "no rung before the last epoch"),
        (HALVING | {"grid": {"evaluation.every": [1, 2]}}, [], "evaluation.every cannot vary"),
        (HALVING | {"search.wave": 4}, [], "wave has no effect"),
        (HALVING, ["--folds", "1"], "Leave --folds out"),
        (
            {"search": TPE["search"] | {"trials": 1, "space": {"train.shard_size": {"integer": [1, 17]}}}},
            [],
            "only 16 rows",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_search_that_cannot_work_is_refused(lab, settings, more, words):
    lab.config(SMALL | settings)
    assert words in lab.refusal(*more, command="sweep")


def test_tpe_names_the_package_that_it_needs(lab):
    lab.config(TPE)
    assert "pip install optuna" in lab.refusal(command="sweep", hook=lambda: sys.modules.update(optuna=None))


def test_a_trial_that_ends_at_a_rung_is_not_pruned_even_after_a_crash_there(lab):
    lab.config(SMALL | {"grid": {"train.epochs": [1, 3], "optimizer.lr": [1e-4, 0.1]}, "pruning": "halving"})
    reference = lab.sweep()
    assert statuses(reference) == {1: "finished", 2: "pruned", 3: "finished", 4: "finished"}
    lab.sweep(out="run", hook=on_call(FoldRun, "end", 1, crash), status=-signal.SIGKILL)
    assert lab.sweep(out="run").bits() == reference.bits()

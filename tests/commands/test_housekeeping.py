"""Living with many runs: `runs`, `clean`, what `inspect` says of a run in progress, and results in a notebook."""

import io
import re
import sys
from html.parser import HTMLParser

from rich.console import Console

import parallel_trainer as pt
from parallel_trainer import terminal as progress
from parallel_trainer.interface.events import Advance, Event, Planned
from tests.support.faults import paused
from tests.support.lab import signal_after


def files_in(run):
    return {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_runs_lists_states_scores_sizes_and_what_differs(lab):
    finished = lab.sweep(out="runs/a", settings={"grid": {"seed": [1, 2]}})
    lab.train(out="runs/b", settings={"optimizer.lr": 0.1})
    lab.train(out="runs/c", settings={"train.batch_size": 64}, hook=signal_after(1), status=130)
    lab.train(out="runs/d", settings={"optimizer": {"name": "sgd", "lr": 1e30}}, status=1)
    (lab.path / "runs/e").mkdir()
    lab.write("runs/e/run.json", "{")
    a, b, c, d, e = lab.command("runs", "--json").json["runs"]
    assert [run["state"] for run in (a, b, c, d, e)] == ["finished", "partial", "stopped", "failed", "unreadable"]
    assert (a["best_score"], a["folds_ended"], b["folds_ended"]) == (finished.json["ranking"][0]["mean"], 6, 1)
    assert a["bytes"] == sum(map(len, files_in(finished.run).values()))
    shown = [{key: run["settings"][key] for key in ("seed", "optimizer.lr", "train.batch_size")} for run in (a, b, c)]
    assert [list(settings.values()) for settings in shown] == [[[1, 2], 0.01, 16], [1, 0.1, 16], [1, 0.01, 64]]
    assert not {"train.epochs", "model.name", "data"} & a["settings"].keys()
    assert re.search(r"\nb +\d{4}-.* partial +1/3 +accuracy", lab.command("runs", "runs").stdout)
    assert "not a folder" in lab.command("runs", "nowhere", status=2).stderr


def test_inspect_tells_a_running_fold_from_a_stopped_one(lab):
    running = paused(lab, steps=5)
    fold = lab.command("inspect", "run", "--json").fold
    assert (fold["status"], fold["activity"], fold["epochs"]) == ("unfinished", "running", 1)
    assert "running epoch 2" in lab.command("inspect", "run").stdout
    assert pt.runs(lab.path).runs[0].state == "running"
    assert "is being trained" in lab.command("clean", "run", status=2).stderr
    running.kill()
    assert "stopped after epoch 1" in lab.command("inspect", "run").stdout
    assert pt.runs(lab.path).runs[0].state == "stopped"


def test_clean_frees_only_what_finished_folds_no_longer_need(lab):
    done = lab.sweep("--folds", "1,2", out="run")
    lab.train("--fold", 3, out="run", hook=signal_after(1), status=130)
    (done.run / "trial-1/fold-2/predictions.h5").unlink()
    before = files_in(done.run)
    planned = lab.command("clean", "run", "--dry-run", "--json")
    assert "more epochs" in planned.stderr and files_in(done.run) == before
    cleaned = lab.command("clean", "run", "--json").json
    gone = before.keys() - files_in(done.run).keys()
    assert gone == set(cleaned["files"]) == set(planned.json["files"]) == {"trial-1/fold-1/checkpoint.safetensors"}
    assert cleaned["bytes"] == sum(len(before[name]) for name in gone)

    expected = lab.sweep().json["fingerprint"]
    assert lab.sweep(out="run").json["fingerprint"] == expected
    lab.command("clean", "run")
    reused = lab.sweep("--reuse", "run", settings={"metrics": ["f1"]})
    assert reused.json["fingerprint"] == expected and not reused.trained
    longer = lab.sweep("--epochs", 3, out="run")
    assert "trains from the start" in longer.stderr and longer.bits() == lab.sweep("--epochs", 3).bits()


def test_a_cleaned_search_keeps_its_decisions(lab):
    lab.config({"grid": {"optimizer.lr": [0.001, 0.1]}, "pruning": "halving"})
    done = lab.sweep(out="run")
    lab.command("clean", "run")
    assert not list(done.run.rglob("checkpoint*"))
    assert lab.sweep(out="run").json == done.json and not list(done.run.rglob("checkpoint*"))


def test_results_are_tables_in_a_notebook_and_the_users_text_stays_text(lab):
    label = "<img src=x>$a$"
    lab.config({"metrics": [{"name": "accuracy", "label": label}], "grid": {"optimizer.lr": [0.01, 0.1]}})
    run = lab.sweep().run
    inspection = pt.inspect(run)
    for result in (inspection, inspection.result, pt.compare(run, trials=(1, "best")), pt.runs(run)):
        parser, tags, texts = HTMLParser(), [], []
        parser.handle_starttag, parser.handle_data = lambda tag, _, tags=tags: tags.append(tag), texts.append
        parser.feed(result._repr_html_())
        assert "table" in tags and "img" not in tags and any(label in text for text in texts)


def test_live_progress_has_its_folds_in_order_with_their_latest_scores(monkeypatch, tmp_path):
    screen = io.StringIO()
    monkeypatch.setattr(progress, "Console", lambda **options: Console(file=screen, force_terminal=True, width=150))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    with progress.Display() as display:
        display(Planned(3, False, "f1"))
        for fold in (10, 2, 1):
            display(Event("epoch", tmp_path, 1, fold, None, {}, 1, {"validation": {"loss": 9.0, "f1": fold / 20}}))
            display(Advance(1, str(fold), 2, 5, 10, 50, 1.0))
        shown = re.findall(r"fold (\d+) epoch.*validation f1 ([\d.]+)", screen.getvalue())
    assert shown[-3:] == [("1", "0.0500"), ("2", "0.1000"), ("10", "0.5000")]

"""No command deletes or replaces a file that it did not write, damages a run, or runs a stranger's code unasked."""

import json
import shutil
import signal

import pytest

from parallel_trainer.inference import export
from tests.support.faults import on_call
from tests.support.lab import crash
from tests.support.slow import slow

QUICK = "--baselines", "none", "--no-importance"
MARKING = (
    "open('marker', 'w').close()\ndef hits(outputs, targets): return (outputs.argmax(1) == targets).float().mean()\n"
)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@slow
def test_assess_removes_only_what_an_earlier_assessment_wrote(lab):
    run, paper = lab.sweep().run, lab.path / "paper"
    lab.command("assess", run, "--output", paper, "--baselines", "constant", "--no-importance")
    mine = {"predicted.csv": "mine", "importance.pdf": "mine", "baselines.tex": "edited"}
    for name, text in mine.items():
        (paper / name).write_text(text)
    lab.command("assess", run, "--output", paper, *QUICK)
    assert {name: (paper / name).read_text() for name in mine} == mine and not (paper / "baselines.csv").exists()
    (paper / "metrics.tex").write_text("edited")
    before = contents(paper)
    assert "metrics.tex" in lab.command("assess", run, "--output", paper, *QUICK, status=2).stderr
    assert contents(paper) == before


def test_an_output_replaces_only_its_own_kind_and_nothing_of_a_run(lab):
    run = lab.sweep(out="run").run
    lab.write("notes.csv", "row,prediction,checked by\n0,1,me\n")
    lab.write("page.html", "<p>mine")
    shutil.copy(run / "splits.h5", lab.path / "copy.h5")
    before = contents(run) | {
        path: path.read_bytes() for path in map(lab.path.joinpath, ["notes.csv", "page.html", "copy.h5"])
    }
    for output in ("run/trial-1/out-of-fold.csv", "run/splits.h5", "run/trial-2/new.csv", "notes.csv", "copy.h5"):
        lab.command("predict", run, "data.npz", "--output", output, status=2)
    lab.command("report", run, "--output", "page.html", status=2)
    lab.command("assess", run, "--output", "run", status=2)
    lab.command("export", run, "--output", "run/code", status=2)
    assert {path: path.read_bytes() for path in before} == before
    for output in ("run/new.csv", "new.h5") * 2:
        lab.command("predict", run, "data.npz", "--output", output)
    for _ in range(2):
        lab.command("report", run, *QUICK)


@pytest.mark.parametrize("name", ["folds.csv", "search.json", "trial-2"])
def test_training_keeps_off_a_folder_with_a_name_that_it_would_write(lab, name):
    (lab.path / "mine").mkdir()
    lab.write(f"mine/{name}", "mine")
    assert f"its {name} would be lost" in lab.refusal(out="mine")


def test_an_export_is_whole_or_absent(lab):
    words = "export", lab.train().run, "--output", "exported"
    lab.command(*words, hook=on_call(export, "_write_runtime", 1, crash), status=-signal.SIGKILL)
    assert not (lab.path / "exported").exists()
    lab.command(*words)
    assert (lab.path / "exported/load.py").exists() and not list(lab.path.glob(".exported*"))


def test_the_code_of_a_folder_from_elsewhere_runs_only_if_asked(lab):
    def assessed(run, *more, command="assess"):
        (lab.path / "marker").unlink(missing_ok=True)
        found = lab.command(command, run, "--baselines", "none", "--json", *more).json
        return (lab.path / "marker").exists(), found

    lab.write("own.py", MARKING)
    done = lab.sweep(out="run", settings={"metrics": ["own.py:hits", "sklearn.metrics:accuracy_score"]})
    assert assessed("run")[0]
    shutil.copytree(done.run, lab.path / "copy")
    has_run, found = assessed("copy")
    assert not has_run and not assessed("copy", command="report")[0]
    assert "accuracy_score" in found["metrics"] and "hits" not in found["metrics"]
    assert f"hits over the folds, as sweep prints it, is {done.json['trials'][0]['mean']['hits']:.4f}" in " ".join(
        found["notes"]
    )
    assert "hits" in assessed("copy", "--run-code")[1]["metrics"]
    config = json.loads((path := lab.path / "copy/trial-1/config.json").read_text())
    config["data"]["collate"] = {"name": "pathlib:Path.touch"}
    config["metrics"][0] = {"name": "subprocess:Popen", "args": {"args": ["touch", "marker"]}}
    path.write_text(json.dumps(config))
    assert not assessed("copy")[0]

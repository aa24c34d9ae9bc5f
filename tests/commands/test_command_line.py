"""What every command promises: its exit status, its stdout, and one clear message for bad input."""

import hashlib
import json
import os
import pty
import threading

import numpy as np
import pytest

from parallel_trainer.processes.fork_server import ForkServer
from tests.support.lab import ROOT, blobs, part
from tests.support.slow import slow


@slow
def test_the_built_in_experiment_reaches_97_percent_on_fold_3(lab):
    done = lab.command("train", "--fold", 3, "--threads", 8, "--json")
    assert done.fold["metrics"]["accuracy"] >= 0.97
    assert "Using" not in done.stderr  # it feeds all eight
    assert done.run.name.startswith("digits-")


def test_the_json_output(lab):
    answer = lab.train("--fold", 2, "--workers", 2, out="run").json
    (fold,), (trial,) = answer["folds"], answer["trials"]
    assert answer["run"] == "run"
    assert fold.items() >= {"trial": 1, "fold": 2, "status": "finished", "epochs": 2, "test_metrics": None}.items()
    assert fold["weights"] == "run/trial-1/fold-2/weights.safetensors"
    assert (
        trial.items()
        >= {"trial": 1, "settings": {}, "mean": fold["metrics"], "std": {"loss": None, "accuracy": None}}.items()
    )


def test_the_fingerprint_can_be_computed_from_the_files(lab):
    done = lab.train(settings={"model": part("models:normed")})
    arrays = {f"weights/{name}": value for name, value in done.weights.items()} | {
        "outputs": done.predictions["outputs"]
    }
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}\0{array.dtype}\0{','.join(map(str, array.shape))}\0".encode() + array.tobytes())
    assert digest.hexdigest() == done.fold["fingerprint"] == done.history[-1]["fingerprint"]


def no_workers():
    ForkServer.__init__ = lambda *_: os._exit(99)


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        (["--fold", 0], {}, "folds are numbered 1 to 3"),
        (["--fold", 6], {"split.folds": 5}, "folds are numbered 1 to 5"),
        (["--fold", "x"], {}, 'neither a whole number nor "all"'),
        (["--threads", 0], {}, "from 1 to 1024"),
        (["--threads", 10**9], {}, "from 1 to 1024"),
        (["--trial", 2], {}, "trials are numbered 1 to 1"),
        (["--no-such-flag"], {}, "No such option"),
        (["--out", "data.npz"], {}, "is a file"),
        (["--out", "."], {}, "its config.yaml would be lost"),
        ([], {"grid.seed": [1, 2]}, "Pick one with --trial"),
        ([], {"data.path": "missing.h5"}, "No such file"),
        ([], {"data.targets": "Y"}, 'It has: x, y. Did you mean "y"?'),
        ([], {"model": "missing.py:build"}, "does not exist"),
        ([], {"model": "no_such_package:build"}, "No module named"),
        ([], {"model": "broken.py:build"}, "broken.py:2 with NameError"),
        ([], {"model": part("models:plane")}, 'Did you mean "plain"?'),
        ([], {"model.args.hiden": [3]}, 'Did you mean "hidden"?'),
        ([], {"model": part("models:Failing")}, 'needs the argument "how"'),
        ([], {"model.name": "mlp", "model.args.hidden": [0]}, "positive whole numbers"),
        ([], {"model.name": "mlp", "model.args.activation": "rlu"}, 'Did you mean "relu"?'),
        ([], {"loss": {"name": "cross_entropy", "args": {"weight": [1, -1, 1]}}}, "0 or more"),
        ([], {"loss": {"name": "cross_entropy", "args": {"weight": [1, 2]}}}, "3 classes"),
        ([], {"loss": "binary_cross_entropy"}, "needs two classes"),
        ([], {"metrics": ["rmse"]}, "does not apply to classification"),
        ([], {"evaluation.monitor": "f1"}, "not among the metrics"),
        ([], {"metrics": [part("objectives:margins")], "evaluation.monitor": "margins/mean"}, "better: higher"),
        ([], {"train": {"batch_size": 500, "drop_last": True}}, "fewer than one batch"),
        (["--fold", "all"], {"early_stopping.regimes": [{"lr": 0.001}], "split.inner": 0}, "Set split.inner"),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(lab, arguments, settings, words):
    lab.write("broken.py", "import torch\nundefined_name\n")
    assert words in lab.refusal(*arguments, threads=2, settings=settings, hook=no_workers, out=None)
    assert not (lab.path / "runs").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": part("models:Named")}, "Set model.output"),
        ({"model": {"name": part("models:Named"), "output": "logit"}}, "with logits, extra"),
        ({"model": {"name": "torch.nn:Linear", "args": {"in_features": 6, "out_features": 1}}}, "binary_cross_entropy"),
        ({"model": "builtins:dict"}, "must give an nn.Module"),
        ({"model.frozen": ["*"]}, "no parameter to train"),
        ({"model.frozen": ["head"]}, "matches nothing"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_and_its_folder_can_be_used_again(lab, settings, words):
    assert words in lab.refusal(threads=2, settings=settings, out="run")
    assert lab.train(out="run").fold["status"] == "finished"


def test_a_mistake_found_in_the_data_names_the_configs_line(lab):
    lab.data(**blobs(), patient=np.arange(96) % 7)
    lab.write("config.yaml", "data: {path: data.npz, groups: patient}\nmodel: mlp\nsplit:\n  folds: 10\n")
    assert lab.refusal() == (
        'config.yaml:4: split.folds is 10, but "patient" has only 7 groups.\n'
        "Set split.folds to 7 or fewer, or group by another column."
    )


def test_help_and_config_errors_do_not_wait_for_torch(lab):
    for arguments, status in ((["--help"], 0), (["train", "--set", "train.epoch=1"], 2)):
        imports = lab.python("-X", "importtime", ROOT / "cli.py", *arguments, status=status).stderr
        assert " pydantic" in imports
        assert " torch" not in imports
        assert " numpy" not in imports


def test_a_terminal_gets_a_live_display_and_a_pipe_gets_plain_lines(lab):
    screen, terminal = pty.openpty()

    def on_terminal():
        os.environ.update(TERM="xterm", COLUMNS="120")
        os.dup2(terminal, 2)

    running = lab.start(*lab.arguments(settings={"train.epochs": 150}), hook=on_terminal)
    os.close(terminal)
    shown = []

    def watch():
        with pytest.raises(OSError, match="Input/output"):
            while True:
                shown.append(os.read(screen, 4096))

    reader = threading.Thread(target=watch)
    reader.start()
    done = running.wait()
    reader.join()
    for word in (b"epoch ", b"/150", b"%", b"batches/s", b"loss ", b"0:00:0", b"\x1b["):
        assert word in b"".join(shown)
    assert "\x1b" not in (done.run / "log.txt").read_text()
    piped = lab.train().stderr
    assert "fold 1 epoch 2:" in piped
    assert "\x1b" not in piped


def test_without_json_the_result_is_a_table(lab):
    lines = lab.command("sweep", "config.yaml").stdout.splitlines()
    assert lines[0].split() == ["fold", "epoch", "loss", "accuracy", "fingerprint"]
    assert lines[4].startswith("mean")
    summary = json.loads(next(lab.path.glob("runs/*/summary.json")).read_text())
    assert lines[-1] == f"Fingerprint: {summary['fingerprint']}"


def test_callbacks_hear_of_each_epoch_and_fold_and_change_nothing(lab):
    plain = lab.train(out=None)
    watched = lab.train(
        "--fresh", out=None, threads=2, settings={"callbacks": [part("pipelines:record"), "builtins:len"]}
    )
    assert watched.run.name == f"{plain.run.name}-2"
    assert watched.bits() == plain.bits()
    assert (lab.path / "events.txt").read_text().splitlines() == ["epoch 1 1", "epoch 1 2", "fold 1 2"]
    assert "A callback failed" in watched.stderr

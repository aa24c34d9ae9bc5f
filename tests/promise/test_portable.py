"""Portable runs on this machine, whose bits were stored on another. `make portable-check` tries other platforms."""

import json
import platform
import shutil

import pytest
import torch

import parallel_trainer
from tests.support.lab import ROOT, Spy, blobs, part
from tests.support.portable_cases import MODELS, STORED, arrays
from tests.support.slow import one_in, slow

PORTABLE = {"train.portable": True}
RECIPES = {
    "toolbox": {"train.batch_size": 256},
    "regimes": {},
    "chunks": {"train.epoch_size": 2, "train.batch_size": 32},
    "pose": {"train.batch_size": 32},
    "video": {"train.epoch_size": 3},
}


@pytest.mark.parametrize("name", one_in(3, MODELS))
def test_a_model_has_its_stored_fingerprint(lab, name):
    lab.data(**arrays())
    lab.config(MODELS[name])
    done = lab.train()
    assert (
        done.history[-1]["steps"] >= 100 and done.history[-1]["train"]["loss"] < done.history[0]["train"]["loss"] * 0.8
    )
    assert done.json["fingerprint"] == STORED[name]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_its_stored_fingerprint(lab, name):
    settings = {**PORTABLE, "train.epochs": 1, **RECIPES[name]}
    words = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    done = lab.command("train", ROOT / f"configs/{name}.yaml", "--threads", 1, "--json", *words)
    assert done.json["fingerprint"] == STORED[name]


def another_machine(patch):
    patch.setattr(platform, "machine", lambda: "aarch64")
    patch.setattr(torch, "__version__", "2.99.0")


def test_a_run_goes_on_is_reused_and_replays_on_another_machine(lab):
    lab.config(PORTABLE)
    whole, elsewhere = lab.train(out="whole"), Spy(another_machine)
    replayed = lab.command("replay", "whole", "--threads", 1, "--json", hook=elsewhere).json
    assert (replayed["fingerprint"], replayed["platform"]) == (whole.json["fingerprint"], [])
    assert "--gpus" in lab.command("replay", "whole", "--threads", 1, "--gpus", 0, status=2).stderr
    shutil.rmtree(lab.path / "whole")
    lab.train(out="begun", settings={"train.epochs": 1})
    ended = lab.train(out="begun", hook=elsewhere, settings={"train.math_threads": 3})
    assert "Resuming" in ended.stderr and ended.json["fingerprint"] == whole.json["fingerprint"]
    lab.train(out=None)
    assert lab.train(out=None, hook=elsewhere, settings={"metrics": ["f1"]}).fold["reused_from"]


def test_the_saved_models_give_their_recorded_outputs_and_the_report_says_how_to_replay(lab):
    lab.config(PORTABLE)
    done = lab.sweep()
    assert "Stacked: 3 of 3" in done.stderr
    assert (
        lab.command("test", done.run, "--json").json["folds"][0]["fingerprint"] == done.json["folds"][0]["fingerprint"]
    )
    assert lab.train().fold["fingerprint"] == done.json["folds"][0]["fingerprint"]
    assert "agrees with predict" in lab.command("export", done.run, "--output", "exported").stderr
    lab.command("report", done.run, "--output", "report.html")
    assert f"replay {done.run.name} --expect {done.json['fingerprint']}" in (lab.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": part("portable:Spectral")}, 'The layer "1" (Spectrum) calls _fft_r2c'),
        ({"optimizer": {"name": part("portable:Smoothed")}}, "Smoothed.step calls _fft_r2c"),
        ({"optimizer.constraint": part("portable:whiten")}, "whiten calls _linalg_svd"),
    ],
)
def test_an_operator_without_an_exact_form_is_refused_before_training(lab, settings, words):
    assert words in lab.refusal(settings={**PORTABLE, **settings, "train.strict": False}, out="refused")
    assert not (lab.path / "refused").exists()


def test_portable_mode_is_refused_where_it_cannot_hold(lab):
    assert "--gpus" in lab.refusal("--gpus", "0", settings=PORTABLE)
    assert "float32" in lab.refusal(settings={**PORTABLE, "train.precision": "bfloat16"})
    assert "lbfgs" in lab.refusal(settings={**PORTABLE, "optimizer": {"name": "cg"}})
    assert "cannot vary" in lab.refusal(command="sweep", settings={"grid.train.portable": [False, True]})


def test_an_estimator_is_portable_and_leaves_the_callers_torch_as_it_was():
    x, y = arrays()["x"][:, 0, 0], arrays()["y"]
    fitted = parallel_trainer.TrainerClassifier("table", epochs=2, settings=PORTABLE | {"split.bag": 2}).fit(x, y)
    assert fitted.predict_proba(x)[0, 0].hex() == STORED["table"]
    assert torch.fft.rfft(torch.ones(2)).tolist() == [2, 0]


@slow
def test_the_api_trains_portably_in_its_own_process_and_in_another(tmp_path):
    config = {"train": {"epochs": 1, "batch_size": 16, "shard_size": 4, "portable": True}}
    given = {"model": "mlp", "data": tuple(blobs().values()), "progress": False}
    here = parallel_trainer.train(config, out=tmp_path / "here", debug=True, **given)
    assert torch.backends.mkldnn.enabled
    assert parallel_trainer.train(config, out=tmp_path / "there", threads=2, **given).fingerprint == here.fingerprint
    assert parallel_trainer.verify(config, threads=[1, 2], **given).ok


@slow
def test_the_real_command_ends_cleanly_and_ignores_compilation(lab):
    lab.write("compiled.py", "import torch\n\ndef model():\n    return torch.compile(torch.nn.Linear(6, 3))\n")
    lab.write("plain.py", "import torch\n\ndef model():\n    return torch.nn.Linear(6, 3)\n")
    lab.config(PORTABLE)
    done = lab.python(ROOT / "cli.py", *lab.arguments(settings={"model": "compiled.py:model"}))
    assert "Traceback" not in done.stderr
    assert done.json["fingerprint"] == lab.train(settings={"model": "plain.py:model"}).json["fingerprint"]

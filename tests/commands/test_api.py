"""The Python API, from callers that are awkward on purpose."""

import json
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.model_selection import GroupShuffleSplit

import parallel_trainer as pt
from tests.support.lab import BASE, ROOT, blobs, read_h5, wait_for
from tests.support.parts import models
from tests.support.slow import slow

X, Y = blobs().values()
SETTINGS = {key: value for key, value in BASE.items() if key not in ("data", "model")}

SCRIPT = f"""
import json, random, sys
import numpy as np, torch
import parallel_trainer as pt

print("started", file=sys.stderr)
torch.set_num_threads(4)
torch.randn(500, 500) @ torch.randn(500, 500)
WIDTH = int(sys.argv[1])

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(6, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 3))

def state():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(), torch.get_num_threads()

before, data = state(), np.load("data.npz")
result = pt.train({SETTINGS!r}, model=Net, data=(data["x"], data["y"]), threads=2)
assert state() == before
print(json.dumps(result.to_dict()))
"""


@slow
def test_a_class_from_a_script_without_a_guard_or_from_dash_c(lab):
    expected = lab.train(settings={"model": "tests.support.parts.models:plain"}).fold["fingerprint"]
    lab.write("script.py", SCRIPT)
    first = lab.python("script.py", 5)
    assert first.fold["fingerprint"] == expected
    assert first.stderr.count("started") == 1
    again = lab.python("-c", "\n\n" + SCRIPT, 5)
    assert again.run == first.run
    assert "already finished" in again.stderr
    edited = lab.python("-c", SCRIPT, 4)
    assert edited.run != first.run
    assert "the object given as model changed" in edited.stderr


def test_from_arrays_and_a_splitter_to_predictions_and_a_report(lab, forked_api):
    events, groups, splitter = [], np.arange(96) // 8, GroupShuffleSplit(2, random_state=0)
    config = {
        **SETTINGS,
        "split": {},
        "metrics": ["accuracy", lambda outputs, targets: len(outputs)],
        "grid": {"optimizer.lr": np.array([0.01, 0.02])},
    }
    result = pt.sweep(
        config,
        model=models.plain,
        data=(torch.tensor(X), Y + 1),
        groups=groups,
        splitter=splitter,
        callbacks=[events.append],
        progress=False,
    )
    assert result.ok
    for fold, (_, held_out) in zip(result.folds, splitter.split(X, Y, groups), strict=False):
        assert read_h5(fold.predictions)["rows"].tolist() == held_out.tolist()
        assert fold.metrics["lambda"] == len(held_out)
    table = result.table()
    assert table["optimizer.lr"].tolist() == [0.01, 0.01, 0.02, 0.02]
    assert table["accuracy"].tolist() == [fold.metrics["accuracy"] for fold in result.folds]
    assert sorted(event.kind for event in events) == ["epoch"] * 8 + ["fold"] * 4

    rows = read_h5(result.folds[2].predictions)["rows"]
    predicted = pt.predict(result, X[rows], trial=2, fold=1)
    assert np.mean(predicted.predictions == Y[rows] + 1) == result.folds[2].metrics["accuracy"]
    assert pt.compare(result, trials=(1, 2)).folds == [1, 2]
    assert "Python objects" in pt.report(result).read_text()
    assert (pt.export(result, "exported", trial=1) / "code/tests/support/parts/models.py").exists()


def test_a_dataset_and_a_model_instance_are_left_unchanged_even_under_debug(lab, forked_api):
    dataset, model = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), models.normed()
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    state = torch.get_rng_state().tolist(), random.getstate()
    results = [
        pt.train(SETTINGS, model=model, data=dataset, threads=3, out=f"debug-{debug}", debug=debug)
        for debug in (False, True)
    ]
    assert results[0].fingerprint == results[1].fingerprint
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert (torch.get_rng_state().tolist(), random.getstate()) == state
    assert "Python object" in lab.command("test", results[0].run, status=2).stderr
    assert pt.test(results[0], set={"model": model, "data": dataset}).fingerprint == results[0].fingerprint


def test_errors_are_raised_with_their_cause(lab, forked_api):
    with pytest.raises(pt.InputError, match='Did you mean "epochs"'):
        pt.train("config.yaml", set={"train.epoch": 1})
    with pytest.raises(TypeError, match="epochs"):
        pt.train("config.yaml", epochs=1)
    with pytest.raises(pt.InputError, match="numbered 1 to 3"):
        pt.train("config.yaml", fold=4)
    with pytest.raises(pt.TrainingError, match="ZeroDivisionError"):
        pt.train("config.yaml", model=lambda: 1 / 0)


def test_ctrl_c_in_the_caller_saves_the_run(lab):
    script = "import parallel_trainer as pt; pt.train('config.yaml', set={'train.epochs': 10**6}, threads=2, out='run')"
    # A shell's background job inherits a SIGINT that is ignored.
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {script}"
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=lab.path, env={"PYTHONPATH": str(ROOT)}, stderr=subprocess.PIPE
    ) as caller:
        wait_for((lab.path / "run/trial-1/fold-1/history.jsonl").exists)
        caller.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in caller.stderr.read()  # which ends when every process has gone
    assert (lab.path / "run/trial-1/fold-1/checkpoint.safetensors").exists()


def test_an_optimizer_class_is_needed_for_training_only(lab, forked_api):
    class Own(torch.optim.RMSprop):
        pass

    result = pt.train(SETTINGS | {"optimizer": Own}, model="mlp", data=(X, Y), progress=False)
    assert len(pt.predict(result, X).predictions) == len(X)


def test_the_public_names(lab):
    script = "import json, sys, parallel_trainer as pt; "
    script += "[getattr(pt, n) for n in pt.__all__ if n not in pt._LAYERS + pt._ESTIMATORS]"
    script += "; print(json.dumps('torch' in sys.modules))"
    assert json.loads(lab.python("-c", script).stdout) is False

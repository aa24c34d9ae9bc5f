"""All of the user's code that runs belongs to the experiment, as the very bytes that ran."""

import importlib
import json
import os
import py_compile
import sys
from importlib.machinery import SourceFileLoader

import pytest

from parallel_trainer.support import user_code
from tests.support.slow import slow

FUTURE = 2**32

NET = """
from torch import nn

class Net(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def forward(self, x):
        if self.epoch < {first_epoch}:
            return super().forward(x)
        import helper
        return super().forward(x) * helper.SCALE
"""
LIBRARY = """
import importlib.util, os, sys, tempfile

def load(path):
    spec = importlib.util.spec_from_file_location("loaded", path)
    spec.loader.exec_module(module := sys.modules.setdefault(path, importlib.util.module_from_spec(spec)))
    return module

def generate():
    with tempfile.NamedTemporaryFile("w", suffix=".py", dir=".", delete=False) as file:
        file.write("OUTPUTS = 3")
    os.utime(file.name, (0, 0))  # as on a file server whose clock is behind
    return load(file.name)
"""
GENERATING = """
import sys
from torch import nn
sys.path.append({packages!r})
import library

INPUTS = library.generate().OUTPUTS + library.load({helper!r}).MORE
def net(): return nn.Linear(INPUTS, library.generate().OUTPUTS)
"""
NOTEBOOK = """
import numpy as np, parallel_trainer as pt
from torch import nn

def define(scale):
    forward = f"def forward(self, x): return super().forward(x) * {scale}"
    exec(f"class Net(nn.Linear):\\n def __init__(self): super().__init__(6, 3)\\n {forward}", globals())
    return Net

run = pt.train("config.yaml", model=define(1), threads=1).run
for scale in (1, 2):
    print(len(pt.predict(run, "data.npz", fold=1, set={"model": define(scale)}).warnings))
"""


@pytest.mark.parametrize("first_epoch", [1, 2])
def test_a_helper_that_is_imported_in_a_function_counts(lab, first_epoch):
    lab.write("net.py", NET.format(first_epoch=first_epoch))
    lab.write("helper.py", "SCALE = 1\n")
    lab.config({"model": "net.py:Net"})
    first = lab.train(out=None, threads=2)
    assert (first.run / "code/helper.py").read_text() == "SCALE = 1\n"
    assert "already finished" in lab.train(out=None).stderr

    lab.write("helper.py", "SCALE = 2\n")
    second = lab.train(out=None)
    assert second.run != first.run and second.fold["fingerprint"] != first.fold["fingerprint"]
    assert "helper.py changed" in lab.refusal("--fold", 2, out=first.run)

    (lab.path / "helper.py").unlink()
    lab.command("replay", first.run)
    assert "agrees with predict" in lab.command("export", first.run, "--output", "exported").stderr


def test_a_module_that_a_package_generates_is_not_the_users_but_one_that_it_loads_is(lab, monkeypatch):
    monkeypatch.setattr(SourceFileLoader, "get_code", user_code._get_code)  # as an earlier experiment may leave it
    (packages := lab.path / "site-packages").mkdir()
    lab.write("site-packages/library.py", LIBRARY)
    lab.write("helper.py", "MORE = 3\n")
    os.utime(lab.path / "helper.py", (FUTURE, FUTURE))
    lab.write("net.py", GENERATING.format(packages=str(packages), helper=str(lab.path / "helper.py")))
    lab.config({"model": "net.py:net"})
    copies = list((lab.train(out=None, threads=2).run / "code").iterdir())
    assert len(copies) == 2 and "MORE = 3\n" in [path.read_text() for path in copies]
    assert "already finished" in lab.train(out=None).stderr


@pytest.fixture
def value_of_helper(tmp_path, monkeypatch):
    """Imports helper.py as a new command would, where Python has cached the bytecode of `VALUE = 1`."""

    def value():
        with user_code.tracking():
            return importlib.import_module("helper").VALUE

    (tmp_path / "helper.py").write_text("VALUE = 1")
    py_compile.compile(tmp_path / "helper.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    return value


def test_an_edit_that_keeps_the_time_and_the_size_is_run(tmp_path, value_of_helper):
    helper, (cache,) = tmp_path / "helper.py", tmp_path.glob("__pycache__/*")
    written = helper.stat().st_mtime_ns
    for value in (2, 3):
        helper.write_text(f"VALUE = {value}")
        os.utime(helper, ns=(written, written))
        os.utime(cache, (FUTURE, FUTURE))
        assert value_of_helper() == value


def test_a_file_that_is_only_touched_is_not_compiled_again(tmp_path, value_of_helper, monkeypatch):
    assert value_of_helper() == 1
    os.utime(tmp_path / "helper.py", (FUTURE, FUTURE))
    monkeypatch.setattr(SourceFileLoader, "source_to_code", None)
    assert value_of_helper() == 1


def test_a_file_that_is_saved_just_after_its_import_is_recorded_as_it_ran(lab):
    edit = "import pathlib\npathlib.Path(__file__).write_text('broken')\n"
    lab.write("net.py", source := f"from torch import nn\ndef net(): return nn.Linear(6, 3)\n{edit}")
    lab.config({"model": "net.py:net"})
    assert (lab.train().run / "code/net.py").read_text() == source


@slow
def test_a_class_that_was_edited_is_noticed_when_it_is_passed_again(lab):
    lab.write("notebook.py", NOTEBOOK)
    assert lab.python("notebook.py").stdout.split() == ["0", "1"]


def test_a_new_version_of_a_package_that_the_code_imports_is_another_platform(lab):
    lab.write("net.py", "import psutil\nfrom torch import nn\ndef net(): return nn.Linear(6, 3)\n")
    lab.config({"model": "net.py:net"})
    record = json.loads((path := lab.train(out="run").run / "run.json").read_text())
    record["packages"]["psutil"] = "0.1"
    path.write_text(json.dumps(record))
    assert all("psutil: 0.1" in lab.refusal("--fold", fold, out="run") for fold in (1, 2))
    predict = "predict", "run", "data.npz", "--output", "p.csv"
    assert "psutil: 0.1" in lab.command(*predict, status=2).stderr
    assert "psutil: 0.1" in lab.command(*predict, "--accept-platform", "--json").json["warnings"][0]
    assert not lab.train("--reuse", "run").fold["reused_from"]
    lab.train("--fold", 2, "--accept-platform", out="run")
    assert "psutil: 0.1" in json.loads(path.read_text())["platform_changes"][0]["changes"][0]
    lab.train("--fold", 3, out="run")

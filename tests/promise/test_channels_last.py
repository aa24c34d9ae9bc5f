"""The automatic choice of the memory format, and the guard against oneDNN's fault in that format."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

from parallel_trainer.training.model import onednn_guard
from tests.support.lab import ROOT, blobs, forked
from tests.support.slow import one_in, slow

NARROW_RESNET = {"name": "resnet", "args": {"channels": [4, 8]}}

STRIDED = """
import os, time, torch
def net(width):
    time.sleep(float(os.environ.get("BUSY", 0)))
    if os.environ.get("CRASH"):
        os.kill(os.getpid(), 9)
    layers = torch.nn.Conv2d(2, width, 3, padding=1), torch.nn.Conv2d(width, 8, 1, stride=2), torch.nn.Flatten()
    return torch.nn.Sequential(*layers, torch.nn.LazyLinear(3))
"""


def recorded(done):
    return json.loads((done.run / "trial-1/config.json").read_text())["train"]["channels_last"]


@pytest.mark.parametrize("flatten", ["reshape", "view"])
def test_the_choice_is_recorded_and_is_safe_for_a_model_that_calls_view(lab, flatten):
    lab.data(**blobs(96, (2, 6, 6)))
    lab.write(
        "net.py",
        "import torch\n"
        "class Net(torch.nn.Conv2d):\n"
        f"    def forward(self, x): return super().forward(x).{flatten}(len(x), 3, -1).{flatten}(len(x), -1)[:, ::16]\n"
        "def build(): return Net(2, 3, 3)\n",
    )
    lab.config({"model": "net.py:build", "train.precision": "float64"})
    done, plain = lab.train(threads=2), lab.train(settings={"train.channels_last": False})
    assert recorded(done) == (flatten == "reshape")
    np.testing.assert_allclose(done.weights["weight"], plain.weights["weight"], atol=1e-10)


@pytest.mark.parametrize(
    ("settings", "side", "channels_last"),
    [
        ({"model": NARROW_RESNET}, 6, False),
        ({"model": {"name": "resnet", "args": {"channels": [16, 8]}}}, 6, True),
        ({"model": {"name": "net.py:net", "args": {"width": 4}}}, 6, False),
        ({"model": {"name": "net.py:net", "args": {"width": 15}}}, 6, False),
        ({"model": {"name": "net.py:net", "args": {"width": 16}}}, 6, True),
        ({"model": {"name": "net.py:net", "args": {"width": 4}}}, 7, False),
        ({"model": NARROW_RESNET, "train.precision": "float64"}, 6, True),
    ],
)
def test_only_a_model_whose_layers_could_meet_the_fault_stays_channels_first(lab, settings, side, channels_last):
    lab.data(**blobs(96, (2, side, side)))
    lab.write("net.py", STRIDED)
    lab.config({"train.epochs": 1, **settings})
    assert recorded(lab.train()) == channels_last


@pytest.mark.parametrize("settings", one_in(2, [{"train.channels_last": True}, {"data.channels": "last"}]))
@slow
def test_a_model_that_is_channels_last_all_the_same_trains_to_the_right_weights(lab, settings):
    data = blobs(192, (3, 8, 8))
    lab.data(**data)
    lab.config({"model": NARROW_RESNET, "train": {"epochs": 1, "batch_size": 32}, "optimizer": {"name": "sgd"}})
    expected = lab.train().weights
    if "data.channels" in settings:
        lab.data(x=data["x"].transpose(0, 2, 3, 1), y=data["y"])
    arguments = lab.arguments(settings=settings)
    done = lab.python(ROOT / "cli.py", *arguments, environment={"ONEDNN_MAX_CPU_ISA": "AVX2"})
    for name, value in done.weights.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "diverted"),
    [
        (nn.Conv2d(4, 8, 1, stride=2), True),
        (nn.Conv2d(4, 8, 1, stride=(2, 1), bias=False), True),
        (nn.ConvTranspose2d(4, 2, 1, stride=2, output_padding=1), True),
        (nn.ConvTranspose2d(4, 16, 1, stride=2, output_padding=1), False),
        (nn.Conv2d(4, 8, 1), False),
        (nn.Conv2d(4, 8, 3, stride=2, padding=1), False),
        (nn.Conv2d(4, 8, 1, stride=2, groups=2), False),
        (nn.Conv2d(4, 8, 1, stride=2).requires_grad_(False), False),
    ],
)
def test_the_guard_diverts_the_faulty_calls_alone_and_keeps_their_gradients(layer, diverted):
    guard, exact = onednn_guard.install(), copy.deepcopy(layer).double()
    x = torch.randn(32, 8, 8, 4, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2).requires_grad_()
    before, wanted = guard.diverted_calls, [[p for p in one.parameters() if p.requires_grad] for one in (layer, exact)]
    found = torch.autograd.grad(layer(x).square().mean(), [x, *wanted[0]])
    assert guard.diverted_calls - before == diverted
    expected = torch.autograd.grad(exact(x.double()).square().mean(), [x, *wanted[1]])
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("fault", "message"), [("BUSY", "raise workers.timeout_seconds"), ("CRASH", "The last was killed by SIGKILL")]
)
def test_a_probe_that_is_slow_or_lost_is_an_error_and_no_answer(lab, monkeypatch, fault, message):
    lab.data(**blobs(96, (2, 6, 6)))
    lab.write("net.py", STRIDED)
    lab.config(
        {
            "model": {"name": "net.py:net", "args": {"width": 16}},
            "workers.timeout_seconds": 1 if fault == "BUSY" else 60,
        }
    )
    monkeypatch.setenv(fault, "30")
    assert message in lab.train(out="run", status=1, hook=forked).json["error"]
    assert not (lab.path / "run").exists()

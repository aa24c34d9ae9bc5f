"""The automatic choice of the memory format, and the guard against oneDNN's fault in that format."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

from parallel_trainer.training.model import onednn_guard
from tests.support.lab import ROOT, blobs

NARROW_RESNET = {"name": "resnet", "args": {"channels": [4, 8]}}

STRIDED = """
import torch
class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.head = torch.nn.Conv2d(2, width, 3, padding=1), torch.nn.LazyLinear(3)
        self.kernel = torch.nn.Parameter(torch.randn(8, width, 1, 1) / width)
    def forward(self, x):
        return self.head(torch.nn.functional.conv2d(self.first(x), self.kernel, stride=2).flatten(1))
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
        ({"model": {"name": "net.py:Net", "args": {"width": 4}}}, 6, False),
        ({"model": {"name": "net.py:Net", "args": {"width": 15}}}, 6, False),
        ({"model": {"name": "net.py:Net", "args": {"width": 16}}}, 6, True),
        ({"model": {"name": "net.py:Net", "args": {"width": 4}}}, 7, True),
        ({"model": NARROW_RESNET, "train.precision": "float64"}, 6, True),
    ],
)
def test_only_a_model_that_would_meet_the_fault_stays_channels_first(lab, settings, side, channels_last):
    lab.data(**blobs(96, (2, side, side)))
    lab.write("net.py", STRIDED)
    lab.config({"train.epochs": 1, **settings})
    assert recorded(lab.train()) == channels_last


@pytest.mark.parametrize("settings", [{"train.channels_last": True}, {"data.channels": "last"}])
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


def test_a_folder_that_was_begun_channels_last_goes_on_with_a_warning(lab):
    lab.data(**blobs(96, (2, 6, 6)))
    lab.config({"model": NARROW_RESNET, "train.epochs": 1})
    lab.train(out="run", settings={"train.channels_last": True})
    lab.as_released("run")
    continued = lab.train("--epochs", 2, out="run")
    assert "oneDNN" in continued.stderr
    assert continued.bits() == lab.train("--epochs", 2, settings={"train.channels_last": True}).bits()

"""The promise on real GPUs. `make gpu-check` runs these. This process must not use CUDA itself, since it forks."""

import json
import signal

import numpy as np
import pytest
import torch

from parallel_trainer.training.shard import device_feed
from tests.support.lab import blobs, part, signal_after
from tests.support.ranks import agreed, in_shard, on_ranks

GPUS = torch.cuda.device_count()  # asks the driver's management library, which leaves a fork possible
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]

ALL = ("--gpus", "all")
TRAIN = {"epochs": 13, "batch_size": 16, "shard_size": 4}  # 104 steps on 128 rows
MODELS = {"cnn": (1, 6, 6), "Lstm": (5, 6), "Transformer": (5, 6)}


def use(lab, model, **settings):
    lab.data(**blobs(192, MODELS[model]))
    lab.config({"model": part(f"models:{model}"), "train": TRAIN, **settings})


@pytest.mark.parametrize("model", MODELS)
def test_any_number_of_workers_a_lost_one_and_a_resume_give_the_same_bits(lab, model):
    use(lab, model)
    reference = lab.train("--gpus", "0")
    assert reference.fold["fingerprint"] != reference.fold["initial_fingerprint"]
    assert "gpu" in json.loads((reference.run / "run.json").read_text())["platform"]
    assert lab.train(*ALL, threads=4).bits() == reference.bits()
    killed = lab.train(*ALL, threads=2, hook=in_shard(150, signal.SIGKILL))
    assert "SIGKILL" in killed.stderr
    assert killed.bits() == reference.bits()
    lab.train(*ALL, threads=2, out="run", hook=signal_after(50), status=130)
    assert lab.train("--gpus", "0", out="run").bits() == reference.bits()


def test_a_gpu_agrees_with_the_cpu_to_rounding(lab):
    lab.config({"model": part("models:normed"), "train.precision": "float64"})
    on_gpu, on_cpu = lab.train(*ALL, threads=2).weights, lab.train().weights
    for name, expected in on_cpu.items():
        np.testing.assert_allclose(on_gpu[name], expected, rtol=1e-5, atol=1e-7)


def test_bfloat16_and_rows_from_pinned_memory(lab):
    use(lab, "cnn", **{"train.precision": "bfloat16", "train.epochs": 2})
    pinned = lab.train(*ALL, threads=2, hook=lambda: setattr(device_feed, "RESIDENT_BYTES", 0))
    assert pinned.bits() == lab.train("--gpus", "0").bits()


def test_a_sweep_gives_each_fold_its_own_bits(lab):
    assert lab.sweep(*ALL, threads=2).bits() == lab.sweep("--gpus", "0").bits()


@pytest.mark.skipif(GPUS < 2, reason="NCCL needs a GPU for each rank")
def test_ranks_on_nccl_give_the_bits_of_one_gpu(lab):
    use(lab, "cnn")
    assert agreed(on_ranks(lab, min(GPUS, 3), *ALL)).bits() == lab.train("--gpus", "0").bits()


@pytest.mark.parametrize(
    ("outputs", "status", "words"),
    [
        ("x.new_empty(2**40)", 1, "train.shard_size"),
        ("torch.nn.functional.adaptive_max_pool2d(super().forward(x)[:, None, None], (1, 3))[:, 0, 0]", 2, "max_pool"),
    ],
)
def test_a_failure_names_its_cure_in_the_first_round(lab, outputs, status, words):
    lab.write("net.py", f"import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x): return {outputs}\n")
    lab.config({"model": {"name": "net.py:Net", "args": {"in_features": 6, "out_features": 3}}})
    done = lab.train("--gpus", "0", status=status)
    assert words in done.stderr
    assert "epoch 1, batch 1" in done.stderr

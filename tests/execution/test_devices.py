"""The path that GPUs take, with CPUs standing in for them. tests/execution/test_gpu.py needs real ones."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from parallel_trainer.config.loading import check_config, read_config
from parallel_trainer.data.splitting.folds import FoldId
from parallel_trainer.engine import devices
from parallel_trainer.errors import InputError
from parallel_trainer.execution import resources
from parallel_trainer.experiment.prepare import prepare
from parallel_trainer.interface.requests import checked_gpus
from parallel_trainer.training.shard import device_feed
from parallel_trainer.training.shard.reader import Reader
from tests.support.cases import CASES
from tests.support.lab import blobs, part, signal_after
from tests.support.ranks import agreed, in_shard, on_ranks


def stand_ins():
    """Give `--gpus` devices that torch tells apart, and note in a file where each process builds its model."""

    def use(device):
        with Path("devices.txt").open("a") as file:
            file.write(f"{device.index}\n")

    resources.choose_gpus = lambda numbers: devices.Gpus([f"cpu:{number}" for number in numbers], {"gpu": "stand-in"})
    devices.use_deterministic_gpu = use


def placed(lab):
    path = lab.path / "devices.txt"
    numbers = sorted(map(int, path.read_text().split()))
    path.unlink()
    return numbers


@pytest.mark.parametrize("case", ["built-in cnn, normalised", "buffers and set_epoch", "named losses"])
def test_weights_on_any_number_of_devices_give_the_same_bits(lab, case):
    data, settings = CASES[case]
    lab.data(**data or blobs())
    lab.config(settings)
    expected = lab.train().bits()
    assert lab.train("--gpus", "3", hook=stand_ins).bits() == expected
    assert placed(lab) == [3]
    assert lab.train("--gpus", "0,1", threads=3, hook=stand_ins).bits() == expected
    assert placed(lab) == [0, 0, 0, 1]  # the coordinator, and its workers in turn


def test_a_lost_worker_a_stop_and_ranks_change_nothing_on_devices(lab):
    def killing():
        stand_ins()
        in_shard(5, signal.SIGKILL)()

    def stopping():
        stand_ins()
        signal_after(3)()

    lab.config({"model": part("models:normed")})
    expected = lab.train().bits()
    killed = lab.train("--gpus", "0-1", threads=2, hook=killing)
    assert "SIGKILL" in killed.stderr
    assert killed.bits() == expected
    lab.train("--gpus", "0-1", threads=2, out="run", hook=stopping, status=130)
    assert "gpu: stand-in" in lab.refusal(out="run")
    assert lab.train("--gpus", "1", out="run", hook=stand_ins).bits() == expected
    assert agreed(on_ranks(lab, 2, "--gpus", "0,1", hooks={0: stand_ins, 1: stand_ins})).bits() == expected
    assert "one for each" in agreed(on_ranks(lab, 2, "--gpus", "0", hooks={0: stand_ins, 1: stand_ins}), 2).stderr


def test_a_sweep_spreads_its_folds_with_a_worker_on_each_device(lab):
    done = lab.command("sweep", "config.yaml", "--json", "--gpus", "4-6", hook=stand_ins)
    assert set(placed(lab)) == {4, 5, 6}
    assert done.bits() == lab.sweep().bits()


@pytest.mark.parametrize("resident_bytes", [0, 2**20])
def test_rows_reach_a_device_unchanged_by_either_way(lab, monkeypatch, resident_bytes):
    monkeypatch.setattr(device_feed, "RESIDENT_BYTES", resident_bytes)
    monkeypatch.setattr(device_feed, "_BLOCK_ROWS", 40)
    lab.data(**blobs(), lengths=np.arange(96))
    lab.config({"data.inputs": ["x", "lengths"], "data.normalize": "standard", "model": part("models:Named")})
    fold = prepare(check_config(read_config(lab.path / "config.yaml"), {}), {}, print).fold(1, FoldId(1))
    shard, readers = next(fold.rounds(1))[0][1], [Reader(fold, torch.device(name)) for name in ("cpu", "cpu:1", "meta")]
    expected, fed, elsewhere = (reader.read(shard, 0) for reader in readers)
    assert readers[1]._feeder.holds_rows == bool(resident_bytes)
    torch.testing.assert_close(fed, expected, rtol=0, atol=0)
    assert all(tensor.is_meta for tensor in (*elsewhere[0], elsewhere[1]))


def test_a_gpu_is_held_to_deterministic_kernels(lab):
    def hook():
        torch.cuda.set_device = torch.cuda.init = lambda *device: None
        torch.use_deterministic_algorithms = torch._C._set_deterministic_algorithms  # without seconds of imports
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
        devices.use_deterministic_gpu(torch.device("cuda:0"))
        flags = torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32
        assert (torch.are_deterministic_algorithms_enabled(), *flags) == (True, False, False)

    lab.command("--version", hook=hook)


def test_gpus_are_chosen_among_those_of_one_model(monkeypatch):
    monkeypatch.setattr(devices, "visible_gpus", lambda: (["A100", "A100", "T4"], {"cuda": "12.8"}))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6,7")
    gpus = devices.choose_gpus(checked_gpus("0-1"))
    assert gpus.platform == {"gpu": "A100", "cuda": "12.8"}
    assert (gpus.workers(None), gpus.for_workers(3)) == (2, ["cuda:0", "cuda:1", "cuda:0"])
    refusals = {"all": "mixes models", "3": 'VISIBLE_DEVICES="5,6,7"', "0,0": "twice", "-1": "0,1 or 0-3", "": "0-3"}
    for text, words in refusals.items():
        with pytest.raises(InputError, match=words):
            devices.choose_gpus(checked_gpus(text))


@pytest.mark.parametrize(("version", "words"), [(None, "built without it"), ("12.8", "CUDA cannot start")])
def test_without_cuda_nothing_falls_back_to_the_cpu(lab, version, words):
    def hook():
        os.environ["CUDA_VISIBLE_DEVICES"], torch.version.cuda = "", version

    assert words in lab.refusal("--gpus", "all", out="run", hook=hook)
    assert not (lab.path / "run").exists()


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2 GiB. More')", 1, "train.shard_size"),
        (
            "torch._C._set_deterministic_algorithms(True); x.clone().put_(torch.tensor([0]), x[0, :1])",
            2,
            "put_ has no deterministic kernel",
        ),
    ],
)
def test_a_failure_on_a_device_names_its_cure(lab, line, status, words):
    lab.write("net.py", f"import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n        {line}\n")
    lab.config({"model": {"name": "net.py:Net", "args": {"in_features": 6, "out_features": 3}}})
    for threads in (1, 2):
        done = lab.train(threads=threads, status=status)
        assert words in done.stderr
        assert "epoch 1, batch 1" in done.stderr

"""The promise on real GPUs. `make gpu-check` runs these. This process must not use CUDA itself, since it forks."""

import faulthandler
import itertools
import json
import os
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch

from parallel_trainer.engine import devices
from parallel_trainer.engine.cuda import determinism
from parallel_trainer.engine.distributed.transport import Ranks
from parallel_trainer.support import private_api
from parallel_trainer.training.passes import reader as device_feed
from tests.support.cases import use_case
from tests.support.gpu_cases import GPU_CASES
from tests.support.kernels import kernel_results
from tests.support.lab import ROOT, after_steps, blobs, part, read_h5, signal_after
from tests.support.ranks import agreed, in_shard, on_ranks

GPUS = torch.cuda.device_count()  # asks the driver's management library, which leaves a fork possible
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]

ALL, FIRST = ("--gpus", "all"), ("--gpus", "0")
TRAIN = {"epochs": 13, "batch_size": 16, "shard_size": 4}  # 104 steps on 128 rows
MODELS = {"cnn": (1, 6, 6), "Lstm": (5, 6), "Transformer": (5, 6)}


def use(lab, model, **settings):
    lab.data(**blobs(192, MODELS[model]))
    lab.config({"model": part(f"models:{model}"), "train": TRAIN, **settings})


@pytest.mark.parametrize("model", MODELS)
def test_any_number_of_workers_a_lost_one_and_a_resume_give_the_same_bits(lab, model):
    use(lab, model)
    reference = lab.train(*FIRST)
    assert reference.fold["fingerprint"] != reference.fold["initial_fingerprint"]
    assert "gpu" in json.loads((reference.run / "run.json").read_text())["platform"]
    assert lab.train(*ALL, threads=4).bits() == reference.bits()
    killed = lab.train(*ALL, threads=2, hook=in_shard(150, signal.SIGKILL))
    assert "SIGKILL" in killed.stderr
    assert killed.bits() == reference.bits()
    lab.train(*ALL, threads=2, out="run", hook=signal_after(50), status=130)
    assert lab.train(*FIRST, out="run").bits() == reference.bits()


@pytest.mark.parametrize("case", ["built-in resnet", "cross-entropy on masks", "shards without a valid target"])
def test_a_gpu_agrees_with_the_cpu_to_rounding(lab, case):
    use_case(lab, case, **{"train.precision": "float64", "optimizer": {"name": "sgd", "lr": 0.1, "clip_norm": 0.5}})
    on_gpu, on_cpu = lab.train(*ALL, threads=2).weights, lab.train().weights
    for name, expected in on_cpu.items():
        np.testing.assert_allclose(on_gpu[name], expected, rtol=1e-7, atol=1e-9)


def test_our_kernels_equal_the_cpus(lab):
    def compare():
        determinism.use_deterministic_gpu(torch.device("cuda:0"))
        torch.testing.assert_close(
            kernel_results("cuda"), kernel_results("cpu"), rtol=1e-10, atol=1e-10, equal_nan=True
        )

    lab.command("--version", hook=compare)


@pytest.mark.parametrize("case", ["class weights", "row weights", "sgd, clipped", "built-in resnet"])
def test_no_shard_and_no_step_waits_for_the_gpu(lab, case):
    """torch's check passes over the one wait of a round, which is for the whole device."""
    use_case(lab, case)
    checks = after_steps(1, lambda: torch.cuda.set_sync_debug_mode("error"))
    ends = after_steps(4, lambda: torch.cuda.set_sync_debug_mode("default"))
    lab.train(*FIRST, hook=lambda: (checks(), ends()))


def test_bfloat16_and_rows_from_pinned_memory(lab):
    use(lab, "cnn", **{"train.precision": "bfloat16", "train.epochs": 2})
    pinned = lab.train(*ALL, threads=2, hook=lambda: setattr(device_feed, "RESIDENT_BYTES", 0))
    assert pinned.bits() == lab.train(*FIRST).bits()


def test_a_sweep_gives_each_fold_its_own_bits(lab):
    assert lab.sweep(*ALL, threads=2).bits() == lab.sweep(*FIRST).bits()


def test_saved_models_give_their_bits_again(lab):
    use(lab, "cnn", **{"train.epochs": 2})
    trained = lab.train(*FIRST)
    for command in ("test", "replay"):
        lab.command(command, trained.run, *ALL, "--threads", 2, "--fold", 1)
    assert lab.command("test", trained.run, *ALL, "--json").fold["fingerprint"] == trained.fold["fingerprint"]
    for name, flags in {"gpu.h5": ALL, "cpu.h5": ()}.items():
        lab.command("predict", trained.run, "data.npz", "--output", name, "--threads", 2, *flags)
    on_gpu, on_cpu = (read_h5(lab.path / name)["probabilities"] for name in ("gpu.h5", "cpu.h5"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=2e-3)  # convolutions round to TF32


def test_verify_passes(lab):
    use(lab, "cnn", **{"train.epochs": 2})
    lab.command("verify", "config.yaml", *ALL)


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_on_nccl_give_the_bits_of_one_gpu(lab, count):
    use(lab, "cnn", **{"train.epochs": 2})
    ranks = on_ranks(lab, count, *ALL, one_machine=count <= GPUS)
    assert agreed(ranks).bits() == lab.train(*FIRST).bits()


def test_rank_0_saves_when_nccl_loses_a_rank(lab):
    def dying_before_its_gradients():
        send = Ranks.send_objects
        counter = itertools.count()

        def without_tensors(ranks, messages, then=()):
            send(ranks, messages, () if (is_last := next(counter) == 6) else then)
            if is_last:
                os.kill(os.getpid(), signal.SIGKILL)

        Ranks.send_objects = without_tensors

    def showing_a_hang():
        faulthandler.dump_traceback_later(55, exit=True, file=2)

    use(lab, "cnn", **{"train.epochs": 2, "workers.timeout_seconds": 20})
    first, _ = on_ranks(
        lab, 2, *ALL, one_machine=GPUS > 1, out="run", hooks={0: showing_a_hang, 1: dying_before_its_gradients}
    )
    assert (first.status, bool(first.stdout), "Timeout (" in first.stderr) == (1, True, False), first.stderr
    assert "A rank was lost" in first.json["error"]
    resumed = lab.train(*FIRST, out="run")
    assert "Resuming" in resumed.stderr
    assert resumed.bits() == lab.train(*FIRST).bits()


def test_expandable_segments_are_not_shared(lab):
    def expandable():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        private_api.set_allocator_settings("expandable_segments:True")
        determinism.use_deterministic_gpu(torch.device("cuda:0"))
        tensors = [torch.zeros(9, device="cuda"), devices.shareable_zeros(9, torch.uint8, "cuda")]
        tensors.append(torch.zeros(2**24, device="cuda"))
        segments = torch.cuda.memory_snapshot()
        holders = [next(s for s in segments if 0 <= t.data_ptr() - s["address"] < s["total_size"]) for t in tensors]
        assert [segment["is_expandable"] for segment in holders] == [True, False, True]

    lab.command("--version", hook=expandable)
    arguments = lab.arguments("train", *ALL, threads=2)
    done = lab.python(ROOT / "cli.py", *arguments, environment={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    assert done.bits() == lab.train(*FIRST).bits()


def test_a_convolution_never_takes_another_algorithm_for_want_of_memory(lab):
    def squeezed():
        determinism.use_deterministic_gpu(torch.device("cuda:0"))
        x, weight = torch.randn(64, 64, 128, 128, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
        room = 2.5 * x.nbytes  # for the output, but not for a copy of each in another layout
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
        with suppress(torch.OutOfMemoryError):
            torch.conv2d(x, weight, padding=1)
            assert not torch.cuda.memory_stats()["num_ooms"]

    lab.command("--version", hook=squeezed)


OWN_DEVICE = """
import torch
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = torch.nn.GRU(6, 4, batch_first=True), torch.nn.Linear(4, 3, device=device)
    def forward(self, x):
        return self.head(self.rnn(x, torch.zeros(1, len(x), 4).to(device))[0][:, -1])
def net():
    return Net().to(device)
"""


def test_code_that_picks_its_own_device_trains_and_is_rehearsed(lab):
    lab.write("net.py", OWN_DEVICE)
    use(lab, "Lstm", **{"train.epochs": 1})
    own = {"model": "net.py:net"}
    done = lab.train(*FIRST, threads=2, settings=own)
    assert "give plain PyTorch's loss" in done.stderr
    assert done.bits() == lab.train(*FIRST, settings=own).bits()
    assert "--gpus" in lab.train(settings=own, status=1).stderr
    lab.write("net.py", f"{OWN_DEVICE}WEIGHTS = torch.ones(3).to(device)\n")
    assert "while it is imported" in lab.refusal(*FIRST, threads=2, settings=own)


def test_a_model_and_a_loss_that_are_on_the_gpu_already(lab):
    script = """
import json, torch, parallel_trainer
model = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.BatchNorm1d(3))
loss = torch.nn.CrossEntropyLoss(torch.ones(3))
def train(**options):
    done = parallel_trainer.train("config.yaml", model=model, set={"loss": loss}, gpus=[0], **options)
    return done.folds[0].fingerprint
results = [train(out="a")]
model.cuda(), loss.cuda()
print(json.dumps([*results, train(out="b", threads=2), train(out="c", debug=True)]))
"""
    assert len(set(lab.python("-c", script).json)) == 1


@pytest.mark.parametrize(
    ("outputs", "status", "words"),
    [
        ("super().forward(x) if x.is_cpu else x.new_empty(2**40)", 1, "train.shard_size"),
        ("torch.nn.functional.interpolate(super().forward(x)[None], 4, mode='linear')[0]", 2, "upsample_linear1d"),
        ("super().forward(x + torch.ones(6))", 1, "device=x.device"),
    ],
)
def test_a_failure_names_its_cure_in_the_first_round(lab, outputs, status, words):
    lab.write("net.py", f"import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x): return {outputs}\n")
    lab.config({"model": {"name": "net.py:Net", "args": {"in_features": 6, "out_features": 3}}})
    done = lab.train(*FIRST, status=status)
    assert words in done.stderr
    assert "epoch 1, batch 1" in done.stderr


def test_under_bfloat16_a_recurrent_layer_stays_in_float32(lab):
    use(lab, "Lstm", **{"train.precision": "bfloat16", "train.epochs": 1})
    lab.train(*FIRST, settings={"model": part("devices:MixedPrecision")})


# Last, since `make gpu-check` stops when its time is up.
@pytest.mark.parametrize("case", GPU_CASES)
def test_every_case_gives_one_workers_bits_on_two(lab, case):
    GPU_CASES[case](lab)
    assert lab.train(*ALL, threads=2).bits() == lab.train(*FIRST).bits()

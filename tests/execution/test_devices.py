"""The path that GPUs take, under strict stand-ins. tests/execution/test_gpu.py needs real ones."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from parallel_trainer import TrainerClassifier
from parallel_trainer.config.loading import check_config, read_config
from parallel_trainer.data.folds import FoldId
from parallel_trainer.engine import devices
from parallel_trainer.engine.cuda import determinism, kernels
from parallel_trainer.execution import local as resources
from parallel_trainer.experiment.experiment import prepare
from parallel_trainer.interface.requests import checked_gpus
from parallel_trainer.objectives.losses import CrossEntropy
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.model import buffers
from parallel_trainer.training.passes import reader as device_feed
from parallel_trainer.training.passes.reader import Reader
from tests.support.cases import SAM
from tests.support.gpu_cases import GPU_CASES
from tests.support.kernels import kernel_results
from tests.support.lab import after_steps, blobs, part, signal_after
from tests.support.ranks import agreed, in_shard, on_ranks
from tests.support.slow import one_in
from tests.support.strict_gpu import counting_waits, strict_gpus

OTHER_KERNELS = [
    *("cross-entropy on masks", "ragged outputs"),  # ours
    "built-in gru, padded",  # it runs over all the padding
    *("transformer, 1 a round", "transformer, 4 a round"),  # a stand-in keeps torch from its fast evaluation
]
CANNOT_BE_CUT = ["scripted", "observers"]
MUST_WAIT = [
    *(
        "named losses",
        "missing gradients",
        "the model's own losses",
        "a sparse buffer",
        "pose.yaml",
    ),  # the user's code does
    *("lbfgs", "cg"),  # a line search looks at each loss
    *("a contrastive loss", "cox", "a gan", "sam"),  # the coordinator looks at each pass
    "video.yaml",  # the number of frames that each branch gets depends on the state
    "shards without a valid target",
]


@pytest.fixture(autouse=True)
def torchs_cross_entropy(monkeypatch):
    """CPUs have a faster form of it, which rounds otherwise."""
    monkeypatch.setattr(CrossEntropy, "_is_plain", lambda *given: False)


def placed(lab):
    path = lab.path / "devices.txt"
    numbers = sorted(map(int, path.read_text().split()))
    path.unlink()
    return numbers


@pytest.mark.parametrize("case", one_in(30, GPU_CASES))
def test_every_case_gives_the_cpus_result_on_any_number_of_devices_and_waits_once_a_round(lab, case):
    GPU_CASES[case](lab)
    on_cpu, on_one = lab.train(), lab.train("--gpus", "3", hook=counting_waits)
    assert placed(lab) == [3]
    if case in OTHER_KERNELS:
        for name, expected in on_cpu.weights.items():
            np.testing.assert_allclose(on_one.weights[name], expected, atol=1e-5)
    else:
        assert on_one.bits() == on_cpu.bits()
    second_round = (lab.path / "waits.txt").read_text().splitlines()[1].split()
    exchanges = any(place.startswith("lockstep.py") for place in second_round)  # BatchNorm's moments, or the outputs
    assert len(second_round) == 1 or case in MUST_WAIT or exchanges, second_round
    assert lab.train("--gpus", "0,1", threads=2, hook=strict_gpus).bits() == on_one.bits()
    assert placed(lab) == ([0] if case in CANNOT_BE_CUT else [0, 0, 1])  # the coordinator, and its workers


def test_on_devices_a_batch_is_one_shard_and_the_setting_that_would_use_them_all_is_named(lab):
    lab.data(**blobs(96, (1, 32, 32)))
    lab.config({"model": {"name": "cnn", "args": {"channels": [64, 64]}}, "train": {"batch_size": 32, "epochs": 1}})
    done = lab.train("--gpus", "0-3", threads=4, hook=counting_waits)
    assert "one shard of 32 rows, since a GPU" in done.stderr and "set train.shard_size to 8" in done.stderr
    assert len((lab.path / "waits.txt").read_text().splitlines()[1].split()) == 1
    assert "is cut into" in lab.train().stderr


def test_a_fit_is_given_its_device(lab):
    lab.fit("on_its_device")
    done = lab.sweep("--gpus", "0,1", threads=2, hook=strict_gpus)
    assert {line.rpartition(" | ")[2] for line in done.stderr.splitlines() if " | " in line} == {"cpu:0", "cpu:1"}
    assert set((lab.path / "devices.txt").read_text().split()) == {"0", "1"}


def test_an_evaluation_waits_no_more_often_for_more_shards(lab):
    def waits(shard_size):
        settings = {"model": part("models:normed"), "evaluation.shard_size": shard_size}
        lab.train("--gpus", "0", hook=counting_waits, settings=settings)
        return len((lab.path / "waits.txt").read_text().splitlines()[-4].split())  # since the first epoch's last round

    assert waits(2) == waits(8) > 1


def test_a_lost_worker_a_stop_and_ranks_change_nothing_on_devices(lab):
    def killing():
        strict_gpus()
        in_shard(5, signal.SIGKILL)()

    def stopping():
        strict_gpus()
        signal_after(3)()

    lab.config({"model": part("models:normed")})
    expected = lab.train().bits()
    killed = lab.train("--gpus", "0-1", threads=3, hook=killing)
    assert "SIGKILL" in killed.stderr
    assert killed.bits() == expected
    lab.train("--gpus", "0-1", threads=2, out="run", hook=stopping, status=130)
    assert "gpu: stand-in" in lab.refusal(out="run")
    assert lab.train("--gpus", "1", out="run", hook=strict_gpus).bits() == expected
    assert agreed(on_ranks(lab, 2, "--gpus", "0,1", hooks={0: strict_gpus, 1: strict_gpus})).bits() == expected
    assert "one for each" in agreed(on_ranks(lab, 2, "--gpus", "0", hooks={0: strict_gpus, 1: strict_gpus}), 2).stderr


def test_a_sweep_spreads_its_folds_with_a_worker_on_each_device(lab):
    lab.config({"model": part("models:normed")})
    done = lab.command("sweep", "config.yaml", "--json", "--gpus", "4-6", hook=strict_gpus)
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
        torch._C._cuda_attach_out_of_memory_observer = determinism.replace_kernels = lambda given: None
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("medium")
        determinism.use_deterministic_gpu(torch.device("cuda:0"))
        flags = torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32
        assert (torch.are_deterministic_algorithms_enabled(), *flags) == (True, False, False)
        assert torch.get_float32_matmul_precision() == "highest"

    lab.command("--version", hook=hook)


def test_gpus_are_chosen_among_those_of_one_model(monkeypatch):
    monkeypatch.setattr(
        devices, "visible_gpus", lambda: (["A100", "A100", "T4"], [False, True, False], {"cuda": "12.8"})
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6,7")
    gpus = devices.choose_gpus(checked_gpus("0-1"))
    assert (gpus.exclusive, devices.choose_gpus([0]).exclusive) == (True, False)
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


def test_in_exclusive_mode_a_gpu_gets_one_process(lab):
    def exclusive():
        strict_gpus()
        choose = resources.choose_gpus
        resources.choose_gpus = lambda numbers: choose(numbers)._replace(exclusive=True)

    assert "Using 1 of 4 workers" in lab.train("--gpus", "0,1", threads=4, hook=exclusive).stderr
    assert placed(lab) == [0]
    lab.sweep("--gpus", "0,1", threads=4, hook=exclusive)
    assert placed(lab) == [0, 1]

    def dying_once():
        exclusive()
        after_steps(2, lambda: Path("died").exists() or (Path("died").touch(), os.kill(os.getpid(), signal.SIGKILL)))()

    assert "SIGKILL" in lab.train("--gpus", "0", hook=dying_once).stderr
    assert placed(lab) == [0, 0]  # one after the other


def test_beside_a_gpu_a_search_on_cpus_probes_nothing_in_the_process_that_forks(lab):
    search = {"method": "tpe", "trials": 3, "wave": 2, "space": {"optimizer.args.lr": {"uniform": [0.01, 0.1]}}}
    lab.data(**blobs(96, (1, 6, 6)))
    lab.config(SAM | {"model": "cnn", "search": search, "train.epochs": 1, "split.folds": 2})
    assert lab.sweep(hook=strict_gpus).bits() == lab.sweep(threads=2, hook=strict_gpus).bits()


def test_an_estimator_leaves_the_callers_gpu_generator_as_it_was(monkeypatch):
    generator = torch.Generator().manual_seed(7)
    before = generator.get_state()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: [generator.get_state()])
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda states: list(map(generator.set_state, states)))
    TrainerClassifier(epochs=1).fit(*blobs().values()).predict(blobs()["x"])
    assert torch.equal(generator.get_state(), before)


def test_saved_models_are_scored_and_predict_on_devices(lab):
    lab.config({"model": part("models:normed")})
    trained = lab.train("--gpus", "0", hook=strict_gpus)
    placed(lab)
    scored = lab.command("test", trained.run, "--json", "--fold", 1, "--gpus", "1,2", hook=strict_gpus)
    assert (scored.fold["fingerprint"], scored.json["warnings"]) == (trained.fold["fingerprint"], [])
    assert placed(lab) == [1, 1, 2]
    lab.command("predict", trained.run, "data.npz", "--output", "gpu.csv", "--gpus", "4", hook=strict_gpus)
    assert placed(lab) == [4]
    assert (
        "The platform is not the run's" in lab.command("predict", trained.run, "data.npz", "--output", "cpu.csv").stderr
    )
    assert (lab.path / "gpu.csv").read_text() == (lab.path / "cpu.csv").read_text()


def test_code_that_needs_the_device_is_rehearsed_on_it(lab):
    lab.write(
        "net.py",
        "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n        assert not x.is_cpu\n"
        "        return super().forward(x - x.mean(0))\n",
    )
    lab.config({"model": {"name": "net.py:Net", "args": {"in_features": 6, "out_features": 3}}})
    assert "depends on the other rows" in lab.refusal("--gpus", "0", hook=strict_gpus)


def test_large_buffers_are_compared_on_the_device(lab):
    def as_large():
        strict_gpus()
        buffers._SMALL_BYTES = 0

    lab.config({"model": part("models:Stateful")})
    assert lab.train("--gpus", "0", hook=as_large).bits() == lab.train().bits()


@pytest.mark.parametrize(
    ("outputs", "status", "words"),
    [
        ("super().forward(x + torch.ones(6))", 1, "device=x.device"),
        ("super().forward(torch.from_numpy(x.numpy()))", 1, "to numpy"),
        ("torch.nn.functional.pad(super().forward(x)[:, :2], (1, 0), 'reflect')", 2, "no deterministic kernel"),
    ],
)
def test_a_stand_in_refuses_what_a_gpu_does(lab, outputs, status, words):
    lab.write("net.py", f"import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x): return {outputs}\n")
    lab.config({"model": {"name": "net.py:Net", "args": {"in_features": 6, "out_features": 3}}})
    assert words in lab.train("--gpus", "0", hook=strict_gpus, status=status).stderr


def test_our_kernels_equal_pytorchs(lab):
    def compare():
        expected = kernel_results("cpu")
        kernels.replace_kernels("CPU")
        torch.testing.assert_close(kernel_results("cpu"), expected, rtol=1e-12, atol=1e-12, equal_nan=True)

    lab.command("--version", hook=compare)


def test_under_bfloat16_a_recurrent_layer_stays_in_float32(lab):
    lab.data(**blobs(96, (5, 6)))
    lab.config({"model": part("devices:MixedPrecision"), "train.precision": "bfloat16", "train.epochs": 1})
    lab.train("--gpus", "0", hook=strict_gpus)

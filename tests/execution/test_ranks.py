"""One fold on several ranks. Most tests fork the ranks with torchrun's variables; the last runs torchrun."""

import os
import signal
import time

import numpy as np
import pytest
import torch.distributed

from parallel_trainer.engine import placement
from parallel_trainer.engine.distributed.engine import _RankWorker
from parallel_trainer.execution import local as resources
from parallel_trainer.support.environment import ALL_WORKERS
from parallel_trainer.training.passes.shard import ShardPasses
from tests.support.cases import CASES
from tests.support.lab import ROOT, blobs, part, signal_after
from tests.support.ranks import agreed, in_shard, on_ranks
from tests.support.slow import one_in

# BatchNorm, dropout, and 5 shards a batch, which neither 2 nor 3 ranks divide.
UNEVEN = {"model": part("models:cnn"), "train": {"epochs": 3, "batch_size": 20, "shard_size": 4}}


@pytest.fixture
def images(lab):
    lab.data(**blobs(96, (1, 6, 6)))
    lab.config(UNEVEN)
    return lab


def test_any_number_of_ranks_gives_the_bits_of_one_machine(images):
    expected = images.train().bits()
    for count in (1, 2, 3, 6):
        done = agreed(on_ranks(images, count))
        assert done.bits() == expected, f"{count} ranks"
        assert ("Using 5 of 6 ranks" in done.stderr) == (count == 6)


@pytest.mark.parametrize(
    "case",
    one_in(2, ["uneven shards", "missing gradients", "named losses", "adadelta, constrained", "buffers and set_epoch"]),
)
def test_ranks_carry_all_that_a_round_holds(lab, case):
    data, settings = CASES[case]
    lab.data(**data or blobs())
    lab.config(settings)
    assert agreed(on_ranks(lab, 2)).bits() == agreed(on_ranks(lab, 3)).bits() == lab.train().bits()


def test_a_sweep_trains_fold_after_fold_on_all_ranks(lab):
    assert agreed(on_ranks(lab, 2, command="sweep")).bits() == lab.sweep().bits()


@pytest.mark.parametrize(("victim", "number"), [(2, signal.SIGKILL), (0, signal.SIGKILL)])
def test_a_run_that_lost_a_rank_resumes_on_fewer(images, victim, number):
    often = {"checkpoint.every_seconds": 0} if victim == 0 else {}
    ranks = on_ranks(images, 3, out="run", hooks={victim: in_shard(6, number)}, settings=often)
    assert [rank.status for rank in ranks] == [-number if rank == victim else 1 for rank in range(3)]
    assert victim == 0 or "A rank was lost" in ranks[0].json["error"]
    resumed = agreed(on_ranks(images, 2, out="run"))
    assert "Resuming" in resumed.stderr
    assert resumed.bits() == images.train().bits()


def test_a_silent_rank_is_given_up(lab):
    def dozing():
        ShardPasses._read = lambda *arguments: (time.sleep(2), os._exit(0))

    first, _ = on_ranks(lab, 2, hooks={1: dozing}, settings={"model": "mlp", "workers.timeout_seconds": 0.5})
    assert (first.status, "Timed out" in first.json["error"]) == (1, True)


def test_a_signal_to_every_rank_ends_in_a_checkpoint(images):
    hooks = {0: signal_after(3, signal.SIGTERM), 1: in_shard(2, signal.SIGTERM)}
    agreed(on_ranks(images, 2, out="run", hooks=hooks), 128 + signal.SIGTERM)
    resumed = images.train(out="run", threads=2)
    assert "after 3 of" in resumed.stderr
    assert resumed.bits() == images.train().bits()


def test_ranks_with_other_data_or_another_platform_are_refused(lab):
    def elsewhere():
        platform = resources.current_platform()
        resources.current_platform = lambda: platform | {"torch": "9.9"}
        os.chdir("other")

    (lab.path / "other").mkdir()
    (lab.path / "other/config.yaml").write_text((lab.path / "config.yaml").read_text())
    np.savez(lab.path / "other/data.npz", **blobs(seed=1))
    error = agreed(on_ranks(lab, 2, out="run", hooks={1: elsewhere}), 2).json["error"]
    assert "rank 1, the data's values changed; torch: " in error
    assert not (lab.path / "run").exists()


def test_an_exception_on_another_rank_keeps_its_traceback(lab):
    data = blobs()
    data["x"][lab.train().predictions["rows"][-1]] = 1000  # the last shard of the evaluation is the last rank's
    lab.data(**data)
    lab.config({"model": {"name": part("models:Failing"), "args": {"how": "raise"}}})
    error = agreed(on_ranks(lab, 2), 1).fold["error"]
    assert "models.py" in error
    assert "the user's own mistake" in error


def test_torchrun_gives_the_bits_of_one_machine(images):
    arguments = images.arguments("train")
    done = images.python("-m", "tools.loopback_torchrun", "--nproc-per-node", 2, ROOT / "cli.py", *arguments)
    assert done.bits() == images.train().bits()


def test_ranks_meet_after_restarts_that_their_agents_counted_differently(lab):
    def restarted(count):
        def hook():
            os.environ["TORCHELASTIC_RESTART_COUNT"] = str(count)
            if count:  # an earlier rank 1 had asked, and was killed; this one is late
                store = torch.distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
                store.set("parallel-trainer/name of 1", "gone")
                store.wait(["parallel-trainer/answer to gone"])

        return hook

    assert agreed(on_ranks(lab, 2, hooks={0: restarted(0), 1: restarted(1)})).bits() == lab.train().bits()


def test_rounds_too_small_for_two_ranks_stay_on_the_first_with_the_same_bits(lab, monkeypatch):
    def slowly():
        compute = _RankWorker.compute
        _RankWorker.compute = lambda *given: (time.sleep(0.02), compute(*given))[1]

    monkeypatch.delenv(ALL_WORKERS)
    monkeypatch.setattr(placement, "_LONG_SECONDS", 60)
    lab.config({"train": {"epochs": 6, "batch_size": 8, "shard_size": 4}})
    done = agreed(on_ranks(lab, 2, hooks={1: slowly}))
    assert "Going on with 1 of 2" in done.stderr
    assert done.bits() == lab.train().bits()

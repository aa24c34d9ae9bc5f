"""Batches that take several passes keep the promise on ranks, and when a process dies between the passes."""

import signal

import pytest

from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.training.gradients import lockstep
from parallel_trainer.training.gradients.runner import ShardRunner
from tests.support.cases import METHODS, use_case
from tests.support.faults import on_call, suicide
from tests.support.lab import signal_command
from tests.support.ranks import agreed, on_ranks
from tests.support.slow import one_in


@pytest.mark.parametrize("case", one_in(3, METHODS))
def test_ranks_a_lost_worker_a_crash_and_a_stop_within_a_batch_change_nothing(lab, case):
    use_case(lab, case)
    expected = lab.train().bits()
    count = 2 + list(METHODS).index(case) % 2
    assert agreed(on_ranks(lab, count)).bits() == expected
    lost = lab.train(threads=2, hook=on_call(ShardRunner, "sums", 4, suicide()))
    assert "SIGKILL" in lost.stderr
    assert lost.bits() == expected
    # The fourth round is the second pass of a batch, its second phase, or a closure.
    for call, number, status in ((4, signal.SIGINT, 130), (1 if case == "cox" else 3, signal.SIGKILL, -9)):
        (lab.path / "struck").unlink()
        lab.train(
            out="run",
            hook=on_call(LocalEngine, "gradients", call, lambda number=number: signal_command(number)),
            status=status,
        )
    resumed = lab.train(out="run", threads=2)
    assert "Resuming" in resumed.stderr
    assert resumed.bits() == expected


def test_a_graph_that_is_kept_and_one_that_is_made_again_give_the_same_bits(lab):
    use_case(lab, "a contrastive loss")
    assert lab.train(hook=lambda: setattr(lockstep, "_MOST_BYTES", 0)).bits() == lab.train().bits()

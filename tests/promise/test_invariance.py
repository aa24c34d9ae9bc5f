"""The promise, as a matrix. Every feature has a row here, or calls `Lab.check_promise` beside its own tests."""

import pytest

from tests.support.cases import CASES, IMAGES, use_case
from tests.support.lab import part
from tests.support.slow import one_in


@pytest.mark.parametrize("case", one_in(2, CASES))
def test_any_number_of_workers_and_a_resume_give_the_same_bits(lab, case):
    use_case(lab, case)
    lab.check_promise()


def test_the_comparison_notices_another_shard_size(lab):
    assert lab.train().bits() != lab.train(settings={"train.shard_size": 8}).bits()


def test_debug_and_checkpoint_cadence_change_nothing(lab):
    lab.data(**IMAGES)
    lab.config({"model": part("models:cnn")})
    reference = lab.train(threads=3)
    assert lab.train(settings={"checkpoint.every_seconds": 0}).bits() == reference.bits()
    debugged = lab.train("--debug", threads=3)
    assert (debugged.fold["fingerprint"], debugged.history) == (reference.fold["fingerprint"], reference.history)
    assert not list(debugged.folder.glob("checkpoint*"))

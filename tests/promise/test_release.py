"""The quick part of `make release-check`, and proof that it can fail."""

import shutil
import warnings
from contextlib import ExitStack

import pytest

from tests.support.lab import ROOT
from tools.release_check.checks import CHECKS
from tools.release_check.comparing import differences
from tools.release_check.versions import NoHistory, Version, side_by_side

QUICK = ["public names", "folder: stopped mid-epoch", "engine: workers", "engine: stacked sweep", "case: dataset"]


@pytest.fixture
def pair(tmp_path):
    with ExitStack() as stack:
        try:
            yield stack.enter_context(side_by_side(tmp_path))
        except NoHistory as error:
            warnings.warn(str(error), stacklevel=1)
            pytest.skip(str(error))


def test_the_release_gives_the_same_and_a_changed_address_is_noticed(pair, tmp_path):
    """One test, since starting the two versions takes longer than the checks."""
    seeds = shutil.copytree(ROOT / "parallel_trainer", tmp_path / "edited/parallel_trainer") / "seeds.py"
    seeds.write_text(seeds.read_text().replace("SHUFFLE = 3\n", "SHUFFLE = 99\n"))
    edited = Version(tmp_path / "edited", tmp_path / "edited-runs")
    try:
        assert {name: CHECKS[name](pair) for name in QUICK} == {name: [] for name in QUICK}
        found = CHECKS["engine: workers"](pair._replace(today=edited))
        assert any(line.startswith("/json/fingerprint") for line in found)
    finally:
        edited.close()


def test_a_field_may_be_added_but_not_dropped_or_changed():
    old = {"folds": [{"loss": 0.5, "seconds": 1}]}
    assert list(differences(old, {"folds": [{"loss": 0.5, "seconds": 2, "new": 1}]})) == []
    assert list(differences(old, {"folds": [{"loss": 0.25}]})) == [
        "/folds/0/loss: 0.5 → 0.25",
        "/folds/0/seconds is gone",
    ]

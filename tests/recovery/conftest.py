"""One experiment for all the tests of recovery, and the bits of its undisturbed run."""

import pytest

from tests.support.cases import NOISY
from tests.support.lab import Lab


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("undisturbed")) as lab:
        lab.config(NOISY)
        return lab.train().bits()


@pytest.fixture
def lab(lab):
    lab.config(NOISY)
    return lab

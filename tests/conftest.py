import os

from parallel_trainer.environment import PINNED

os.environ.update(PINNED)  # before torch loads: the tests fork, so this process must never start math threads

import pytest
from hypothesis import settings

from tests.support.lab import Lab

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab

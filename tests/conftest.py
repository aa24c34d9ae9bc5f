import os
from types import SimpleNamespace

from parallel_trainer.support.environment import ALL_WORKERS, PINNED

# Before torch loads: the tests fork, so this process must start neither math threads nor CUDA.
os.environ.update(PINNED, PYTORCH_NVML_BASED_CUDA_CHECK="1")
os.environ[ALL_WORKERS] = "1"  # or models as small as the tests' would stay in one process

import pytest
from hypothesis import settings

from parallel_trainer.processes import fresh_interpreter
from tests.support import cheap_forks
from tests.support.lab import Lab

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def lab(tmp_path):
    cheap_forks.warm_up()
    cheap_forks.use_huge_pages()
    with Lab(tmp_path) as lab:
        yield lab


@pytest.fixture
def forked_api(lab, monkeypatch):
    """The Python API works in the lab, and in a fork of this process where it would start an interpreter."""
    monkeypatch.chdir(lab.path)
    stand_in = SimpleNamespace(Popen=cheap_forks.ForkedInterpreter, DEVNULL=None)
    monkeypatch.setattr(fresh_interpreter, "subprocess", stand_in)

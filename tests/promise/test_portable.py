"""Portable mode on this machine, and the checks in the Python API. `make portable-check` tries other CPUs."""

import json
import platform

import pytest
import torch

import parallel_trainer
from parallel_trainer.support.environment import why_not_portable
from tests.support.lab import blobs
from tests.support.slow import ALL_TESTS, slow

needs_avx2 = pytest.mark.skipif(why_not_portable() is not None, reason="needs x86-64 with AVX2")


@needs_avx2
@slow
def test_the_api_trains_and_verifies_portably_though_torch_is_loaded(tmp_path):
    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(6, 3)
            self.check_stand_ins()

        def check_stand_ins(self):
            import numpy as np

            x = torch.rand(40, 50, dtype=torch.float64).T
            roots, into = torch.from_numpy(np.sqrt(x.numpy())), torch.empty(0, dtype=x.dtype)
            forms = [x.sqrt(), x.clone().sqrt_(), torch.sqrt(x, out=into), x**0.5, x.clone().pow_(0.5)]
            assert all(torch.equal(form, roots) for form in forms)
            assert torch.equal(x**2, x * x)
            assert torch.tensor([4, 9]).sqrt().tolist() == [2.0, 3.0]
            assert torch.autograd.gradcheck(lambda x: x.sqrt().acos() + x**0.5, x[0, :3].clone().requires_grad_())

        def forward(self, x):
            assert (torch.backends.cpu.get_cpu_capability(), torch.backends.mkldnn.enabled) == ("AVX2", False)
            return super().forward(x).square().add(1).sqrt()

    config = {"train": {"epochs": 1, "batch_size": 16, "shard_size": 4, "portable": True}}
    given = {"model": Net, "data": tuple(blobs().values()), "progress": False}
    trained = parallel_trainer.train(config, out=tmp_path / "run", threads=1, **given)
    assert "portable" in json.loads((trained.run / "run.json").read_text())["platform"]["cpu"]
    if ALL_TESTS:
        verified = parallel_trainer.verify(config, threads=[1, 2], **given)
        assert verified.ok
        assert verified.scenarios[0].fingerprint == trained.fingerprint
        replayed = parallel_trainer.replay(trained, data=given["data"], set={"model": Net}, expect=trained.fingerprint)
        assert (replayed.ok, replayed.platform) == (True, [])
    assert torch.backends.mkldnn.enabled
    with pytest.raises(parallel_trainer.InputError, match="debug=True"):
        parallel_trainer.train(config, debug=True, **given)


def test_portable_mode_is_refused_where_it_cannot_hold(lab):
    portable = {"train.portable": True}
    elsewhere = lab.refusal(settings=portable, hook=lambda: setattr(platform, "machine", lambda: "aarch64"))
    assert "on aarch64" in elsewhere
    assert "--gpus" in lab.refusal("--gpus", "0", settings=portable)
    assert "cannot vary" in lab.refusal(command="sweep", settings={"grid.train.portable": [False, True]})

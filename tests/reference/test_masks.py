"""Dropout's masks have the rate and the independence of torch's, and only a training pass gets them."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from parallel_trainer.support import random_bits
from parallel_trainer.support.seeds import Purpose, seed_torch
from parallel_trainer.training.model import masks

SIGMAS = 4.5


@pytest.fixture(autouse=True)
def installed():
    masks.install()
    with torch.random.fork_rng(devices=[]):
        yield


def kept(rate, count, *address):
    seed_torch(0, Purpose.PASS, *address)
    return (functional.dropout(torch.ones(count), rate) > 0).numpy()


def torchs_own(rate, count):
    """A generator that is named is never ours."""
    generator = torch.Generator().manual_seed(torch.initial_seed())
    return torch.empty(count).bernoulli_(1 - rate, generator=generator).bool().numpy()


@pytest.mark.parametrize("rate", [1e-5, 0.004, 0.1, 1 / 3, 0.5, 0.9, 0.999])
def test_the_counts_of_dropped_values_are_binomial(rate):
    count, draws = 20_001, 400
    dropped = np.array([count - kept(rate, count, at).sum() for at in range(draws)])
    assert stats.binomtest(int(dropped.sum()), count * draws, rate).pvalue > 1e-4
    assert dropped.var() == pytest.approx(count * rate * (1 - rate), rel=0.4)


def test_a_rate_between_two_levels_is_met_on_average(monkeypatch):
    monkeypatch.setattr(random_bits, "_LEVELS", 4)  # of which 65,536 values are all the same, so that rounding shows
    shares = [kept(0.3, 2**20, at).sum() * 2**16 / 2**20 for at in range(100)]
    assert np.mean(shares) == pytest.approx(4 * 0.7, abs=0.2)


def test_neighbours_calls_and_shards_are_independent():
    count = 2**18
    first = kept(0.5, count, 1)
    next_call = (functional.dropout(torch.ones(count), 0.5) > 0).numpy()
    others = [next_call, *(kept(0.5, count, at) for at in range(2, 9))]
    others += [np.roll(first, lag) for lag in (1, 2, 3, 4, 8, 64, 4096)]
    assert max(abs(np.corrcoef(first, other)[0, 1]) for other in others) < SIGMAS / count**0.5
    assert stats.chisquare(np.bincount(np.packbits(first), minlength=256)).pvalue > 1e-4
    assert (kept(0.5, count, 1) == first).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.bool])
def test_a_mask_of_any_type_and_layout_is_filled_and_no_more(dtype):
    memory = torch.ones(40, 50, 6, dtype=dtype)
    seed_torch(0, Purpose.PASS)
    mask = memory.permute(2, 0, 1)[::2].bernoulli_(0.25)
    assert mask.double().mean() == pytest.approx(0.25, abs=0.03)
    assert memory[..., 1::2].all()
    assert not mask[0].equal(mask[1])


def test_under_any_other_seed_the_masks_are_torchs():
    ours = kept(0.2, 999)
    assert (ours != torchs_own(0.2, 999)).any()
    for seeding in (lambda: torch.manual_seed(3), lambda: seed_torch(0, Purpose.EVALUATION)):
        seeding()
        assert ((functional.dropout(torch.ones(999), 0.2) > 0).numpy() == torchs_own(0.2, 999)).all()


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.3),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout1d(0.3), nn.AlphaDropout(0.2)),
    ],
)
def test_every_dropout_has_our_masks_and_a_checkpoint_gets_them_again(build, monkeypatch):
    monkeypatch.setattr(masks, "_TORCHS_OWN", None)
    model, gradients = build(), []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        seed_torch(0, Purpose.PASS)
        x = torch.randn(5, 3, 4, requires_grad=True)
        gradients += torch.autograd.grad(call(x).pow(3).sum(), x)
    assert gradients[0].equal(gradients[1])

"""The rules of portable arithmetic, against float64, against exact fractions, and against their stored bits."""

import itertools
import json
import math
import threading
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from parallel_trainer import exact
from parallel_trainer.exact import dispatch, functions, products
from parallel_trainer.exact.rules import RULES
from parallel_trainer.processes.forked_call import call_in_fork
from parallel_trainer.support import elementary
from parallel_trainer.support.errors import InputError
from tests.support.exact_cases import (
    CASES,
    DRAWS,
    ELEMENTWISE,
    LAYERS,
    PRODUCTS,
    REDUCTIONS,
    TWICE,
    bell_shaped,
    digests,
    operands_of,
    portably,
    results_of,
    second_gradients,
)
from tests.support.lab import ROOT

EPS = 2.0**-23
SPECIAL = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0, 1e-40, -1e-45])


def badly_scaled(x):
    """Each place along the first and the last axis has a scale of its own."""
    draw = np.random.default_rng(x.numel())
    first, last = (torch.tensor(10 ** draw.uniform(-4, 0, size)).float() for size in (len(x), x.shape[-1]))
    return x * first.view(-1, *[1] * (x.ndim - 1)) * last


def with_zeros_and_denormals(x):
    return torch.where(x > 1, SPECIAL[3:].repeat(x.numel())[: x.numel()].view(x.shape), x)


def three_ways(name, operands):
    """Yield ours, plain float32's and float64's."""
    with portably():
        ours = results_of(name, operands)
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernel hides NaN
        plain, true = results_of(name, operands), results_of(name, [own.double() for own in operands])
    return zip(ours, plain, true, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_a_rule_is_as_accurate_as_float32(name):
    for change in (torch.clone, badly_scaled, with_zeros_and_denormals, lambda x: x * 1e-12):
        for ours, plain, true in three_ways(name, list(map(change, operands_of(name)))):
            assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
            known = plain.isfinite() & true.float().isfinite()
            ours, plain, true = (own[known].double() for own in (ours, plain, true))
            assert (ours - true).norm() <= 4 * (plain - true).norm() + 8 * EPS * true.norm() + 1e-37, change


@pytest.mark.parametrize("name", [*ELEMENTWISE, *REDUCTIONS, *PRODUCTS, *LAYERS])
def test_infinities_and_nan_reach_the_results_that_they_reach_in_float64(name):
    for value in SPECIAL[:3]:
        operands = operands_of(name)
        operands[0][tuple(size // 2 for size in operands[0].shape)] = value
        ours, plain, true = next(three_ways(name, operands))
        agree = [torch.isclose(ours, own.float(), 1e-3, 1e-3, equal_nan=True) for own in (plain, true)]
        assert (agree[0] | agree[1]).all(), value


def test_the_bits_are_the_stored_ones_on_any_number_of_threads():
    stored = json.loads((ROOT / "tests/stored/exact-rules.json").read_text())
    assert digests() == stored
    # Once OpenMP has started threads in this process, a later test's fork would hang on its own.
    assert call_in_fork(lambda: (torch.set_num_threads(3), digests())[1], "calls the rules") == stored


@pytest.mark.parametrize("terms", [1, 2, 1000])
def test_a_product_on_the_grid_is_exact_even_for_parallel_vectors_of_the_largest_norm(terms):
    for norm in (1, 2 / products._HEADROOM * (1 - 1e-5), 2 / products._HEADROOM, 1e-41, 1e38):
        x = bell_shaped((1, terms), 0).abs().double()
        left, right = (
            products._on_grid(x * (norm / x.norm()), products.Reach([1]), bits)[0][0] for bits in products._BITS
        )
        partial_sums = itertools.accumulate(Fraction(a) * Fraction(b) for a, b in np.transpose([left, right]).tolist())
        assert list(map(Fraction, (left * right).cumsum(0).tolist())) == list(partial_sums)


def test_the_order_of_a_sum_of_squares_does_not_choose_the_grid():
    x = bell_shaped((1, 999), 0).double()
    for step in range(-4, 5):
        at_the_edge = x * (2 / products._HEADROOM * (1 + step * 2.0**-52) / x.norm())
        by_columns = at_the_edge.repeat(40, 1).T.contiguous()
        assert (
            products._on_grid(at_the_edge, products.Reach([1]), 26)[1]
            == products._on_grid(by_columns, products.Reach([0]), 26)[1][0, 0]
        )


@pytest.mark.parametrize(
    ("function", "shapes"), [(functional.linear, [(20, 30), (10, 30)]), (functional.conv1d, [(4, 30, 9), (5, 30, 3)])]
)
def test_large_inputs_that_meet_small_weights_lose_nothing(function, shapes):
    scales = torch.logspace(-12, 12, 30).view(-1, *[1] * (len(shapes[0]) - 2))
    x, weight = bell_shaped(shapes[0], 0) * scales, bell_shaped(shapes[1], 1) / scales
    with portably():
        ours = function(x, weight)
    assert ours.double() == pytest.approx(function(x.double(), weight.double()), rel=EPS)


def test_a_rows_product_does_not_follow_the_other_rows():
    x, weight = bell_shaped((6, 30), 0), bell_shaped((30, 10), 1)
    x[0, 0], weight[0], x[1] = 1e9, 1e-9, x[1] * 1e20
    with portably():
        assert torch.equal(x @ weight, torch.cat([row[None] @ weight for row in x]))


@pytest.mark.parametrize("error", [-(2.0**-50), 2.0**-50])
def test_a_librarys_last_bits_do_not_decide_a_tie(error):
    x = 1 + torch.arange(1, 200, 2) * 2.0**-12  # whose squares lie halfway between two of float32's numbers
    square = functions.rounded(lambda x: x * x * (1 + error), lambda mp, x: mp.mpf(x) ** 2)
    assert torch.equal(square(x), x * x)
    assert not torch.equal((x.double().square() * (1 + abs(error))).float(), x * x)


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "expm1", "tanh", "cos", "erf", "erfc", "erfinv", "sqrt"])
def test_a_function_is_correctly_rounded(name):
    x = torch.cat([torch.logspace(-42, 0, 60)[:-1], 1 - torch.logspace(-7, -1, 20)]) * (1 if name == "erfinv" else 9)
    with portably():
        ours = getattr(torch, name)(x)
    with mpmath.workprec(100):
        assert ours.tolist() == [np.float32(float(getattr(mpmath, name)(own))) for own in x.tolist()]


def test_the_float64_functions_are_right_to_a_few_units():
    x = np.r_[np.random.default_rng(0).uniform(-745, 709, 20_000), np.linspace(-1, 1, 999), -np.inf, np.inf, np.nan]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(elementary.exp(x), np.exp(x), 5e-16, 1e-323)
        for values in (np.exp(x), x):
            np.testing.assert_allclose(elementary.log(values), np.log(values), 7e-16)
    for share in np.linspace(0, 1, 50).tolist():
        assert elementary.half_cosine(share) == pytest.approx((1 + math.cos(math.pi * share)) / 2, abs=1e-15)
        assert elementary.power(share, 9 * share + 1) == pytest.approx(share ** (9 * share + 1), rel=1e-14)
    assert (elementary.half_cosine(0), elementary.half_cosine(1), elementary.power(0.5, 3)) == (1, 0, 0.125)


@pytest.mark.parametrize("name", [name for name in DRAWS if name != "orthogonal"])
def test_draws_are_distributed_as_torchs(name):
    torch.manual_seed(0)
    theirs = DRAWS[name](20_000)
    with portably():
        ours = DRAWS[name](20_000)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert stats.ks_2samp(ours.ravel(), theirs.ravel(), method="asymp").pvalue > 0.001
    assert abs(np.corrcoef(ours.ravel()[1:], ours.ravel()[:-1])[0, 1]) < 0.03


def test_orthogonal_weights_are_orthogonal():
    with portably():
        weights = DRAWS["orthogonal"](0)
    assert weights @ weights.T == pytest.approx(torch.eye(20), abs=1e-6)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (nn.Sequential(nn.Identity(), nn.Sequential(Spectrum())), r'The layer "1.0" \(Spectrum\) calls _fft_r2c'),
        (lambda x: x.long().lgamma(), "calls lgamma, which has no exact form. Compute"),
        (lambda x: x.double().tanh(), "calls tanh, which has no exact form for float64 numbers"),
        (lambda x: x.bfloat16() @ x.bfloat16(), "calls mm, which has no exact form for bfloat16 numbers"),
        (lambda x: 1 / torch.view_as_complex(x.view(8, 2)), "for complex64 numbers"),
        (lambda x: torch.randn(3, dtype=torch.complex64), "for complex64 numbers"),
        (lambda x: torch.empty(3).cauchy_(), "calls cauchy_"),
    ],
)
def test_an_operator_without_a_rule_is_refused(call, expected):
    with portably(), pytest.raises(InputError, match=expected):
        call(torch.ones(4, 4))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.prod(2),
        lambda x: x.index_add(0, torch.tensor([1, 1]), x[:1]),
        lambda x: x.normal_(0, -1),
        lambda x: torch.multinomial(x * 0, 2, True),
        lambda x: torch.expm1(x, out=x.long()),
    ],
)
def test_arguments_that_torch_refuses_are_refused(call):
    dispatch._kernel.cache_clear()
    with portably(), pytest.raises((RuntimeError, IndexError)):
        call(torch.ones(2, 3))


def test_results_go_to_the_places_that_are_given():
    x, values, indices = torch.tensor([2.0, 1, 2]), torch.empty(0), torch.empty(0, dtype=torch.int64)
    with portably():
        torch.topk(x, 2, out=(values, indices))
        torch.mul(x, 2, out=x)
    assert (values.tolist(), indices.tolist(), x.tolist()) == ([2, 2], [0, 2], [4, 2, 4])


@pytest.mark.parametrize("name", TWICE)
def test_the_gradient_of_a_gradient_is_torchs(name):
    with portably():
        ours = second_gradients(name)
    for own, plain in zip(ours, second_gradients(name), strict=True):
        assert (own - plain).norm() <= 1e-3 * max(one.norm() for one in ours)


@pytest.mark.parametrize("rows", [2, 200])
def test_a_convolutions_result_lies_alike_for_any_number_of_rows(rows):
    x = torch.ones(rows, 4, 8, 8).contiguous(memory_format=torch.channels_last)
    settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    assert RULES["convolution"](x, torch.ones(6, 4, 3, 3), None, *settings).is_contiguous()


def test_it_holds_in_inference_mode_and_on_threads_that_join_and_ends_when_switched_off():
    x, found = bell_shaped((50, 300), 0), []

    def on_a_thread():
        with exact.in_this_thread():
            found.append(functional.linear(x, x))

    before = functional.linear(x, x)
    with portably():
        ours = functional.linear(x, x)
        (thread := threading.Thread(target=on_a_thread)).start()
        thread.join()
        with torch.inference_mode():
            found.append(functional.linear(x, x))
    assert [own.equal(ours) for own in found] == [True, True] and not ours.equal(before)
    assert functional.linear(x, x).equal(before) and torch.backends.mkldnn.enabled

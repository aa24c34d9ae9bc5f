"""Activations and their gradients."""

import math

import torch
from torch import Tensor

from parallel_trainer.exact.arithmetic import times
from parallel_trainer.exact.functions import exp, expm1, log, log1p, rounded, sigmoid, tanh
from parallel_trainer.exact.rules import rule
from parallel_trainer.exact.sums import total

_HALF_ROOT, _PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)
_GELU_SLOPE, _GELU_CUBE = 2 * math.sqrt(2 / math.pi), 0.044715  # for sigmoid(2z), which is (1 + tanh(z)) / 2

_normal_share = rounded(lambda x: x.mul_(-_HALF_ROOT).erfc_().mul_(0.5), lambda mp, x: mp.erfc(x * -_HALF_ROOT) / 2)
_bell = rounded(lambda x: x.square_().mul_(-0.5).exp_(), lambda mp, x: mp.exp(x * x * -0.5))


@rule("hardsigmoid")
def _hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3).clamp_(0, 6).div_(6)


@rule("silu_backward")
def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    share = sigmoid(x)
    return (1 - share).mul_(x).add_(1).mul_(share) * gradient


@rule("mish_backward")
def _mish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gate = tanh(_softplus(x))
    return ((1 - gate * gate) * sigmoid(x) * x + gate) * gradient


def _gelu_share(x: Tensor, approximate: str) -> Tensor:
    return _normal_share(x) if approximate == "none" else sigmoid((x * x * _GELU_CUBE + 1) * x * _GELU_SLOPE)


@rule("gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return _gelu_share(x, approximate).mul_(x)


@rule("gelu_backward")
def _gelu_backward(gradient: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    share = _gelu_share(x, approximate)
    if approximate == "none":
        slope = _bell(x).mul_(_PEAK)
    else:
        slope = (1 - share) * share * (x * x * (3 * _GELU_CUBE) + 1) * _GELU_SLOPE
    return slope.mul_(x).add_(share) * gradient


@rule("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, times(x, scale), expm1(times(x, input_scale)).mul_(alpha * scale))


@rule("elu_backward")
def _elu_backward(
    gradient: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    below = x + alpha * scale if is_result else exp(times(x, input_scale)).mul_(alpha * scale)
    return torch.where(x > 0, scale, times(below, input_scale)) * gradient


@rule("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    z = times(x, beta)
    return torch.where(z > threshold, x, log1p(exp(-z.abs())).add_(z.clamp_min(0)).div_(beta))


@rule("softplus_backward")
def _softplus_backward(gradient: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, 1, sigmoid(x * beta)) * gradient


@rule("glu")
def _glu(x: Tensor, axis: int = -1) -> Tensor:
    values, gates = x.chunk(2, axis)
    return values * sigmoid(gates)


@rule("glu_backward")
def _glu_backward(gradient: Tensor, x: Tensor, axis: int) -> Tensor:
    values, gates = x.chunk(2, axis)
    share = sigmoid(gates)
    return torch.cat([gradient * share, (1 - share) * share * values * gradient], axis)


# Unlike a maximum, a threshold gives the same zero on every CPU.
rule("relu")(lambda x: torch.threshold(x, 0, 0))
rule("relu_")(lambda x: torch.threshold_(x, 0, 0))
rule("sigmoid_backward")(lambda gradient, y: (1 - y).mul_(y) * gradient)
rule("tanh_backward")(lambda gradient, y: (1 - y * y) * gradient)
rule("silu")(lambda x: sigmoid(x).mul_(x))
rule("log_sigmoid_forward")(lambda x: (_softplus(-x, 1, math.inf).neg_(), x.new_empty(0)))
rule("log_sigmoid_backward")(lambda gradient, x, buffer: sigmoid(-x) * gradient)
rule("mish")(lambda x: tanh(_softplus(x)).mul_(x))
rule("hardsigmoid_backward")(lambda gradient, x: torch.where(x.abs() < 3, gradient / 6, 0))
rule("hardswish")(lambda x: _hardsigmoid(x).mul_(x))
rule("hardswish_backward")(lambda gradient, x: torch.where(x.abs() < 3, x / 3 + 0.5, x > 0) * gradient)
rule("celu")(lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha))


def _below_largest(x: Tensor, axis: int) -> Tensor:
    return (x - x.amax(axis, True).add_(0.0) if x.numel() else x.clone()).contiguous()


@rule("_softmax")
def _softmax(x: Tensor, axis: int, widens: bool = False) -> Tensor:
    powers = exp(_below_largest(x, axis))
    return powers.div_(total(powers, axis, True))


@rule("_safe_softmax")
def _safe_softmax(x: Tensor, axis: int, dtype: torch.dtype | None = None) -> Tensor:
    """It is 0 in a row that is all minus infinity."""
    x = x.to(dtype or x.dtype)
    powers = exp(x - x.amax(axis, True).clamp_min_(torch.finfo(x.dtype).min)).contiguous()
    return powers.div_(total(powers, axis, True).clamp_min_(1))


@rule("_log_softmax")
def _log_softmax(x: Tensor, axis: int, widens: bool = False) -> Tensor:
    shifted = _below_largest(x, axis)
    return shifted.sub_(log(total(exp(shifted), axis, True)))


@rule("_softmax_backward_data")
def _softmax_backward(gradient: Tensor, y: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return (gradient - total(gradient * y, axis, True)).mul_(y)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(gradient: Tensor, y: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return gradient - exp(y).mul_(total(gradient, axis, True))

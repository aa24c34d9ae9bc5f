"""The losses that torch has kernels for. The others consist of ordinary operators."""

import functools
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.exact.functions import exp, log, log1p
from parallel_trainer.exact.rules import array, aten, rule
from parallel_trainer.exact.sums import mean, total

_NONE, _MEAN = 0, 1  # reductions
_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12  # as in torch's binary_cross_entropy


def _reduced(losses: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses if reduction == _NONE else mean(losses) if reduction == _MEAN else total(losses)


def _spread(gradient: Tensor, slopes: Tensor, reduction: int) -> Tensor:
    return slopes * (gradient / slopes.numel() if reduction == _MEAN else gradient)


def _nll(kernel: Any, logs: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    losses, counts = kernel(logs, target, weight, _NONE, ignored)[0], target != ignored
    weights = counts.sum().to(logs.dtype) if weight is None else total(weight[target.long() * counts] * counts)
    if reduction == _NONE:
        return losses, weights
    return total(losses).div_(weights if reduction == _MEAN else 1), weights


def _nll_backward(
    kernel: Any, gradient: Tensor, logs: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, weights: Any
) -> Any:
    each = (gradient / weights if reduction == _MEAN else gradient).expand(target.shape).contiguous()
    return kernel(each, logs, target, weight, _NONE, ignored, weights)


for _name in ("nll_loss", "nll_loss2d"):
    rule(f"{_name}_forward")(functools.partial(_nll, getattr(aten, f"{_name}_forward").default))
    rule(f"{_name}_backward")(functools.partial(_nll_backward, getattr(aten, f"{_name}_backward").default))

rule("mse_loss")(lambda x, target, reduction=_MEAN: _reduced((x - target).square_(), reduction))
rule("mse_loss_backward")(lambda gradient, x, target, reduction: _spread(gradient, (x - target).mul_(2), reduction))


@rule("huber_loss")
def _huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    gap = (x - target).abs_()
    return _reduced(torch.where(gap < delta, gap * gap / 2, (gap - delta / 2) * delta), reduction)


@rule("huber_loss_backward")
def _huber_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return _spread(gradient, (x - target).clamp_(-delta, delta), reduction)


@rule("smooth_l1_loss")
def _smooth_l1(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Tensor:
    return _huber(x, target, reduction, beta).div_(beta) if beta else _reduced((x - target).abs_(), reduction)


@rule("smooth_l1_loss_backward")
def _smooth_l1_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return _spread(gradient, (x - target).div_(beta).clamp_(-1, 1) if beta else (x - target).sign_(), reduction)


@rule("binary_cross_entropy")
def _bce(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Tensor:
    if not all(array((own >= 0) & (own <= 1)).all() for own in (x, target)):
        raise RuntimeError("all elements of input and target should be between 0 and 1")
    losses = (target - 1) * log1p(-x).clamp_min_(_LEAST_LOG) - target * log(x).clamp_min_(_LEAST_LOG)
    return _reduced(losses, reduction, weight)


@rule("binary_cross_entropy_backward")
def _bce_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    slopes = (x - target).div_(((1 - x) * x).clamp_min_(_LEAST_VARIANCE))
    return _spread(gradient, slopes if weight is None else slopes * weight, reduction)


@rule("binary_cross_entropy_with_logits")
def _bce_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, of_positives: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    shared, positive = log1p(exp(-x.abs())), target if of_positives is None else target * of_positives
    losses = (shared - x.clamp_max(0)) * positive + (shared + x.clamp_min(0)) * (1 - target)
    return _reduced(losses, reduction, weight)

"""The built-in losses. Each gives `(sum, weight)`, so that shards add up to the unsplit batch's mean."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from parallel_trainer.errors import InputError


class CrossEntropy:
    """As `torch.nn.CrossEntropyLoss`: classes lie on axis 1, and targets are indices or probabilities."""

    def __init__(
        self, weight: Sequence[float] | None = None, ignore_index: int = -100, label_smoothing: float = 0.0
    ) -> None:
        if type(ignore_index) is not int:
            raise InputError("ignore_index must be a whole number.", "loss.args.ignore_index")
        if type(label_smoothing) not in (int, float) or not 0 <= label_smoothing <= 1:
            raise InputError("label_smoothing must be a number from 0 to 1.", "loss.args.label_smoothing")
        self._weight = _weights(weight, "weight")
        self._ignore_index = ignore_index
        self._smoothing = label_smoothing

    def __call__(self, output: Tensor, target: Tensor) -> tuple[Tensor, float]:
        output = _tensor(output)
        try:
            weight = None if self._weight is None else self._weight.to(output.device, output.dtype)
            total = functional.cross_entropy(
                output,
                target,
                weight,
                ignore_index=self._ignore_index,
                reduction="sum",
                label_smoothing=self._smoothing,
            )
        except (RuntimeError, IndexError, ValueError) as error:
            raise InputError(
                f"cross_entropy cannot score outputs of shape {tuple(output.shape)} against targets of shape "
                f"{tuple(target.shape)}: {error}\nGive the model one output, and loss.args.weight one number, "
                "for each class. For a single output, use binary_cross_entropy.",
                "loss",
            ) from None
        if target.is_floating_point():
            return total, target.numel() // target.shape[1]
        counts = target.ne(self._ignore_index)
        if self._weight is None:
            return total, int(counts.count_nonzero())
        return total, float(self._weight[target[counts].cpu()].sum())


class BinaryCrossEntropy:
    """As `torch.nn.BCEWithLogitsLoss`."""

    def __init__(self, pos_weight: float | Sequence[float] | None = None) -> None:
        self._pos_weight = _weights(pos_weight, "pos_weight")

    def __call__(self, output: Tensor, target: Tensor) -> tuple[Tensor, float]:
        output, target = _paired(output, target, "binary_cross_entropy")
        weight = None if self._pos_weight is None else self._pos_weight.to(output.device, output.dtype)
        total = functional.binary_cross_entropy_with_logits(output, target, pos_weight=weight, reduction="sum")
        return total, target.numel()


def mse(output: Tensor, target: Tensor) -> tuple[Tensor, float]:
    return functional.mse_loss(*_paired(output, target, "mse"), reduction="sum"), target.numel()


def l1(output: Tensor, target: Tensor) -> tuple[Tensor, float]:
    return functional.l1_loss(*_paired(output, target, "l1"), reduction="sum"), target.numel()


def _tensor(output: Any) -> Tensor:
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model gives a {type(output).__name__}, but the loss needs a tensor. "
            "Set model.output to the field or position to use.",
            "model",
        )
    return output.float() if output.dtype == torch.bfloat16 else output


def _paired(output: Any, target: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Give the output the target's shape. Broadcasting (N, 1) against (N,) would silently score N² pairs."""
    output = _tensor(output)
    if output.shape != target.shape:
        flat = output.ndim == 2 and output.numel() == target.numel() and len(output) == len(target)
        if not flat and output.squeeze().shape != target.squeeze().shape:
            raise InputError(
                f"{name} needs one output for each target, but outputs have the shape {tuple(output.shape)} "
                f"and targets {tuple(target.shape)}. Change the model's last layer, or the loss.",
                "loss",
            )
        output = output.reshape(target.shape)
    return output, target.to(output.dtype)


def _weights(values: float | Sequence[float] | None, name: str) -> Tensor | None:
    if values is None:
        return None
    listed = values if isinstance(values, Sequence) else [values]
    if not all(type(value) in (int, float) and 0 <= value < math.inf for value in listed):
        raise InputError(f"{name} is {values}, but must be numbers of 0 or more.", f"loss.args.{name}")
    return torch.tensor(listed, dtype=torch.float64)

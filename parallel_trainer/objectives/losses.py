"""The built-in losses. Each gives `(sum, weight)` or a value per row, so that shards add up to the unsplit batch.

`weights`, where a loss takes them, are the rows' weights from `data.weights`. With `skip_missing`, targets that are NaN
do not count. Training sets it if its targets have any; rows that are only scored are looked at.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from parallel_trainer.objectives.reading import can_read, require_in_traces
from parallel_trainer.objectives.terms import Weight, spread, weight_of
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.transfers import upload

_ROUNDING = 1e-3
_FEW_CLASSES = 32


class _ClassWeights(NamedTuple):
    values: Tensor

    def like(self, output: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return upload(self.values.to(dtype or output.dtype), output.device)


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

    def __call__(self, output: Tensor, target: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Weight]:
        output = output_tensor(output)
        if isinstance(target, Tensor) and target.is_floating_point():
            check_unit_range(target, "cross_entropy", "class indices as whole numbers, or probabilities")
        is_plain = self._is_plain(output, target)
        try:
            weight = None if self._weight is None else self._weight.like(output)
            if is_plain:
                total = _cross_entropy(output, target, weight, self._smoothing, is_summed=weights is None)
            else:
                total = functional.cross_entropy(
                    output,
                    target,
                    weight,
                    ignore_index=self._ignore_index,
                    reduction=_reduction(weights),
                    label_smoothing=self._smoothing,
                )
        except (RuntimeError, IndexError, ValueError) as error:
            raise InputError(
                f"cross_entropy cannot score outputs of shape {tuple(output.shape)} against targets of shape "
                f"{tuple(target.shape)}: {error}\nGive the model one output, and loss.args.weight one number, "
                "for each class, on axis 1. For a single output, use binary_cross_entropy.",
                "loss",
            ) from None
        if target.is_floating_point():
            return _summed(total, weights, target.numel() // target.shape[1])
        if is_plain and self._weight is None:
            return _summed(total, weights, len(target))
        counts = target.ne(self._ignore_index)
        if weights is not None:
            shares = counts if weight is None else weight[target * counts] * counts
            return (total * spread(weights, total)).sum(), weight_of(shares * spread(weights, total))
        if self._weight is None:
            return total, weight_of(counts)
        if can_read(target):
            return total, weight_of(self._weight.values[target[counts]])
        if target.is_cpu:  # zeros for ignored rows would change the order of that sum
            require_in_traces(counts)
            return total, weight_of(self._weight.values.gather(0, target.reshape(-1)))
        return total, weight_of(self._weight.like(output, torch.float64)[target * counts] * counts)

    def _is_plain(self, output: Tensor, target: Tensor) -> bool:
        """Tell training on a CPU with one class for each row. A trace leaves a shard with an ignored row."""
        if not (output.requires_grad and output.is_cpu and isinstance(target, Tensor)) or self._ignore_index >= 0:
            return False
        fits = output.ndim == 2 and target.shape == output.shape[:1] and target.dtype == torch.int64
        fits = fits and (self._weight is None or self._weight.values.shape == output.shape[1:])
        return fits and not (can_read(target) and target.numpy().min(initial=0) < 0)


def _cross_entropy(
    output: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, *, is_summed: bool
) -> Tensor:
    """Made of operators that a stack can batch. With few classes, the vectorised axis is that of the rows."""
    axis = 0 if output.shape[1] < _FEW_CLASSES else 1
    logs = (output if axis else output.t()).log_softmax(axis)
    if weight is not None:
        logs = logs * weight.unsqueeze(1 - axis)
    own = logs.gather(axis, target.unsqueeze(axis)).squeeze(axis)
    if smoothing:
        own = own * (1 - smoothing) + logs.sum(axis) * (smoothing / output.shape[1])
    return -(own.sum() if is_summed else own)


class BinaryCrossEntropy:
    """As `torch.nn.BCEWithLogitsLoss`."""

    def __init__(self, pos_weight: float | Sequence[float] | None = None, *, skip_missing: bool = False) -> None:
        self._skip_missing = skip_missing
        self._pos_weight = _weights(pos_weight, "pos_weight")

    def __call__(self, output: Tensor, target: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Weight]:
        output, target = _paired(output, target, "binary_cross_entropy")
        weight = None if self._pos_weight is None else self._pos_weight.like(output)

        def function(output: Tensor, target: Tensor, reduction: str) -> Tensor:
            check_unit_range(target, "binary_cross_entropy", "targets")
            return functional.binary_cross_entropy_with_logits(output, target, pos_weight=weight, reduction=reduction)

        return _by_element(function, output, target, weights, self._skip_missing)


def mse(
    output: Tensor, target: Tensor, weights: Tensor | None = None, *, skip_missing: bool = False
) -> tuple[Tensor, Weight]:
    return _by_element(functional.mse_loss, *_paired(output, target, "mse"), weights, skip_missing)


def l1(
    output: Tensor, target: Tensor, weights: Tensor | None = None, *, skip_missing: bool = False
) -> tuple[Tensor, Weight]:
    return _by_element(functional.l1_loss, *_paired(output, target, "l1"), weights, skip_missing)


def _by_element(
    function: Callable[..., Tensor], output: Tensor, target: Tensor, weights: Tensor | None, skip_missing: bool
) -> tuple[Tensor, Weight]:
    if not (skip_missing or (not output.requires_grad and can_read(target) and target.isnan().any())):
        return _summed(function(output, target, reduction=_reduction(weights)), weights, target.numel())
    shares = target.isnan().logical_not().to(output.dtype)
    shares = shares if weights is None else shares * spread(weights, shares)
    return (function(output, target.nan_to_num(), reduction="none") * shares).sum(), weight_of(shares)


class CosineEmbedding:
    """For each row, the sum over its slots of `torch.nn.CosineEmbeddingLoss`, with the row's outcome in every slot.

    The target is a dict of `embeddings` and `outcomes`. Or the model gives a pair (predictions, embeddings), and
    the target is the outcomes. Both are (rows, slots, size) or (rows, size); an outcome above 0 means alike.
    """

    def __init__(self, margin: float = 0.25) -> None:
        if type(margin) not in (int, float) or not -1 <= margin <= 1:
            raise InputError("margin must be a number from -1 to 1.", "loss.args.margin")
        self._margin = margin

    def __call__(self, output: Any, target: Any) -> Tensor:
        if isinstance(target, Mapping) and {"embeddings", "outcomes"} <= target.keys():
            output, target = (output, target["embeddings"]), target["outcomes"]
        if not isinstance(output, tuple | list) or len(output) != 2 or output[0].shape != output[1].shape:
            raise InputError(
                "cosine_embedding needs predictions and embeddings of one shape. Set data.targets to "
                "{embeddings: NAME, outcomes: NAME}, or have the model give both as a pair.",
                "loss",
            )
        rows, size = len(target), output[0].shape[-1]
        first, second = (output_tensor(side).reshape(-1, size) for side in output)
        outcomes = torch.where(target.reshape(rows) > 0, 1, -1).repeat_interleave(len(first) // rows)
        losses = functional.cosine_embedding_loss(first, second, outcomes, self._margin, reduction="none")
        return losses.view(rows, -1).sum(dim=1)


class FromModel:
    """Declares that the model computes its own loss, in any form that a loss may return.

    `field` is where its output holds that. Without it the whole output is the loss in training, and the
    predictions in evaluation. `targets_as` is the keyword under which `forward` is given the target.
    """

    def __init__(self, field: str | int | None = None, targets_as: str | None = None) -> None:
        self.field = field
        self.targets_as = targets_as


def _reduction(weights: Tensor | None) -> str:
    return "sum" if weights is None else "none"


def _summed(total: Tensor, weights: Tensor | None, count: int) -> tuple[Tensor, Weight]:
    if weights is None:
        return total, count
    return (total * spread(weights, total)).sum(), weight_of(weights, count // len(weights))


def check_unit_range(target: Tensor, loss: str, needed: str) -> None:
    """On a GPU this would wait for the device, so there the rehearsal alone checks."""
    if target.is_cpu and not can_read(target):
        require_in_traces((target >= 0) & (target <= 1))
    elif target.is_cpu and target.numel():
        low, high = map(float, torch.aminmax(target.detach()))
        if low < -_ROUNDING or high > 1 + _ROUNDING:
            message = f"{loss} needs {needed} from 0 to 1, but is given values from {low:g} to {high:g}."
            raise InputError(f"{message} Recode the targets, or choose another loss.", "loss")


def output_tensor(output: Any) -> Tensor:
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model gives a {type(output).__name__}, but the loss needs a tensor. "
            "Set model.output to the field or position to use.",
            "model",
        )
    return output.float() if output.dtype == torch.bfloat16 else output


def _paired(output: Any, target: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Give the output the target's shape. Broadcasting (N, 1) against (N,) would silently score N² pairs."""
    output = output_tensor(output)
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


def _weights(values: float | Sequence[float] | None, name: str) -> _ClassWeights | None:
    if values is None:
        return None
    listed = values if isinstance(values, Sequence) else [values]
    if not all(type(value) in (int, float) and 0 <= value < math.inf for value in listed):
        raise InputError(f"{name} is {values}, but must be numbers of 0 or more.", f"loss.args.{name}")
    return _ClassWeights(torch.tensor(listed, dtype=torch.float64))

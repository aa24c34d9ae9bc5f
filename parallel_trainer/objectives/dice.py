"""The Dice coefficient of masks, row by row: as a loss on probabilities, and as a metric on decisions.

Outputs are logits (rows, classes, …). Targets are class indices (rows, …) or, for one or several independent
masks, 0 and 1 in the outputs' shape.
"""

import torch
from torch import Tensor

from parallel_trainer.objectives.losses import check_unit_range, output_tensor
from parallel_trainer.support.errors import InputError


def dice_loss(output: Tensor, target: Tensor, smooth: float = 1.0, background: bool = False) -> Tensor:
    """One minus the soft Dice, averaged over the classes; over class 0 too if `background`."""
    found, truth = _masks(output_tensor(output), target, background, hard=False)
    return 1 - ((2 * (found * truth).sum(2) + smooth) / (found.sum(2) + truth.sum(2) + smooth)).mean(1)


def dice(outputs: Tensor, targets: Tensor, background: bool = False) -> Tensor:
    """Averaged over the classes, as the loss is. A class that is rightly absent scores 1."""
    found, truth = _masks(output_tensor(outputs), targets, background, hard=True)
    shared, sizes = (found & truth).sum(2).double(), found.sum(2) + truth.sum(2)
    return torch.where(sizes > 0, 2 * shared / sizes, 1).mean(1)


def _masks(logits: Tensor, target: Tensor, background: bool, *, hard: bool) -> tuple[Tensor, Tensor]:
    """Return predicted and true masks, as (rows, classes, places)."""
    rows = len(logits)
    if logits.ndim > 2 and logits.numel() == target.numel():
        logits = logits.reshape(rows, logits.shape[1] if logits.ndim > target.ndim or logits.ndim > 3 else 1, -1)
        truth = target.reshape(logits.shape)
        check_unit_range(truth, "Dice", "masks")
        return (logits > 0, truth > 0.5) if hard else (logits.sigmoid(), truth)
    if (
        logits.ndim < 3
        or logits[:, 0].numel() != target.numel()
        or (target.is_cpu and not 0 <= target.min() <= target.max() < logits.shape[1])
    ):
        raise InputError(
            f"Dice cannot score outputs of shape {tuple(logits.shape)} against targets of shape {tuple(target.shape)}. "
            "Give a map of logits for each class, and a mask of class indices from 0."
        )
    logits = logits.flatten(2)
    classes = torch.arange(int(not background), logits.shape[1], device=logits.device)[:, None]
    found = logits.argmax(1, keepdim=True) == classes if hard else logits.softmax(1)[:, int(not background) :]
    return found, target.reshape(rows, 1, -1) == classes

"""Losses and metrics for outputs in space: the Dice coefficient of masks, and the position error of poses.

For Dice, outputs are logits (rows, classes, …). Targets are class indices (rows, …) or, for one or several independent
masks, 0 and 1 in the outputs' shape. The loss takes probabilities, and the metric decisions, row by row.
"""

from collections.abc import Mapping
from typing import Any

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


def mpjpe(
    outputs: Any, targets: Any, weights: Tensor | None = None, root: int = 0, key: str = "joints", valid: str = "valid"
) -> dict[str, Any]:
    """Return the mean over joints of each joint's mean error, and those by joint. Both poses are moved to their root.

    Poses are (rows, joints, axes), or dicts that hold them under `key`. The targets' dict may say under `valid`
    which joints count. A joint that never counts is left out.
    """
    found, truth = (side.get(key) if isinstance(side, Mapping) else side for side in (outputs, targets))
    if found is None or truth is None or truth.ndim != 3 or found.numel() != truth.numel() or root >= truth.shape[1]:
        raise InputError(
            f'mpjpe needs outputs and targets of the shape (rows, joints, axes), alone or under the key "{key}", '
            f"with a joint {root}. Check the model's output, and the metric's args key and root.",
            "metrics",
        )
    errors = found.reshape(truth.shape).double() - truth
    distances = torch.linalg.vector_norm(errors - errors[:, root, None], dim=2)
    counts = torch.ones_like(distances)
    if isinstance(targets, Mapping) and valid in targets:
        counts = (targets[valid].reshape(distances.shape) > 0).double()
    if weights is not None:
        counts = counts * weights[:, None]
    by_joint = (distances * counts).sum(0) / counts.sum(0)
    return {"": by_joint.nanmean(), "joint": by_joint}

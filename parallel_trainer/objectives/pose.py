"""The mean per-joint position error."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.support.errors import InputError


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

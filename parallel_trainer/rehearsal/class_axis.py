"""Finds the axis on which outputs for tokens or pixels have their classes."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from parallel_trainer.objectives.terms import totals_of
from parallel_trainer.rehearsal.findings import Findings
from parallel_trainer.rehearsal.passes import differing_terms
from parallel_trainer.training.protocol import Subset
from parallel_trainer.training.shard.forward import score
from parallel_trainer.training.trial import Trial


def find_class_axis(trial: Trial, model: nn.Module, output: Any, target: Any, findings: Findings) -> None:
    config = trial.config
    if config.data.task != "classification" or config.sequences or config.model.class_axis:
        return
    if not (isinstance(output, Tensor) and isinstance(target, Tensor) and output.ndim > 2):
        return
    axes = [axis for axis in (1, -1) if output.shape == target.shape or output.select(axis, 0).shape == target.shape]
    if len(axes) > 1:
        is_built_in = config.loss is not None and config.loss.is_built_in and config.loss.name != "model"
        axes = (
            [1]
            if is_built_in
            else [axis for axis in axes if _takes_softmax_along(axis, trial, model, output, target)] or axes
        )
    if len(axes) == 1:
        findings.class_axis = axes[0]
    elif axes and output.shape != target.shape:
        findings.warn(
            f"Outputs of shape {tuple(output.shape[1:])} may have their classes first or last. Metrics and "
            "predictions take them to be first. Set model.class_axis to 1, or else to -1."
        )


def _takes_softmax_along(axis: int, trial: Trial, model: nn.Module, output: Tensor, target: Tensor) -> bool:
    """A softmax does not change when the same is added to all its inputs."""
    with suppress(Exception):
        shifted = output + torch.randn_like(output.narrow(axis, 0, 1))
        before, after = (
            totals_of(score(trial, model, one, target.clone(), len(one), None, Subset.HELD_OUT))
            for one in (output, shifted)
        )
        return not differing_terms(before, after)
    return False

"""Cheaper ways to the same bits, for steps that torch computes with needless work."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.support import private_api
from parallel_trainer.training.gradients.trace.program import Step, Trace, View, name_of, views_in
from parallel_trainer.training.model.masks import draw_scaled_mask

_ATEN = torch.ops.aten
_ARITHMETIC = frozenset("add add_ div div_ mul mul_ sub sub_".split())

NewBlock = Callable[[], int]


def with_shortcuts(trace: Trace) -> Trace:
    new_block = trace.new_blocks().__next__
    steps: list[Step] = []
    for step in trace.steps:
        if steps and (dropout := _as_dropout(steps[-1], step)):
            steps[-1] = dropout
        else:
            steps += _cheaper(step, new_block)
    return replace(trace, steps=steps)


def _as_dropout(draw: Step, scaling: Step) -> Step | None:
    """Dropout draws a mask, and then divides it by the rate."""
    if draw.function is not _ATEN.bernoulli_.float or draw.kwargs:
        return None
    mask, rate = draw.args[0], draw.args[1] if len(draw.args) > 1 else 0.5
    if (
        name_of(scaling.function) != "div_"
        or scaling.args != (mask, rate)
        or not (_takes_a_number(scaling) and mask.is_dense)
    ):
        return None
    number = np.float32 if mask.dtype == torch.float32 else np.float64
    return replace(draw, function=draw_scaled_mask, args=(mask.flat, rate, number(1) / number(rate)))


def _cheaper(step: Step, new_block: NewBlock) -> Iterator[Step]:
    name = name_of(step.function)
    if name == "_safe_softmax" and len(step.args) == 2 and not step.kwargs:
        yield replace(step, function=_safe_softmax)
    elif name in _ARITHMETIC and _takes_a_number(step):
        # Torch would wrap the number in a new tensor, and convert that, at each call.
        operator = getattr(_ATEN, name).Tensor
        yield replace(
            step, function=operator, args=(step.args[0], torch.tensor(step.args[1], dtype=step.args[0].dtype))
        )
    elif name == "max_pool2d_with_indices_backward" and step.args[0].strides != step.args[-1].strides:
        # With a gradient that lies otherwise than the indices, as after `flatten`, the kernel takes 8 times as long.
        gradient, laid_out = step.args[0], replace(step.args[-1], block=new_block(), offset=0, dtype=step.args[0].dtype)
        yield laid_out.allocation()
        yield Step(_ATEN.copy_.default, (laid_out, gradient), writes=(laid_out.block,))
        yield replace(step, args=(laid_out, *step.args[1:]))
    else:
        yield step


def _takes_a_number(step: Step) -> bool:
    if len(step.args) != 2 or step.kwargs or not isinstance(step.args[0], View):
        return False
    types = {view.dtype for view in [step.args[0], *views_in(step.results)]}
    is_exact = type(step.args[1]) is float or (type(step.args[1]) is int and abs(step.args[1]) < 2**24)
    return is_exact and types in ({torch.float32}, {torch.float64})


def _safe_softmax(scores: Tensor, axis: int) -> Any:
    """Attention's softmax differs from the plain one only in rows that are all masked, which give NaN in that."""
    shares = torch.softmax(scores, axis)
    return private_api.safe_softmax(scores, axis) if shares.sum().isnan() else shares

"""Saves and restores a `torch.optim` optimizer exactly, with any optimizer that it wraps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.optim.state_packing import pack, unpack
from parallel_trainer.support.nested import group_of, prefixed


def packed_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """SAM's own `state_dict` leaves out the momentum, which its base optimizer holds."""
    return _packed(optimizer) | prefixed(**{name: packed_state(inner) for name, inner in _wrapped(optimizer).items()})


def load_exactly(optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor]) -> None:
    wrapped = {name: inner for name, inner in _wrapped(optimizer).items() if group_of(tensors, name)}
    shared = [
        (inner, key)
        for inner in wrapped.values()
        for key in ("param_groups", "state")
        if getattr(inner, key) is getattr(optimizer, key)
    ]
    for name, inner in wrapped.items():
        load_exactly(inner, group_of(tensors, name))
    _load(optimizer, tensors)
    for inner, key in shared:  # loading replaces both
        setattr(inner, key, getattr(optimizer, key))


def _wrapped(optimizer: torch.optim.Optimizer) -> dict[str, torch.optim.Optimizer]:
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, torch.optim.Optimizer)}


def _packed(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return pack([type(optimizer).__name__, _settings(optimizer), optimizer.state_dict()], "optimizer")


def _settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Loading a state adds one key to the defaults, which must not make a resumed run's checkpoint differ."""
    return {key: value for key, value in optimizer.defaults.items() if key != "differentiable"}


def _load(optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor]) -> None:
    """Load a state without what `load_state_dict` does to it: it casts each tensor to its parameter's type."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    kind, defaults, saved = unpack(tensors, parameters[0].device)
    sizes = ([len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups))
    if kind != type(optimizer).__name__ or next(sizes) != next(sizes):
        raise KeyError(f"state of {type(optimizer).__name__} for these layers")
    changed = {key: value for key, value in _settings(optimizer).items() if defaults.get(key) != value}
    optimizer.load_state_dict(saved)
    for group in optimizer.param_groups:  # a warm start's own settings win over those of the run that it follows
        group.update(changed)
    for index, state in saved["state"].items():
        if isinstance(index, int):
            parameter = parameters[index]
            optimizer.state[parameter] = {
                name: torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                if isinstance(value, Tensor) and value.ndim > 1 and value.shape == parameter.shape
                else value
                for name, value in state.items()
            }

"""The state of a `torch.optim` object as named tensors, which a checkpoint holds exactly and unpickled."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import group_of, prefixed

_STRUCTURE = "structure"


def pack(state: Any, key: str) -> dict[str, Tensor]:
    """Return the tensors in `state`, numbered, and all else as the bytes of JSON. `key` names its owner."""
    tensors: dict[str, Tensor] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[str(len(tensors))] = value.detach()
            return {"tensor": [str(len(tensors) - 1), value.device.type != "cpu"]}
        if isinstance(value, Mapping):
            items = [[describe(name), describe(item)] for name, item in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": items}
        if isinstance(value, list | tuple):
            return {"tuple" if isinstance(value, tuple) else "list": list(map(describe, value))}
        if value is None or isinstance(value, bool | int | float | str | np.generic):
            return value.item() if isinstance(value, np.generic) else value
        raise InputError(
            f"The state of the {key} holds a {type(value).__name__}, which a checkpoint cannot store. "
            "Have its state_dict() give only tensors, numbers, text, lists and dicts.",
            key,
        )

    structure = bytearray(json.dumps(describe(state)).encode())
    return tensors | {_STRUCTURE: torch.frombuffer(structure, dtype=torch.uint8)}


def unpack(tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    """Return a copy of what was packed."""

    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "tensor":
            return tensors[content[0]].to(device if content[1] else "cpu", copy=True)
        if kind in ("dict", "counter"):
            items = {build(name): build(item) for name, item in content}
            return Counter(items) if kind == "counter" else items
        return (tuple if kind == "tuple" else list)(map(build, content))

    return build(json.loads(tensors[_STRUCTURE].cpu().numpy().tobytes()))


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

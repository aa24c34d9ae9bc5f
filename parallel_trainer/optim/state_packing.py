"""The state of a `torch.optim` object as named tensors, so that a checkpoint holds it exactly and unpickled."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.support.errors import InputError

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

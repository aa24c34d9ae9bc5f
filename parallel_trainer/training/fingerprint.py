"""A fold's fingerprint. docs/run-folder.md spells out the bytes, so that anyone can compute it from the files."""

import hashlib
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.training.outputs import leaves

assert sys.byteorder == "little"


def fingerprint(state_dict: Mapping[str, Tensor], outputs: Any = None) -> str:
    """Return the SHA-256 of a model's weights and buffers and, if given, its held-out outputs."""
    tensors = {f"weights/{name}": tensor for name, tensor in state_dict.items()}
    tensors |= {name: torch.from_numpy(array) for name, array in leaves(outputs, "outputs")}
    digest = hashlib.sha256()
    hash_tensors(digest, tensors)
    return digest.hexdigest()


def hash_tensors(digest: Any, tensors: Mapping[str, Tensor]) -> None:
    """Feed the sorted names, types, shapes and row-major bytes of `tensors` to a hash object."""
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        kind, shape = str(tensor.dtype).removeprefix("torch."), ",".join(map(str, tensor.shape))
        digest.update(f"{name}\0{kind}\0{shape}\0".encode())
        if tensor.numel():
            digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)

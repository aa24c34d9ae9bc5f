"""A fold's fingerprint. docs/run-folder.md spells out the bytes, so that anyone can compute it from the files."""

import hashlib
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.support.nested import leaves
from parallel_trainer.training.types.spool import in_blocks

assert sys.byteorder == "little"


def fingerprint(state_dict: Mapping[str, Tensor], outputs: Any = None) -> str:
    """Return the SHA-256 of a model's weights and buffers and, if given, its held-out outputs."""
    digest = hashlib.sha256()
    for name, array in sorted(leaves(outputs, "outputs")):
        digest.update(_heading(name, array.dtype, array.shape))
        for _, block in in_blocks(array):
            digest.update(block.tobytes())
    hash_tensors(digest, {f"weights/{name}": tensor for name, tensor in state_dict.items()})
    return digest.hexdigest()


def hash_tensors(digest: Any, tensors: Mapping[str, Tensor]) -> None:
    """Feed the sorted names, types, shapes and row-major bytes of `tensors` to a hash object."""
    for name in sorted(tensors):
        digest.update(_heading(name, tensors[name].dtype, tensors[name].shape))
        digest.update(bytes_of(tensors[name]))


def bytes_of(tensor: Tensor) -> bytes | memoryview:
    """Return the values in row-major order, without a copy if they lie so."""
    if not tensor.numel():
        return b""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _heading(name: str, dtype: object, shape: tuple[int, ...]) -> bytes:
    return f"{name}\0{str(dtype).removeprefix('torch.')}\0{','.join(map(str, shape))}\0".encode()

"""Named tensors as safetensors files."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from parallel_trainer.storage.atomic import unreadable, writing
from parallel_trainer.training.fingerprint import bytes_of
from parallel_trainer.training.model.saved_state import from_stored, to_storable


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: dict[str, str] | None = None,
    *,
    keep_old_as: Path | None = None,
) -> None:
    """Write one tensor after another. safetensors' own writer would need a copy of all that share memory."""
    stored = to_storable(tensors)
    empty = {name: torch.empty(0, dtype=tensor.dtype) for name, tensor in stored.items()}
    entries, offset = json.loads(safetensors.torch.save(empty)[8:]), 0  # their order, and the names of their types
    for name, entry in entries.items():
        entry.update(shape=stored[name].shape, data_offsets=[offset, offset := offset + stored[name].nbytes])
    header = json.dumps(
        {"__metadata__": metadata or {"format": "pt"}, **entries}, separators=(",", ":"), ensure_ascii=False
    ).encode()
    header += b" " * (-len(header) % 8)
    with writing(path, keep_old_as=keep_old_as) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in entries:
            file.write(bytes_of(stored[name]))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return from_bytes(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise unreadable(path, error) from None


def as_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    copies = {name: one.cpu().clone(memory_format=torch.contiguous_format) for name, one in tensors.items()}
    return safetensors.torch.save(to_storable(copies))


def from_bytes(content: bytes) -> dict[str, Tensor]:
    return from_stored(safetensors.torch.load(content))

"""Named tensors as safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from parallel_trainer.runs.atomic import unreadable, write_bytes
from parallel_trainer.training.model.saved_state import from_stored, to_storable


def encode(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # Copies: safetensors refuses tensors that share memory, as tied weights and views of a flat vector do.
    copies = {name: tensor.detach().contiguous().to("cpu", copy=True) for name, tensor in tensors.items()}
    return safetensors.torch.save(to_storable(copies), metadata)


def decode(content: bytes) -> dict[str, Tensor]:
    return from_stored(safetensors.torch.load(content))


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write_bytes(path, encode(tensors, {"format": "pt"}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return decode(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise unreadable(path, error) from None

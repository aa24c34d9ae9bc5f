"""Tensors and a model's weights as safetensors files. Equal tensors give equal bytes.

A file of weights may leave out the frozen ones. Its metadata then names the files that hold them, and reading puts
the parts together. The metadata also has hashes of the rows and groups that the weights were trained on, so that a copy
of the file is still known not to be scored on them.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from parallel_trainer.data.row_hashes import Seen
from parallel_trainer.runtime.weights import from_stored, to_storable
from parallel_trainer.storage.files.atomic import storing, unreadable, writing
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.locks import file_lock
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.types.fingerprint import bytes_of, hash_tensors

_KEY = "frozen"  # in the metadata; its value is paths, with spaces between, from the file's folder or one above it
_SEEN = "trained_on"
_FOLDER = "frozen"
_LEVELS = 4  # from a snapshot up to its run


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: dict[str, str] | None = None,
    *,
    keep_old_as: Path | None = None,
) -> None:
    """Write one tensor after another, so that at most one is copied at a time.

    safetensors' own `serialize_file` will not do: it orders the metadata differently in each call, makes a file that
    only its owner can read, and gives no errno for a full disk.
    """
    stored = to_storable(tensors)
    empty = {name: torch.empty(0, dtype=tensor.dtype) for name, tensor in stored.items()}
    entries, offset = json.loads(safetensors.torch.save(empty)[8:]), 0  # their order, and the names of their types
    for name, entry in entries.items():
        entry.update(shape=stored[name].shape, data_offsets=[offset, offset + stored[name].nbytes])
        offset += stored[name].nbytes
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


class Weights(NamedTuple):
    tensors: Mapping[str, Tensor]
    rest: Sequence[str] = ()  # the files that hold the others
    seen: str | None = None  # `Seen.as_text()`


def without_frozen(flat_model: FlatModel, rest: Sequence[str]) -> Weights:
    state = flat_model.state_dict()
    frozen = flat_model.frozen.among(state)
    return Weights({name: tensor for name, tensor in state.items() if name not in frozen}, rest if frozen else ())


def store_frozen(run: Path, flat_model: FlatModel) -> list[str]:
    """Have the run hold the frozen weights, in files that are named after them. Return their paths within the run.

    Each layer has its own, since some differ from fold to fold: PEFT keeps a frozen copy of the head as it was drawn.
    """
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in flat_model.frozen.among(flat_model.state_dict()).items():
        layers.setdefault(name.rpartition(".")[0], {})[name] = tensor
    files = {f"{_FOLDER}/{_digest(layer)}.safetensors": layer for layer in layers.values()}
    folder = run / _FOLDER
    with storing(folder):
        folder.mkdir(exist_ok=True)
        with file_lock(folder / ".lock"):
            for name, layer in files.items():
                if not _is_whole(run / name):
                    write_tensors(run / name, layer)
    return list(files)


def write_weights(path: Path, weights: Weights, metadata: dict[str, str] | None = None) -> None:
    noted = {"format": "pt", **(metadata or {}), _KEY: " ".join(weights.rest), _SEEN: weights.seen}
    write_tensors(path, weights.tensors, {key: text for key, text in noted.items() if text})


def read_seen(path: Path) -> Seen | None:
    """Return None for a file that does not say."""
    with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError), safe_open(path, "pt") as file:
        return Seen.from_text(file.metadata()[_SEEN])
    return None


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return all the weights, from whichever files hold them."""
    damaged = damaged_frozen_files(path)
    if damaged:
        raise InputError(
            f"{path} leaves frozen weights to {damaged[0]}, which is missing or damaged. Keep both in their run "
            "folder, and run the command that trained it again, which repairs it."
        )
    return {name: tensor for file in [*frozen_files(path), path] for name, tensor in read_tensors(file).items()}


def frozen_files(path: Path) -> list[Path]:
    """Return where the weights lie that a file leaves out, if it does."""
    with suppress(OSError, SafetensorError, KeyError, TypeError), safe_open(path, "pt") as file:
        names = [Path(name) for name in file.metadata()[_KEY].split()]
        if all(name.suffix == ".safetensors" and name.parent.as_posix() in (".", _FOLDER) for name in names):
            places = [[folder / name for folder in path.absolute().parents[:_LEVELS]] for name in names]
            return [next(filter(Path.exists, own), own[0]) for own in places]
    return []


def damaged_frozen_files(path: Path) -> list[Path]:
    return [own for own in frozen_files(path) if not (_is_whole(own) if own.parent.name == _FOLDER else own.exists())]


def _is_whole(path: Path) -> bool:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return path.stem == _digest({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    return False


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    hash_tensors(digest, tensors)
    return digest.hexdigest()

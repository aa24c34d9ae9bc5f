"""A model's weights in a file, which may leave out the frozen ones and name another file that holds them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from parallel_trainer.errors import InputError
from parallel_trainer.locks import file_lock
from parallel_trainer.storage.atomic import storing
from parallel_trainer.storage.tensor_files import read_tensors, write_tensors
from parallel_trainer.training.fingerprint import hash_tensors
from parallel_trainer.training.model.flat_model import FlatModel

_KEY = "frozen"  # in the metadata; its value is a path from the file's folder, or from one above it
_FOLDER = "frozen"
_LEVELS = 4  # from a snapshot up to its run


class Weights(NamedTuple):
    tensors: Mapping[str, Tensor]
    rest: str | None = None  # the file that holds the others


def without_frozen(flat_model: FlatModel, rest: str) -> Weights:
    state = flat_model.state_dict()
    frozen = flat_model.frozen.among(state)
    return Weights({name: tensor for name, tensor in state.items() if name not in frozen}, rest if frozen else None)


def store_frozen(run: Path, flat_model: FlatModel) -> str:
    """Have the run hold the frozen weights, in a file that is named after them. Return its path within the run."""
    frozen = flat_model.frozen.among(flat_model.state_dict())
    path = run / _FOLDER / f"{_digest(frozen)}.safetensors"
    with storing(path):
        path.parent.mkdir(exist_ok=True)
        with file_lock(path.parent / ".lock"):
            if not _is_whole(path):
                write_tensors(path, frozen)
    return path.relative_to(run).as_posix()


def write_weights(path: Path, weights: Weights, metadata: dict[str, str] | None = None) -> None:
    write_tensors(
        path, weights.tensors, {"format": "pt", **(metadata or {}), _KEY: weights.rest} if weights.rest else metadata
    )


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return all the weights, from both files if there are two."""
    if (rest := frozen_file(path)) is None:
        return read_tensors(path)
    if not rest.exists() or (rest.parent.name == _FOLDER and not _is_whole(rest)):
        raise InputError(
            f"{path} leaves its frozen weights to {rest}, which is missing or damaged. Keep both in their run folder, "
            "and run the command that trained it again, which mends it."
        )
    return read_tensors(rest) | read_tensors(path)


def frozen_file(path: Path) -> Path | None:
    """Return where the weights lie that a file leaves out, if it does."""
    with suppress(OSError, SafetensorError, KeyError, TypeError), safe_open(path, "pt") as file:
        name = Path(file.metadata()[_KEY])
        if name.suffix == ".safetensors" and name.parent.as_posix() in (".", _FOLDER):
            places = [folder / name for folder in path.absolute().parents[:_LEVELS]]
            return next(filter(Path.exists, places), places[0])
    return None


def lacks_frozen_part(path: Path) -> bool:
    return (rest := frozen_file(path)) is not None and not _is_whole(rest)


def _is_whole(path: Path) -> bool:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return path.stem == _digest({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    return False


def _digest(tensors: Mapping[str, Tensor]) -> str:
    hash_tensors(digest := xxhash.xxh3_128(), tensors)
    return digest.hexdigest()

"""Tells whose a fold's folder is, and whether its files are as they were written."""

from pathlib import Path

import xxhash

from parallel_trainer.errors import InputError
from parallel_trainer.storage.atomic import read_json, unreadable, write_json
from parallel_trainer.storage.fold_folder import FoldFolder
from parallel_trainer.storage.weight_files import damaged_frozen_files

KEPT_CURE = "The fold has been trained further since. Restore the file, or sweep all folds to that many epochs."

_BLOCK_BYTES = 2**22


def mark_as_of(folder: FoldFolder, experiment: str) -> None:
    if not folder.identity_file.exists():
        write_json(folder.identity_file, _identity(folder, experiment))


def is_of(folder: FoldFolder, experiment: str) -> bool | None:
    """None if the folder does not say, as those of the first release do not."""
    return read_json(folder.identity_file) == _identity(folder, experiment) if folder.identity_file.exists() else None


def refuse_foreign(folder: FoldFolder, experiment: str) -> None:
    if is_of(folder, experiment) is False:
        raise InputError(f"{folder.path} was trained for another experiment, trial or fold. Move it out of this run.")


def checksums(folder: FoldFolder) -> dict[str, str]:
    """Return what result.json notes of the files that hold a fold's result."""
    return {path.name: _checksum(path) for path in folder.result_parts}


def damaged_files(folder: FoldFolder, among: list[Path] | None = None) -> list[Path]:
    """Return the files of a finished fold that are missing or have changed. The first release noted no checksums."""
    if (result := folder.result()) is None or result.get("status") != "finished":
        return [folder.result_file] * (result is None and folder.result_file.exists())
    scored = [(folder.predictions, result.get("metrics")), (folder.test_predictions, result.get("test_metrics"))]
    unchecked = [folder.weights, folder.preprocessing, *(path for path, figures in scored if figures is not None)]
    expected = {folder.path / name: checksum for name, checksum in result.get("files", {}).items()}
    damaged = [
        path
        for path in expected or unchecked
        if path in (among or [path])
        and not (path.exists() and (_checksum(path) == expected[path] if expected else path.stat().st_size))
    ]
    if folder.weights in (among or [folder.weights]) and not damaged:
        damaged = damaged_frozen_files(folder.weights)[:1]
    return damaged + [folder.history_file] * (among is None and lacks_history(folder, result["epochs"]))


def lacks_history(folder: FoldFolder, epochs: int) -> bool:
    """It goes by the last line, since a warm start may begin at any epoch."""
    return [line["epoch"] for line in folder.history()[-1:]] != [epochs]


def _identity(folder: FoldFolder, experiment: str) -> dict[str, str]:
    return {"experiment": experiment, "place": f"{folder.path.parent.name}/{folder.path.name}"}


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    try:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    except OSError as error:
        raise unreadable(path, error) from None
    return digest.hexdigest()

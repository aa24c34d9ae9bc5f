"""data-digests.h5: a short hash of each row and column, so that `diff` can place a change in data that is gone."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.storage.files.arrays import read_arrays, write_arrays
from parallel_trainer.support.text import listing
from parallel_trainer.training.fold.trial import Trial

FILE = "data-digests.h5"

_MOST_VALUES = 2**24  # larger data is not read again for this
_MOST_PIECES = 2**14  # beyond that many rows, neighbours share a hash


def write_data_digests(folder: Path, trials: Mapping[int, Trial]) -> None:
    by_digest = {trial.source.description.digest: trial for trial in trials.values()}
    groups = {digest: group for digest, trial in by_digest.items() if (group := _group(trial))}
    if groups:
        write_arrays(folder / FILE, groups)


def changed_places(folders: tuple[Path, Path], digests: tuple[str, str]) -> list[str]:
    """Return a phrase for each array that differs between the data of two runs, as far as both recorded it."""
    a, b = (
        read_arrays(folder / FILE).get(digest) if (folder / FILE).exists() else None
        for folder, digest in zip(folders, digests, strict=True)
    )
    return [phrase for name in a if name in b for phrase in _compare(name, a[name], b[name])] if a and b else []


def input_hashes(source: Trial | tuple[Path, str]) -> np.ndarray | None:
    """Return a hash of each row's inputs: of a trial's data, or of a folder's data with some digest."""
    if isinstance(source, Trial):
        group = _group(source)
    else:
        group = read_arrays(source[0] / FILE).get(source[1], {}) if (source[0] / FILE).exists() else {}
    first = group.get("inputs", group.get("input 1"))
    return first["rows"] if first and len(first["rows"]) == first["shape"][0] else None


def _group(trial: Trial) -> dict[str, Any]:
    source, data = trial.source, trial.source.description
    if type(source) is not ArraySource or data.rows * sum(map(math.prod, data.input_shapes)) > _MOST_VALUES:
        return {}
    inputs = source.fetch(np.arange(data.rows), False, 0)[0]
    arrays = {f"input {at}" if len(inputs) > 1 else "inputs": array for at, array in enumerate(inputs, 1)}
    others = {"targets": data.targets.values, "groups": data.groups, "weights": data.weights}
    return {
        name: {
            "shape": array.shape,
            "rows": _hashes(array),
            "columns": _hashes(array.T) if array.ndim == 2 and array.shape[1] <= _MOST_PIECES else None,
        }
        for name, array in (arrays | others).items()
        if isinstance(array, np.ndarray) and array.size and not array.dtype.hasobject
    }


def _hashes(array: np.ndarray) -> np.ndarray:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    step = len(content) // len(array) * _piece(len(array))
    return np.array([xxhash.xxh32_intdigest(content[at : at + step]) for at in range(0, len(content), step)], np.uint32)


def _piece(rows: int) -> int:
    return -(-rows // _MOST_PIECES)


def _compare(name: str, a: Mapping[str, np.ndarray], b: Mapping[str, np.ndarray]) -> Iterator[str]:
    shapes = [tuple(side["shape"].tolist()) for side in (a, b)]
    if shapes[0] != shapes[1]:
        yield f"{name}: the shape {shapes[0]} → {shapes[1]}"
    elif rows := np.flatnonzero(a["rows"] != b["rows"]).tolist():
        size, count = _piece(shapes[0][0]), shapes[0][0]
        spans = rows if size == 1 else [f"{at * size}-{min(at * size + size, count) - 1}" for at in rows]
        places = [f"row{'s' * (len(rows) * size > 1)} {listing(spans)}"]
        if "columns" in a and (columns := np.flatnonzero(a["columns"] != b["columns"]).tolist()):
            places.append(f"column{'s' * (len(columns) > 1)} {listing(columns)}")
        yield f"{name}: {'; '.join(places)}"

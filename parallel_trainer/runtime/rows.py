"""The rows that an export is given, as the model's inputs: arrays, tables, a Dataset's items, or videos.

They are checked and read once, with the warnings that `predict` gives, and scaled anew for each fold.
"""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch

from parallel_trainer.runtime.arrays import LENGTHS, check_finite, cut, dense, object_array, padded
from parallel_trainer.runtime.batches import Assembly, Collate, as_pair, collated, dtype_of, stacked, with_target
from parallel_trainer.runtime.preprocessing import Json, doubtful_values, from_entry
from parallel_trainer.runtime.table import Table, category_indices, frame_table, named_table
from parallel_trainer.runtime.transformer import frame_of, unknown_labels
from parallel_trainer.runtime.windows import CENTRE, Cutter, Windowing, cropped
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

GIVEN = "the data"

ReadFile = Callable[[Any, Json], list[np.ndarray]]
"""From a path, or a DataFrame of images' paths, and export.json: an array for each input, or for each video."""


class Rows(Protocol):
    def shards(self, size: int) -> list[np.ndarray]:
        """Return the row numbers, cut as `predict` cuts them."""

    def inputs(self, preprocessing: Json) -> Callable[[np.ndarray], Any]:
        """Return a function from a shard to the inputs of the fold that has this preprocessing.json."""


def rows_of(
    given: Sequence[Any], preprocessing: Json, manifest: Json, collate: Collate | None, read_file: ReadFile
) -> Rows:
    """`given` are the arguments of `predict`, and `preprocessing` is any fold's."""
    entries, is_path = preprocessing["inputs"], isinstance(given[0], str | os.PathLike)
    if preprocessing["sequences"]:
        own = Windowing(**preprocessing["sequences"])
        return _Videos(read_file(given[0], manifest) if is_path else [_kept(video, own) for video in given], own)
    if not entries:
        if is_path:
            raise InputError("This run's rows came from a Dataset. Build one from the path, and give that.")
        return _Items(given, collate, has_targets=manifest["data"].get("targets") != [])
    given = list(map(dense, given))
    is_a_file = is_path or (preprocessing["images"] and hasattr(given[0], "columns"))
    if before := preprocessing["before_preprocess"]:
        return _Transformed(
            read_file(given[0], manifest)[0] if is_a_file else _as_given(given[0], before, manifest), before, collate
        )
    arrays = read_file(given[0], manifest) if is_a_file else _from_memory(given, entries, manifest)
    warn([*_other_shapes(arrays, preprocessing), *doubtful_values(arrays, entries)])
    return _Arrays(arrays, collate)


def warn(texts: Iterable[str]) -> None:
    for text in texts:
        warnings.warn(text, stacklevel=2)


class _Arrays:
    def __init__(self, arrays: list[np.ndarray], collate: Collate | None = None) -> None:
        self._arrays, self._collate = arrays, collate

    def shards(self, size: int) -> list[np.ndarray]:
        return cut(np.arange(len(self._arrays[0])), size)

    def inputs(self, preprocessing: Json) -> Callable[[np.ndarray], Any]:
        entries, dtype = preprocessing["inputs"], dtype_of(preprocessing["precision"])
        keywords = [entry["keyword"] for entry in entries] if "keyword" in entries[0] else None
        assembly = Assembly([entry["name"] for entry in entries], [entry["type"] for entry in entries], keywords)
        scalings = list(map(from_entry, entries))

        def read(rows: np.ndarray) -> Any:
            inputs = assembly.inputs([array[rows] for array in self._arrays], scalings, dtype)
            if self._collate is None:
                return inputs
            return collated(self._collate, (inputs, torch.zeros(len(rows), dtype=torch.int64)), len(rows), dtype)[0]

        return read


class _Transformed:
    """A DataFrame or an array, which goes through each fold's `data.preprocess` first."""

    def __init__(self, values: Any, entry: Json, collate: Collate | None) -> None:
        self._values, self._collate = values, collate
        if "columns" in entry:
            numbers = [np.zeros(len(values)) if own["text"] else values[own["name"]] for own in entry["columns"]]
            warn([*unknown_labels(values, entry), *doubtful_values([np.column_stack(numbers)], [entry])])

    def shards(self, size: int) -> list[np.ndarray]:
        return cut(np.arange(len(self._values)), size)

    def inputs(self, preprocessing: Json) -> Callable[[np.ndarray], Any]:
        return _Arrays([preprocessing["transformer"].apply(self._values.copy())], self._collate).inputs(preprocessing)


def _as_given(given: Any, entry: Json, manifest: Json) -> Any:
    if "columns" not in entry:
        return np.asarray(given[entry["name"]] if isinstance(given, Mapping) else given)
    names = [own["name"] for own in entry["columns"]]
    return frame_of(
        _table(given, entry["columns"], manifest), names, [own["name"] for own in entry["columns"] if own["text"]]
    )


class _Items:
    """A Dataset, or a list of its items. Arrays stand for a batch that is collated already."""

    def __init__(self, given: Sequence[Any], collate: Collate | None, *, has_targets: bool) -> None:
        self._given, self._collate, self._has_targets = given, collate, has_targets

    def shards(self, size: int) -> list[np.ndarray]:
        return cut(np.arange(len(self._given[0])), size)

    def inputs(self, preprocessing: Json) -> Callable[[np.ndarray], Any]:
        return lambda rows: self._read(rows, dtype_of(preprocessing["precision"]))

    def _read(self, rows: np.ndarray, dtype: torch.dtype) -> Any:
        first = self._given[0]
        if len(self._given) > 1 or hasattr(first, "__array__") or (isinstance(first, list) and _are_numbers(first[0])):
            return as_pair((tuple(torch.as_tensor(array)[rows] for array in self._given), None), dtype, GIVEN)[0]
        items = [first[row] for row in rows.tolist()]
        if self._collate is None:
            items = list(map(with_target, items)) if self._has_targets else [(item, 0) for item in items]
        return stacked(items, self._collate, dtype)[0]


class _Videos:
    """A frame is a row, and a shard's inputs are windows of frames. A stream has a shard for each video."""

    def __init__(self, videos: list[np.ndarray], own: Windowing) -> None:
        if own.crop:
            height, width = np.broadcast_to(own.crop, 2)
            videos = [cropped(video, CENTRE, height, width, flip=False) for video in videos]
        self._frames, self._own = _Arrays([np.ascontiguousarray(np.concatenate(videos))]), own
        self._cutter = Cutter(np.cumsum([0, *map(len, videos)]), own.length, own.step)

    def shards(self, size: int) -> list[np.ndarray]:
        starts = self._cutter.starts
        return np.split(np.arange(starts[-1]), starts[1:-1]) if self._own.streaming else self._frames.shards(size)

    def inputs(self, preprocessing: Json) -> Callable[[np.ndarray], Any]:
        read, cutter = self._frames.inputs(preprocessing), self._cutter
        return lambda rows: read(cutter.covering(rows) if self._own.streaming else cutter.ending(rows))


def _kept(video: Any, own: Windowing) -> np.ndarray:
    """Return a video's frames as far as the run keeps them, and in its order of colours."""
    frames = np.asarray(video)[:: own.every]
    if own.colours == "bgr":
        return frames[:, ::-1]
    return frames[:, None] if frames.ndim == 1 else frames


def _from_memory(given: Sequence[Any], entries: list[Json], manifest: Json) -> list[np.ndarray]:
    if len(given) == 1 and all("columns" in entry for entry in entries):
        table = _table(given[0], [column for entry in entries for column in entry["columns"]], manifest)
        return [_matrix(table, entry) for entry in entries]
    names = [entry["name"] for entry in entries]
    if len(given) == 1 and isinstance(given[0], Mapping):
        named = {name: given[0][name] for name in names if name in given[0]}
    else:
        order = names if len(given) == len(names) else [name for name in names if not name.endswith(LENGTHS)]
        named = dict(zip(order, given, strict=False)) if len(order) == len(given) else {}
    arrays = []
    for entry, name in zip(entries, names, strict=True):
        if name not in named:
            raise InputError(f"The model needs the arrays {listing(names)}. Give one argument for each.")
        if "columns" in entry:
            arrays.append(_matrix(_table(named[name], entry["columns"], manifest), entry))
            continue
        values = named[name]
        if name + LENGTHS in names and name + LENGTHS not in named:  # they follow from the rows themselves
            values, named[name + LENGTHS] = padded(object_array(list(map(np.asarray, values))), name)
        arrays.append(np.asarray(values))
        check_finite(arrays[-1], name, "DATA")
    return arrays


def _table(given: Any, columns: list[Json], manifest: Json) -> Table:
    options = SimpleNamespace(**{"missing": [], "decimal": None} | manifest["data"].get("table", {}))
    if hasattr(given, "columns"):
        table = frame_table(given, Path(GIVEN), options)
    else:
        table = named_table(_by_name(given, columns), Path(GIVEN), options)
    table.holds_new_rows = True
    return table


def _by_name(given: Any, columns: list[Json]) -> dict[str, np.ndarray]:
    if not isinstance(given, Mapping):
        if np.shape(given)[1:] != (len(columns),):
            raise InputError(f"The model needs the columns {listing(c['name'] for c in columns)}. Give them by name.")
        given = dict(zip((column["name"] for column in columns), np.asarray(given).T, strict=True))
    return {str(name): np.atleast_1d(cells) for name, cells in given.items()}


def _matrix(table: Table, entry: Json) -> np.ndarray:
    matrix = np.empty((table.rows, len(entry["columns"])))
    for at, known in enumerate(entry["columns"]):
        column = table.column(known["name"], "data.inputs")
        if "categories" in known:
            matrix[:, at], remarks = category_indices(column, known["categories"], GIVEN)
            warn(remarks)
        else:
            matrix[:, at] = column.numbers("data.inputs")
    return matrix


def _other_shapes(arrays: list[np.ndarray], preprocessing: Json) -> Iterator[str]:
    entries = preprocessing["inputs"]
    for entry, array, shape in zip(entries, arrays, preprocessing["input_shapes"], strict=False):
        free = int(any(other["name"] == entry["name"] + LENGTHS for other in entries))  # an axis of any length
        if "columns" not in entry and list(array.shape[1 + free :]) != shape[free:]:
            yield f'Rows of "{entry["name"]}" have the shape {array.shape[1:]}, but had {tuple(shape)} in training.'


def _are_numbers(row: Any) -> bool:
    return isinstance(row, int | float) or (isinstance(row, list) and all(map(_are_numbers, row)))

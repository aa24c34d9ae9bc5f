"""The rows that an export is given, in whichever form, as the model's inputs."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from parallel_trainer.data.arrays import LENGTHS, check_finite, object_array, padded
from parallel_trainer.data.preprocessing.assembly import Assembly, collated
from parallel_trainer.data.preprocessing.entries import from_entry
from parallel_trainer.data.preprocessing.ranges import far_values
from parallel_trainer.data.tables.categories import category_indices
from parallel_trainer.data.tables.dataframes import frame_table, named_table
from parallel_trainer.data.tables.table import Table
from parallel_trainer.data.user_batches import as_pair, stacked, with_target
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

_GIVEN = "the data"

Entry = dict[str, Any]


class Rows:
    """`given` are the arguments of `predict`. They are read once, and scaled for each fold."""

    def __init__(
        self,
        given: Sequence[Any],
        preprocessing: dict[str, Any],
        manifest: dict[str, Any],
        collate: Callable[..., Any] | None,
    ) -> None:
        self._given, self._collate, entries = given, collate, preprocessing["inputs"]
        self._has_targets = manifest["data"].get("targets") != []
        if not entries and isinstance(given[0], str | os.PathLike):
            raise InputError("This run's rows came from a Dataset. Build one from the path, and give that.")
        if isinstance(given[0], str | os.PathLike) or (preprocessing["images"] and hasattr(given[0], "columns")):
            self._arrays = _read(given[0], manifest)
        else:
            self._arrays = _from_memory(given, entries, manifest) if entries else []
        _warn([*_other_shapes(self._arrays, preprocessing), *far_values(self._arrays, entries)])
        self.count = len((self._arrays or given)[0])

    def reader(self, preprocessing: dict[str, Any]) -> Callable[[np.ndarray], Any]:
        """Return a function from row numbers to the inputs of the fold that has this preprocessing."""
        entries, dtype = preprocessing["inputs"], dtype_of(preprocessing)
        if not entries:
            return functools.partial(self._from_dataset, dtype=dtype)
        keywords = [entry["keyword"] for entry in entries] if "keyword" in entries[0] else None
        assembly = Assembly([e["name"] for e in entries], [e["type"] for e in entries], keywords)
        scalings = list(map(from_entry, entries))

        def read(rows: np.ndarray) -> Any:
            inputs = assembly.inputs([array[rows] for array in self._arrays], scalings, dtype)
            if self._collate is None:
                return inputs
            return collated(self._collate, (inputs, torch.zeros(len(rows), dtype=torch.int64)), len(rows), dtype)[0]

        return read

    def _from_dataset(self, rows: np.ndarray, dtype: torch.dtype) -> Any:
        """Arrays stand for a batch that is collated already."""
        first = self._given[0]
        if len(self._given) > 1 or hasattr(first, "__array__") or (isinstance(first, list) and _are_numbers(first[0])):
            return as_pair((tuple(torch.as_tensor(array)[rows] for array in self._given), None), dtype, _GIVEN)[0]
        items = [first[row] for row in rows.tolist()]
        if self._collate is None:
            items = list(map(with_target, items)) if self._has_targets else [(item, 0) for item in items]
        return stacked(items, self._collate, dtype)[0]


def dtype_of(preprocessing: dict[str, Any]) -> torch.dtype:
    return torch.float64 if preprocessing["precision"] == "float64" else torch.float32


@contextmanager
def importing_readers() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = "Reading a file needs charset-normalizer, filelock, h5py, pillow, pydantic, ruamel.yaml and xxhash."
        raise InputError(
            f"{message} Install them ({error.name} is missing), or give the rows as arrays or a DataFrame."
        ) from None


def _read(location: Any, manifest: dict[str, Any]) -> list[np.ndarray]:
    with importing_readers():
        from parallel_trainer.config.data import Data
        from parallel_trainer.config.schema import Config, Model
        from parallel_trainer.data.formats.open import open_arrays
        from parallel_trainer.data.inputs import Inputs, check_positions

    config = Config.model_construct(data=Data(path=_GIVEN, **manifest["data"]), model=Model(name="mlp"))
    with open_arrays(location if hasattr(location, "columns") else Path(location), "DATA", config.data) as file:
        check_positions(file.table, config.data, "DATA")
        inputs = Inputs(file, config, other_rows=True)
    _warn(inputs.warnings)
    return [entry.values for entry in inputs.each]


def _from_memory(given: Sequence[Any], entries: list[Entry], manifest: dict[str, Any]) -> list[np.ndarray]:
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
        check_finite(values := np.asarray(values), name, "DATA")
        arrays.append(values)
    return arrays


def _table(given: Any, columns: list[Entry], manifest: dict[str, Any]) -> Table:
    options: Any = SimpleNamespace(**{"missing": [], "decimal": None} | manifest["data"].get("table", {}))
    if hasattr(given, "columns"):
        table = frame_table(given, Path(_GIVEN), options)
    else:
        table = named_table(_by_name(given, columns), Path(_GIVEN), options)
    table.holds_new_rows = True
    return table


def _by_name(given: Any, columns: list[Entry]) -> dict[str, np.ndarray]:
    if not isinstance(given, Mapping):
        if np.shape(given)[1:] != (len(columns),):
            raise InputError(f"The model needs the columns {listing(c['name'] for c in columns)}. Give them by name.")
        given = dict(zip((column["name"] for column in columns), np.asarray(given).T, strict=True))
    return {str(name): np.atleast_1d(cells) for name, cells in given.items()}


def _matrix(table: Table, entry: Entry) -> np.ndarray:
    matrix = np.empty((table.rows, len(entry["columns"])))
    for at, known in enumerate(entry["columns"]):
        column = table.column(known["name"], "data.inputs")
        if "categories" in known:
            matrix[:, at], remarks = category_indices(column, known["categories"], _GIVEN)
            _warn(remarks)
        else:
            matrix[:, at] = column.numbers("data.inputs")
    return matrix


def _other_shapes(arrays: list[np.ndarray], preprocessing: dict[str, Any]) -> Iterator[str]:
    entries = [] if preprocessing["sequences"] else preprocessing["inputs"]
    for entry, array, shape in zip(entries, arrays, preprocessing["input_shapes"], strict=False):
        free = int(any(other["name"] == entry["name"] + LENGTHS for other in entries))  # an axis of any length
        if "columns" not in entry and list(array.shape[1 + free :]) != shape[free:]:
            yield f'Rows of "{entry["name"]}" have the shape {array.shape[1:]}, but had {tuple(shape)} in training.'


def _are_numbers(row: Any) -> bool:
    return isinstance(row, int | float) or (isinstance(row, list) and all(map(_are_numbers, row)))


def _warn(remarks: Iterable[str]) -> None:
    for remark in remarks:
        warnings.warn(remark, stacklevel=2)

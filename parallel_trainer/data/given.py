"""The data as the user gave it, for a `fit` or `data.preprocess`: arrays in their own type, and a table as a DataFrame.

Text, dates and missing values are the function's own affair. Numbers stand in for them in digests and in the search for
repeated rows.
"""

from typing import Any, NamedTuple

import numpy as np
import xxhash

from parallel_trainer.config.data import Data
from parallel_trainer.config.schema import Config
from parallel_trainer.data import row_metadata
from parallel_trainer.data.formats.open import ArrayFile
from parallel_trainer.data.inputs import Input, Inputs, check_role, default_columns
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.runtime.table import Column, Table, column_name
from parallel_trainer.runtime.transformer import frame_of
from parallel_trainer.support.errors import InputError

_KEY = "data.inputs"


class GivenRows(NamedTuple):
    inputs: Any
    targets: Any

    @property
    def types(self) -> list[str]:
        """What a function can tell of the rows, beside their values."""
        return [object_digest(_type_of(own)) for own in self]


class GivenInputs:
    """Takes the place of `Inputs`."""

    def __init__(self, file: ArrayFile, config: Config, *, other_rows: bool) -> None:
        data, table = config.data, file.table
        self.keywords, self.notes = data.keywords, list[str]()
        self.warnings = list(table.remarks) if table else []
        self.found: dict[str, Any] = {}
        if table is not None:
            table.holds_new_rows = other_rows
            self.given = self._frame(file, table, config)
            numbers = np.column_stack([_as_numbers(column) for _, column in self.given.items()])
            self.each = [Input(list(map(str, self.given.columns)), numbers, "float", {})]
            return
        self.each, given = [], []
        for name in data.input_names:
            check_role(name, [data.id], data.target_names)
            array, lengths = file.read(name, _KEY, preload=data.preload), file.lengths(name)
            given.append(array if file.objects is None or data.preprocess else file.objects[name])
            self.each.append(
                Input([name], _hashed(array) if array.dtype.kind == "U" else array, "float", None, lengths)
            )
            row_metadata.check_rows(array, name, len(self.each[0].values), _KEY)
        self.given = given[0] if len(given) == 1 else tuple(given)
        if data.keywords:
            self.given = dict(zip(data.keywords, given, strict=True))

    def _frame(self, file: ArrayFile, table: Table, config: Config) -> Any:
        import pandas as pd

        data = config.data
        if data.keywords:
            raise InputError("A fit gets a table as one DataFrame. Give data.inputs as a list of columns.", _KEY)
        names = table.expanded(data.input_names) if data.inputs else default_columns(table, data, config.split.column)
        columns = {name: table.column(name, _KEY) for name in names}
        for column in columns.values():
            check_role(column.name, [data.id], table.expanded(data.target_names))
        self.found["inputs"] = names
        if file.objects is not None and not data.preprocess:
            return _columns_of(file.objects, table, [column.name for column in columns.values()])
        texts = [name for name, own in columns.items() if own.kind in ("text", "date") and not table.holds_new_rows]
        self.found["categorical"] = texts = list(dict.fromkeys([*data.categorical, *texts]))
        if data.preprocess:
            return frame_of(table, names, texts)
        return pd.DataFrame({name: _typed(column, is_text=name in texts) for name, column in columns.items()})


def given_rows(file: ArrayFile, config: Config, inputs: Inputs | GivenInputs, *, labelled: bool) -> GivenRows:
    rows = len(inputs.each[0].values)
    targets = _targets(file, config, rows) if labelled and config.data.target_names else None
    return GivenRows(inputs.given if isinstance(inputs, GivenInputs) else inputs.each[0].values, targets)


def rows_of(values: Any, rows: np.ndarray) -> Any:
    """Return a copy of these rows, in the same type."""
    if isinstance(values, tuple):
        return tuple(rows_of(own, rows) for own in values)
    if isinstance(values, dict):
        return {name: rows_of(own, rows) for name, own in values.items()}
    return None if values is None else values.take(rows) if hasattr(values, "iloc") else values[rows]


def with_rows_of(targets: Any, donors: np.ndarray) -> Any:
    """Return targets in which each row has those of its donor, and keeps its own index."""
    moved = rows_of(targets, donors)
    return moved.set_axis(targets.index) if hasattr(targets, "iloc") else moved


def _targets(file: ArrayFile, config: Config, rows: int) -> Any:
    data: Data = config.data
    if isinstance(data.targets, dict):
        return row_metadata.read_named_targets(file, data.targets, rows)
    names, table = data.target_names, file.table
    if table is None and file.objects is not None and len(names) == 1:
        return file.objects[names[0]]
    values = row_metadata.read_targets(file, config, rows)[0]
    if table is None or table.verbatim:
        return values
    import pandas as pd

    names = [table.column(name, "data.targets").name for name in table.expanded(names)]
    if file.objects is None:
        frame = pd.DataFrame(values.reshape(rows, -1), columns=names)
    else:
        frame = _columns_of(file.objects, table, names)
    return frame.iloc[:, 0] if frame.shape[1] == 1 else frame


def _columns_of(frame: Any, table: Table, names: list[str]) -> Any:
    """A table spreads a column of lists over several, and has a named index among its columns."""
    whole = {own: name for name, spread in table.vectors.items() for own in spread}
    if table.non_input_columns.intersection(names):
        frame = frame.reset_index()
    labels = {column_name(label): label for label in frame.columns}
    return frame[[labels[name] for name in dict.fromkeys(whole.get(name, name) for name in names)]]


def _typed(column: Column, *, is_text: bool) -> np.ndarray:
    """As `pandas.read_csv` would give it."""
    if is_text:
        return np.where(column.missing, np.nan, column.labels())
    numbers = column.numbers(_KEY)
    return numbers if np.isnan(numbers).any() else column.values(_KEY)


def _as_numbers(column: Any) -> np.ndarray:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufmM":
        return np.asarray(column.to_numpy().astype(np.float64))
    return _hashed(column.to_numpy(object))


def _hashed(cells: np.ndarray) -> np.ndarray:
    """Spread over many exponents too, since repeated rows are sought in float32."""
    texts = (object_digest(cell) if isinstance(cell, np.ndarray) else str(cell) for cell in cells.flat)
    hashes = np.fromiter((xxhash.xxh3_64_intdigest(own.encode(errors="replace")) for own in texts), np.uint64)
    return np.ldexp(1 + (hashes >> 12) / 2**52, (hashes % 128).astype(int) - 64).reshape(cells.shape)


def _type_of(values: Any) -> Any:
    if isinstance(values, tuple | dict):
        return [_type_of(own) for own in (values.values() if isinstance(values, dict) else values)]
    if hasattr(values, "columns"):
        return [(str(name), _type_of(column)) for name, column in values.items()]
    dtype = getattr(values, "dtype", None)
    if hasattr(dtype, "categories"):
        return list(map(str, values.dtype.categories))
    return hasattr(values, "tocsr"), "text" if getattr(dtype, "kind", "") in ("O", "U") else str(dtype)

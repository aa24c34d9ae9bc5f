"""Makes tables of columns that have types already, such as a DataFrame's, and of other tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parallel_trainer.data.tables import cells
from parallel_trainer.data.tables.table import Table
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

if TYPE_CHECKING:  # an export does without pydantic
    from parallel_trainer.config.data import TableFormat


def named_table(columns: Mapping[str, np.ndarray], path: Path, options: TableFormat) -> Table:
    """Make a table of typed columns."""
    lengths = {len(values) for values in columns.values()} or {0}
    if len(lengths) > 1:
        raise InputError(f"The columns of {path} differ in length: {listing(sorted(lengths))} rows. Even them out.")
    return Table({name.strip(): _cells(values) for name, values in columns.items()}, [(path, max(lengths))], options)


def frame_table(frame: Any, path: Path, options: TableFormat) -> Table:
    """Make a table of a pandas DataFrame. A named index is a column too, though not an input by default."""
    import pandas as pd

    index = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index) if index else frame
    check_names(list(map(column_name, frame.columns)), path)
    columns = {}
    for name, series in frame.items():
        if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
            columns[column_name(name)] = series.to_numpy()
        else:
            columns[column_name(name)] = np.where(pd.isna(series), None, series.astype(object))
    table = named_table(columns, path, options)
    table.non_input_columns = set(map(str, index))
    kinds = {column_name(name): pd.api.types.infer_dtype(series) for name, series in frame.items()}
    table.typed_as_labels = {name for name, kind in kinds.items() if kind in ("string", "categorical")}
    return table


def column_name(label: Any) -> str:
    """Join the levels of a MultiIndex."""
    return " ".join(map(str, label if isinstance(label, tuple) else [label])).strip()


def joined_table(tables: Sequence[Table]) -> Table:
    """Put tables with the same columns one below another."""
    first, columns = tables[0], {}
    for table in tables[1:]:
        if odd := [n for a, b in ((first, table), (table, first)) for n in a.columns if not b.find(n)]:
            message = f"{first.files[0][0]} and {table.files[0][0]} do not both have the columns {listing(odd)}."
            raise InputError(f"{message} Give all files the same columns.")
    for name in first.columns:
        parts = [table.column(name, "data.path").cells for table in tables]
        if any(part.dtype == object for part in parts):
            parts = [part if part.dtype == object else _cells(part.astype(object)) for part in parts]
        columns[name] = np.concatenate(parts)
    lines = [table.lines for table in tables if table.lines is not None]
    files = [file for table in tables for file in table.files]
    whole = Table(columns, files, first.options, np.concatenate(lines) if len(lines) == len(tables) else None)
    whole.has_header, whole.non_input_columns, whole.verbatim = (
        first.has_header,
        first.non_input_columns,
        first.verbatim,
    )
    whole.point_is_decimal = all(table.point_is_decimal for table in tables)
    whole.typed_as_labels = first.typed_as_labels
    whole.remarks = [remark for table in tables for remark in table.remarks]
    return whole


def check_names(names: Sequence[str], path: Path, other_cure: str = "") -> None:
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f'{path} has two columns called "{repeated}". Rename one.{other_cure}')


def _cells(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biuf":
        return values
    items = values.astype(str).tolist() if values.dtype.kind == "M" else values.tolist()
    return np.array(list(map(cells.as_text, items)), dtype=object)

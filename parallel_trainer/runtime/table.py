"""A table: named columns, whose cells become numbers, labels or a model's categories.

A cell that could be read in two ways is refused, with its place.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from parallel_trainer.runtime import cells
from parallel_trainer.runtime.arrays import text_array
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing, suggest

MAX_COLUMNS, MAX_CELLS = 65_536, 500_000_000

_TUPLE = re.compile(r"\(('.*', .*|.*, '.*')\)")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_MISSING_IN_PANDAS = "None"  # the one text that `read_csv` takes for a missing value, and we for a label


class CellFormat(Protocol):
    """The keys of `data.table` that say what a cell means."""

    @property
    def missing(self) -> Sequence[str | float]: ...

    @property
    def decimal(self) -> cells.Mark | None: ...


class Table:
    """`columns` holds arrays of numbers, or of str objects. `lines` numbers the rows as their files do."""

    def __init__(
        self,
        columns: Mapping[str, np.ndarray],
        files: Sequence[tuple[Path, int]],
        options: CellFormat,
        lines: np.ndarray | None = None,
    ) -> None:
        self.columns = {name: Column(self, name, values) for name, values in columns.items()}
        self.files = files  # each with its number of rows
        self.options, self.lines = options, lines
        self.rows = sum(rows for _, rows in files)
        self.has_header = True
        self.point_is_decimal = True  # unless some cell shows otherwise
        self.non_input_columns: set[str] = set()  # columns that are inputs only if they are named, such as an index
        self.typed_as_labels: set[str] = set()  # by a DataFrame, as text or categories
        self.vectors: dict[str, list[str]] = {}  # for a column of lists, the columns that they are spread over
        self.uneven_lists: set[str] = set()  # columns of lists that could not be
        self.verbatim = False  # the cells are names of files and folders: none is missing, and "01" is not 1
        self.holds_new_rows = False  # then the options are the training data's, and yield to what the cells prove
        self.remarks: list[str] = []
        check_size(self.rows, len(columns), files[0][0])
        self._folded = {_folded(name): name for name in columns}
        if not self.rows or not columns:
            raise InputError(f"{files[0][0]} has no rows of data. Check that it is the right file.")

    def find(self, name: str) -> Column | None:
        """Find a column, overlooking letter case and spacing."""
        return self.columns.get(name) or self.columns.get(self._folded.get(_folded(name), name))

    def column(self, name: str, key: str) -> Column:
        if column := self.find(name):
            return column
        if self.has_header:
            advice = suggest(name, self.columns)
            advice = advice if advice.startswith("Did") else f"Set {key} to one of them."
            advice = f"It has: {listing(self.columns, limit=30)}. {advice}"
        else:
            advice = f"It has no header, so its columns are called 1 to {len(self.columns)}."
            advice += f" Set {key} to a number or, if the first row is a header, data.table.header to true."
        raise InputError(f'{self.files[0][0]} has no column "{name}". {advice}', key)

    def expanded(self, names: Sequence[str]) -> list[str]:
        """Put the columns of its numbers in place of a column of lists."""
        return [own for name in names for own in self.vectors.get(name, [name])]

    def place(self, row: int) -> str:
        within = row
        for path, rows in self.files:
            if within < rows:
                return f"{path}, row {within}" if self.lines is None else f"{path}, line {self.lines[row]}"
            within -= rows
        raise IndexError(row)

    @property
    def conventions(self) -> dict[str, Any]:
        """The keys of `data.table` that were found here, and that a few new rows could not show again."""
        if self.lines is None:
            return {}
        return {"decimal": self.options.decimal or self.decimal_mark, "header": self.has_header}

    @functools.cached_property
    def decimal_mark(self) -> cells.Mark | None:
        """The mark that the unambiguous columns agree on."""
        shown = {column.marks[0] for column in self.columns.values() if len(column.marks) == 1}
        return shown.pop() if len(shown) == 1 else None


class Column:
    def __init__(self, table: Table, name: str, values: np.ndarray) -> None:
        self.table, self.name, self.cells = table, name, values

    @functools.cached_property
    def kind(self) -> Literal["number", "truth", "date", "text"]:
        """What most of the cells are, so that a few bad ones cannot turn numbers into categories."""
        if self.cells.dtype != object:
            return "truth" if self.cells.dtype == bool else "number"
        if self.table.verbatim:
            return "text"
        if self._plain is not None or self._plain_with_commas is not None:
            return "number"
        present = self.cells[~self._blank]
        sample = present[:: max(1, len(present) // 2000)].tolist()
        if all(cell.lower() in cells.TRUTH for cell in set(present)):
            return "truth"
        if 2 * sum(cells.is_number(cell) or cells.is_measure(cell) for cell in sample) >= len(sample):
            return "number"
        return "date" if 2 * sum(map(cells.is_date, sample)) > len(sample) else "text"

    @functools.cached_property
    def missing(self) -> np.ndarray:
        if self.cells.dtype != object:
            return np.isnan(self.cells) | np.isin(self.cells, self._missing_numbers)
        if self.table.verbatim:
            return np.zeros(len(self.cells), bool)
        return self._blank if self.kind == "number" else self._among(cells.MISSING)

    @functools.cached_property
    def marks(self) -> list[cells.Mark]:
        """The decimal marks under which the most cells are numbers."""
        if self.cells.dtype != object or self.kind != "number":
            return list(cells.MARKS)
        if self._plain is not None:
            pointed = (cell for cell in self.cells[~self._blank] if "." in cell)
            decided = any(not cells.THOUSANDS_OR_DECIMALS.fullmatch(cell) for cell in pointed)
            return ["."] if decided else list(cells.MARKS)
        if self._plain_with_commas is not None and any(cells.number(c, ".") is None for c in self.cells[~self._blank]):
            return [","]
        counts = {mark: int(np.isfinite(self.parsed(mark)).sum()) for mark in cells.MARKS}
        return [mark for mark, count in counts.items() if count == max(counts.values())]

    @functools.cached_property
    def strays(self) -> np.ndarray:
        """In a column of numbers, the cells that are neither numbers nor missing."""
        if self.cells.dtype != object or self.kind != "number":
            return np.zeros(0, object)
        return self.cells[np.isnan(self.parsed(self.marks[0])) & ~self._blank]

    def numbers(self, key: str) -> np.ndarray:
        """Return float64, with NaN where a cell is missing."""
        if self.cells.dtype != object:
            values = self.cells.astype(np.float64)
        elif self.kind == "truth":
            values = np.array([cells.TRUTH.get(cell.lower(), np.nan) for cell in self.cells])
        else:
            values = self.parsed(self._mark(key))
        missing = self._blank if self.cells.dtype == object else self.missing
        bad = ~np.isfinite(values) & ~missing
        if bad.any():
            labels = "the column in data.categorical or data.exclude"
            labels = "all classes in data.classes" if key == "data.targets" else labels
            raise self._refusal(
                int(bad.argmax()),
                f"which is not a finite number (as in {bad.sum():,} of {len(bad):,} rows). Correct it, list it in "
                f"data.table.missing, or list {labels}.",
                key,
            )
        return np.where(missing | np.isin(values, self._missing_numbers), np.nan, values)

    def labels(self, known: Collection[str] = ()) -> np.ndarray:
        """Return text, which is empty where a cell is missing. A cell that is a `known` label stays as it is."""
        texts = self.cells.tolist() if self.cells.dtype == object else map(cells.as_text, self.cells.tolist())
        if self.kind == "number":  # pandas writes 1 as 1.0 in a column that has missing values
            texts = (text.removesuffix(".0") for text in texts)
        elif self.kind == "truth":
            texts = map(str.lower, texts)
        labels = np.where(self.missing, "", np.array(list(texts), dtype=object))
        if known and self.cells.dtype == object:
            return np.where(list(map(set(known).__contains__, self.cells)), self.cells, labels)
        return labels

    def names(self) -> np.ndarray:
        """Return the cells just as they are written: as whole numbers only if that changes none."""
        if self.cells.dtype != object:
            return self.cells
        whole = all(map(_WHOLE.fullmatch, self.cells))
        return self.cells.astype(np.int64) if whole else text_array(self.cells)

    @functools.cached_property
    def holds_codes(self) -> bool:
        """Whether the cells are digits that a number would not give back, as "007" or twenty of them."""
        if self.cells.dtype != object or self.kind != "number":
            return False
        present = set(self.cells[~self._blank])
        return all(map(str.isdecimal, present)) and not all(map(_WHOLE.fullmatch, present))

    @functools.cached_property
    def has_na_among_codes(self) -> bool:
        """Whether "NA" stands among other codes of two capitals, such as those of countries or continents."""
        codes = set(self.cells[~self.missing]) if self.kind == "text" else set()
        return bool(codes) and all(re.fullmatch("[A-Z]{2}", code) for code in codes) and "NA" in self.cells

    def values(self, key: str, *, as_labels: bool = False, known: Collection[str] = ()) -> np.ndarray:
        """Return a column that may have no missing values, as whole numbers, reals, truth values or text."""
        if self.table.verbatim:
            names = self.names()
            return names.astype(str) if names.dtype == object else names
        is_text = as_labels or self.kind in ("text", "date")
        values = self.labels(known) if is_text else self.numbers(key)
        missing = values == "" if is_text else np.isnan(values)
        if missing.any():
            is_word = is_text and self.cells.dtype == object and self.cells[missing.argmax()]
            other = " or, if it is a class, list all in data.classes" if is_word and key == "data.targets" else ""
            raise self._refusal(
                int(missing.argmax()),
                f"which counts as missing (as in {missing.sum():,} of {len(missing):,} rows), but {key} needs a value "
                f"in every row. Fill in or delete such rows{other}.",
                key,
            )
        if is_text or self.kind == "truth":
            return values.astype(str if is_text else bool)
        if np.abs(values).max() >= 2**53 and (exact := self.names()).dtype.kind in "iu":
            return exact
        return values.astype(np.int64) if (values == values.round()).all() and np.abs(values).max() < 2**53 else values

    @functools.cached_property
    def _blank(self) -> np.ndarray:
        return self._among(cells.MISSING | cells.MISSING_NUMBER)

    @functools.cached_property
    def _missing_numbers(self) -> list[float]:
        return [value for value in self.table.options.missing if not isinstance(value, str)]

    @functools.cached_property
    def _plain(self) -> np.ndarray | None:
        """The numbers, if they are written as a program writes them. That is the usual case, and much faster."""
        return _floats(np.where(self._blank, "nan", self.cells))

    @functools.cached_property
    def _plain_with_commas(self) -> np.ndarray | None:
        texts = np.where(self._blank, "nan", self.cells)
        return None if "." in "".join(texts) else _floats(np.array([t.replace(",", ".") for t in texts], dtype=object))

    def _among(self, markers: frozenset[str]) -> np.ndarray:
        markers = markers | set(map(str, self.table.options.missing))
        return np.fromiter(map(markers.__contains__, self.cells), bool, len(self.cells))

    def parsed(self, mark: cells.Mark) -> np.ndarray:
        """Return text as float64, with NaN where it is no number."""
        if self._plain is not None and (mark == "." or "." not in "".join(self.cells)):
            return self._plain
        if mark == "," and self._plain_with_commas is not None:
            return self._plain_with_commas
        known = {cell: cells.number(cell, mark) for cell in set(self.cells)}
        return np.array([known[cell] for cell in self.cells], dtype=np.float64)

    def _mark(self, key: str) -> cells.Mark:
        proven, given = self.marks[0] if len(self.marks) == 1 else None, self.table.options.decimal
        if given and self.table.holds_new_rows:
            return proven or self.table.decimal_mark or given
        if mark := given or proven:
            return mark
        if self._plain is not None and "." not in "".join(self.cells):
            return "."
        if mark := self.table.decimal_mark:
            return mark
        by_point, by_comma = self.parsed("."), self.parsed(",")
        ambiguous = (by_point != by_comma) & np.isfinite(by_point) & np.isfinite(by_comma)
        if not ambiguous.any() or (self.table.point_is_decimal and "," not in "".join(self.cells)):
            return "."
        row = int(ambiguous.argmax())
        readings = f"which may be {by_point[row]:g} or {by_comma[row]:g}"
        raise self._refusal(row, f'{readings}. Set data.table.decimal to "." or ",".', key)

    def _refusal(self, row: int, reason: str, key: str) -> InputError:
        cell = str(self.cells[row])[:60]
        found = f'"{cell}"' if cell else "an empty cell"
        return InputError(f'{self.table.place(row)}: column "{self.name}" has {found}, {reason}', key)


def _floats(texts: np.ndarray) -> np.ndarray | None:
    with suppress(ValueError):
        values = texts.astype(np.float64)
        return None if "_" in "".join(texts) else values  # Python reads 1_0 as 10
    return None


def _folded(name: str) -> str:
    """The levels of a MultiIndex may be written as a tuple, and np.savetxt puts "# " before the first name."""
    if levels := _TUPLE.fullmatch(name):
        name = re.sub("[',]", "", levels[1])
    return "_".join(name.removeprefix("# ").casefold().split())


def check_size(rows: int, columns: int, path: Path) -> None:
    fix = "Save the numbers as one array, in HDF5 or NPZ."
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} has {columns:,} columns, and the limit for a table is {MAX_COLUMNS:,}. {fix}")
    if rows * columns > MAX_CELLS:
        raise InputError(f"{path} has {rows * columns:,} cells, and the limit for a table is {MAX_CELLS:,}. {fix}")


def named_table(columns: Mapping[str, np.ndarray], path: Path, options: CellFormat) -> Table:
    """Make a table of typed columns."""
    lengths = {len(values) for values in columns.values()} or {0}
    if len(lengths) > 1:
        raise InputError(f"The columns of {path} differ in length: {listing(sorted(lengths))} rows. Even them out.")
    return Table({name.strip(): _cells(values) for name, values in columns.items()}, [(path, max(lengths))], options)


def frame_table(frame: Any, path: Path, options: CellFormat) -> Table:
    """Make a table of a pandas DataFrame. A named index is a column too, though not an input by default."""
    import pandas as pd

    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:  # a split in time checks its order
        frame = frame.rename_axis("index")
    index = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index) if index else frame
    check_size(len(frame), len(frame.columns), path)
    check_names(list(map(column_name, frame.columns)), path)
    columns: dict[str, Any] = {}
    vectors: dict[str, list[str]] = {}
    uneven: set[str] = set()
    for label, series in frame.items():
        name, is_plain = column_name(label), isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufm"
        values: Any = series.to_numpy() if is_plain else np.where(pd.isna(series), None, series.astype(object))
        lengths = set() if is_plain else _lengths_of_lists(values)
        if len(lengths) == 1:
            vectors[name] = [f"{name}[{at}]" for at in range(lengths.pop())]
            check_size(len(values), len(columns) + len(vectors[name]), path)
            absent = np.full(len(vectors[name]), np.nan)
            columns |= zip(
                vectors[name], np.array([absent if own is None else own for own in values], float).T, strict=True
            )
        else:
            columns[name] = values
            uneven |= {name} if lengths else set()
    table = named_table(columns, path, options)
    table.vectors, table.uneven_lists = vectors, uneven
    table.non_input_columns = set(map(str, index))
    kinds = {column_name(name): pd.api.types.infer_dtype(series) for name, series in frame.items()}
    table.typed_as_labels = {name for name, kind in kinds.items() if kind in ("string", "categorical")}
    return table


def _lengths_of_lists(values: np.ndarray) -> set[int]:
    """Return nothing unless the cells are lists of numbers."""
    lengths = set()
    for cell in (cell for cell in values if cell is not None):
        if not isinstance(cell, np.ndarray | list | tuple):
            return set()
        try:
            (length,) = np.asarray(cell, float).shape
        except (ValueError, TypeError):
            return set()
        lengths.add(length)
    return lengths if any(lengths) else set()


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
    whole.has_header, whole.verbatim = first.has_header, first.verbatim
    whole.non_input_columns, whole.typed_as_labels = first.non_input_columns, first.typed_as_labels
    whole.vectors, whole.uneven_lists = first.vectors, first.uneven_lists
    whole.point_is_decimal = all(table.point_is_decimal for table in tables)
    whole.remarks = [remark for table in tables for remark in table.remarks]
    return whole


def check_names(names: Sequence[str], path: Path, other_fix: str = "") -> None:
    if len(set(names)) < len(names):
        repeated = next(name for name, count in Counter(names).items() if count > 1)
        raise InputError(f'{path} has two columns called "{repeated}". Rename one.{other_fix}')


def _cells(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "s")
    items = values.astype(str).tolist() if values.dtype.kind == "M" else values.tolist()
    return np.array(list(map(cells.as_text, items)), dtype=object)


def category_indices(column: Column, labels: Sequence[str], file: str) -> tuple[list[int], list[str]]:
    """Return each cell's index among the labels, or -1, and any warnings."""
    texts, warnings = column.labels(labels).tolist(), []
    indices = {label: index for index, label in enumerate(labels)}
    if column.cells.dtype != object:
        indices = _as_numbers(labels) | indices
    if column.kind == "number":
        indices = _with_commas(labels, texts) | indices
    if column.table.lines is None and _MISSING_IN_PANDAS in indices and "" in texts:
        indices.setdefault("", indices[_MISSING_IN_PANDAS])
        taken = f'"{_MISSING_IN_PANDAS}"' if indices[""] == indices[_MISSING_IN_PANDAS] else "missing"
        warnings.append(
            f'Column "{column.name}" of {file} has missing values, which is also how pandas reads its label '
            f'"{_MISSING_IN_PANDAS}". They are taken as {taken}. '
            "Give the file's path, or read it with keep_default_na=False."
        )
    if unknown := [f'"{text}"' for text in sorted(set(texts)) if text and text not in indices]:
        warnings.append(
            f'Column "{column.name}" of {file} has {counted(unknown, "unknown label")}, which the model gets as no '
            f"category at all: {listing(unknown)}."
        )
    return [indices.get(text, -1) for text in texts], warnings


def _with_commas(labels: Sequence[str], texts: Sequence[str]) -> dict[str, int]:
    """Return the texts that are the same numbers as labels with a decimal comma, as 0.5 is "0,5"."""
    known = {cells.number(label, ","): index for index, label in enumerate(labels) if "," in label}
    if not any(cells.number(label, ".") is None for label in labels if "," in label):  # they may part thousands
        return {}
    values = {text: cells.number(text, "," if "," in text else ".") for text in set(texts)}
    return {text: known[value] for text, value in values.items() if value is not None and value in known}


def _as_numbers(labels: Sequence[str]) -> dict[str, int]:
    """A column of numbers cannot spell "01". Return such labels as it does spell them, unless two would be alike."""
    numbers = {index: number for index, label in enumerate(labels) if (number := cells.number(label, ".")) is not None}
    counts = Counter(numbers.values())
    return {cells.as_text(number): index for index, number in numbers.items() if counts[number] == 1}

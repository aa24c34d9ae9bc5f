"""Reads CSV and its relatives, Excel workbooks and Parquet as tables."""

import csv
import gzip
import io
import itertools
import json
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from parallel_trainer.config.data import TableFormat
from parallel_trainer.data.tables import cells
from parallel_trainer.data.tables.dataframes import frame_table
from parallel_trainer.data.tables.header import Row, lay_out
from parallel_trainer.data.tables.table import Table
from parallel_trainer.errors import InputError, missing_extra
from parallel_trainer.text import listing

MAX_TEXT_BYTES = 512 * 2**20

_DELIMITERS = "\t;|,"  # commas last: they may be decimal marks
_SAMPLE_CHARACTERS = 2**20
_UNSEEN = re.compile("[\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\x1a]")


def read_text_table(path: Path, options: TableFormat) -> Table:
    text = _text(path, options)
    delimiter = options.delimiter or _delimiter(text[:_SAMPLE_CHARACTERS])
    grid: list[Row] = []
    try:
        grid.extend(_rows(text, delimiter, options.skip or 0))
    except csv.Error as error:
        raise InputError(
            f"{path}, line {error.args[1]}: a cell's quotes do not match ({error.args[0]}). "
            'Close the quotes, and write a quote inside a quoted cell as "".'
        ) from None
    table = lay_out(grid, path, options)
    table.point_is_decimal = delimiter != ";"
    return table


def read_workbook(path: Path, options: TableFormat) -> Table:
    try:
        import openpyxl
    except ImportError:
        raise missing_extra(f"Reading {path}", "openpyxl") from None

    def sheets(*, computed: bool) -> Iterator[tuple[str, list[tuple[Any, ...]]]]:
        with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=computed)) as book:
            if options.name not in (None, *book.sheetnames):
                message = f'{path} has no sheet "{options.name}". It has: {listing(book.sheetnames)}.'
                raise InputError(message, "data.table.name")
            for sheet in book.worksheets:
                if sheet.title == options.name or (options.name is None and sheet.sheet_state == "visible"):
                    sheet.reset_dimensions()  # some programs record wrong ones, which would cut rows off
                    yield sheet.title, list(sheet.iter_rows())

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles that it does not know
            grids = dict(sheets(computed=True))
            name = _only_sheet(grids, path)
            if any(cell.value is None for row in grids[name] for cell in row):
                _check_computed(grids[name], dict(sheets(computed=False))[name], path)
    except (OSError, ValueError, KeyError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read the workbook {path}: {error}. Save it again.") from None
    width = max(map(len, grids[name]), default=0)
    rows = ([cells.as_text(cell.value) for cell in row] + [""] * (width - len(row)) for row in grids[name])
    return lay_out(list(enumerate(rows, 1)), path, options)


def read_parquet(path: Path, options: TableFormat) -> Table:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise missing_extra(f"Reading {path}", "pyarrow") from None
    try:
        # Without threads: the workers are forked from this process.
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            frame = file.read(use_threads=False).to_pandas(use_threads=False)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error} It may be cut off; copy it again.") from None
    return frame_table(frame, path, options)


def _text(path: Path, options: TableFormat) -> str:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            raw = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. It may be cut off; copy it again.") from None
    if len(raw) > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text. Save it as Parquet or HDF5."
        )
    try:
        text = raw.decode(options.encoding or json.detect_encoding(raw))
    except LookupError:
        raise InputError(f'"{options.encoding}" is not an encoding. Try utf-8.', "data.table.encoding") from None
    except UnicodeDecodeError as error:
        if options.encoding:
            raise InputError(f"{path} is not {options.encoding}: {error}.", "data.table.encoding") from None
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(
            f"{path} is neither HDF5, NPZ, NPY, Parquet, xlsx nor a table of text. Save the data as one of these."
        )
    return text if text.isascii() and "\x1a" not in text else unicodedata.normalize("NFC", _UNSEEN.sub("", text))


def _rows(text: str, delimiter: str, skip: int = 0, *, strict: bool = True) -> Iterator[Row]:
    if delimiter != " " and '" ' in text:
        text = re.sub(f'" +(?=[{re.escape(delimiter)}\r\n]|$)', '"', text)
    lines: Iterator[str] = itertools.islice(io.StringIO(text, newline=None), skip, None)
    reader = csv.reader(
        map(str.strip, lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = skip + 1
    try:
        for row in reader:
            yield line, list(map(str.strip, row))
            line = skip + reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise csv.Error(error, line) from None


def _delimiter(sample: str) -> str:
    """Pick the delimiter that gives the most rows the same number of cells. Spaces part only numbers."""

    def rows(delimiter: str) -> list[list[str]]:
        return [row for _, row in itertools.islice(_rows(sample, delimiter, strict=False), 200) if any(row)]

    def agreement(delimiter: str) -> float:
        widths = Counter(map(len, rows(delimiter)))
        most = max((count for width, count in widths.items() if width > 1), default=0)
        return most / widths.total() if most else 0

    best = max(_DELIMITERS, key=agreement)
    if agreement(best) > 0.3:
        return best
    last = rows(" ")[-1:]
    return " " if last and len(last[0]) > 1 and 2 * sum(map(cells.is_number, last[0])) > len(last[0]) else ","


def _only_sheet(grids: dict[str, list[tuple[Any, ...]]], path: Path) -> str:
    def full_rows(name: str) -> int:
        return sum(sum(cell.value is not None for cell in row) > 1 for row in grids[name])

    tables = [name for name in grids if full_rows(name) > 1]
    if len(tables) > 1:
        message = f"{path} has tables on several sheets: {listing(tables)}. Set data.table.name to one of them."
        raise InputError(message, "data.table.name")
    return tables[0] if tables else max(grids, key=lambda name: len(grids[name]))


def _check_computed(values: list[tuple[Any, ...]], formulas: list[tuple[Any, ...]], path: Path) -> None:
    for cell, formula in zip(itertools.chain(*values), itertools.chain(*formulas), strict=True):
        if cell.value is None and cell.data_type == "n" and formula.data_type == "f":
            raise InputError(
                f"{path}, cell {formula.coordinate} has a formula that was never computed. "
                "Open the workbook in a spreadsheet program, and save it."
            )

"""Reads a file as a table: CSV and its relatives, a sheet of an Excel workbook, or a file whose columns have types.

Those are Parquet, Feather, Stata, JSON Lines and ARFF. Each library is imported when a file needs it.
"""

import csv
import gzip
import io
import itertools
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.config.data import TableFormat
from parallel_trainer.data.formats.grid import Row, lay_out
from parallel_trainer.runtime import cells
from parallel_trainer.runtime.table import Table, check_size, frame_table, named_table
from parallel_trainer.support.decoding import decode
from parallel_trainer.support.errors import InputError, missing_extra
from parallel_trainer.support.text import listing

MAX_TEXT_BYTES = 512 * 2**20

_DELIMITERS = "\t;|,"  # commas last: they may be decimal marks
_ENCODING = "data.table.encoding"
_QUOTED_NAMES = re.compile(r'("[^"\n]*" )+"[^"\n]*"\r?\n')  # as R's write.table begins
_SAMPLE_CHARACTERS = 2**20
_UNSEEN = re.compile("[\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\x1a]")

Grid = list[tuple[Any, ...]]


def read_text_table(path: Path, options: TableFormat) -> Table:
    text, remarks = _text(path, options)
    delimiter = options.delimiter or _delimiter(text[:_SAMPLE_CHARACTERS])
    grid: list[Row] = []
    first = next(_rows(text, delimiter, options.skip or 0, strict=False), (0, []))
    check_size(0, len(first[1]), path)
    try:
        grid.extend(_rows(text, delimiter, options.skip or 0))
    except csv.Error as error:
        raise InputError(
            f"{path}, line {error.args[1]}: a cell's quotes do not match ({error.args[0]}). "
            'Close the quotes, and write a quote inside a quoted cell as "".'
        ) from None
    table = lay_out(grid, path, options, may_name_rows=delimiter in " \t" or text.startswith('"'))
    table.remarks += remarks
    table.point_is_decimal = delimiter != ";"
    return table


def _text(path: Path, options: TableFormat) -> tuple[str, list[str]]:
    """Return the text, and any remark on its encoding."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            raw = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. It may be cut off; copy it again.") from None
    if len(raw) > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text. Save it as Parquet or HDF5."
        )
    text, remarks = (_decoded_as(options.encoding, raw, path), []) if options.encoding else _decoded(raw, path)
    if not text.isascii() or "\x1a" in text:
        text = unicodedata.normalize("NFC", _UNSEEN.sub("", text))
    return text, remarks


def _decoded(raw: bytes, path: Path) -> tuple[str, list[str]]:
    match = decode(raw)
    if b"\0" in raw and (match is None or "\0" in str(match)):
        raise InputError(
            f"{path} is neither HDF5, NPZ, NPY, Parquet, xlsx nor a table of text. Save the data as one of these or, "
            "if it is UTF-16 without a byte order mark, set data.table.encoding to utf-16-le."
        )
    if match is None:
        raise InputError(
            f"{path} is neither Unicode nor Windows-1252. Set data.table.encoding, as to gbk, shift_jis or cp1251. "
            "If it should be UTF-8, set that, and the damaged line will be named.",
            _ENCODING,
        )
    remark = f"{path} is not Unicode, and was read as Windows-1252. If its letters look wrong, set {_ENCODING}."
    return str(match), [remark] if match.encoding == "cp1252" else []


def _decoded_as(encoding: str, raw: bytes, path: Path) -> str:
    try:
        return raw.decode(encoding)
    except LookupError:
        raise InputError(f'"{encoding}" is not an encoding. Try utf-8.', _ENCODING) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        message = f"{path}, line {line} is not {encoding}: {error.reason}. Correct it, or name another encoding."
        raise InputError(message, _ENCODING) from None


def _rows(text: str, delimiter: str, skip: int = 0, *, strict: bool = True) -> Iterator[Row]:
    if delimiter != " " and '" ' in text:
        text = re.sub(f'" +(?=[{re.escape(delimiter)}\r\n]|$)', '"', text)
    # StringIO would hold four bytes for each character.
    file = io.TextIOWrapper(io.BytesIO(text.encode(errors="surrogatepass")), "utf-8", "surrogatepass")
    lines: Iterator[str] = itertools.islice(file, skip, None)
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = skip + 1
    try:
        for row in reader:
            yield line, list(map(str.strip, row))
            line = skip + reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise csv.Error(error, line) from None


def _delimiter(sample: str) -> str:
    """Pick the delimiter that gives the most rows the same number of cells. Spaces part only numbers or quotes."""
    if _QUOTED_NAMES.match(sample):
        return " "
    sample = re.sub(r"\A(#[ #].*\n)+(?=.)", "", sample)

    def rows(delimiter: str) -> list[list[str]]:
        return [row for _, row in itertools.islice(_rows(sample, delimiter, strict=False), 200) if any(row)]

    def agreement(delimiter: str) -> float:
        widths = Counter(map(len, rows(delimiter)))
        most = max((count for width, count in widths.items() if width > 1), default=0)
        return most / widths.total() if most else 0

    best = max(_DELIMITERS, key=agreement)
    is_aligned = best == "\t" and all(_has_spaced_numbers(row) for row in rows(best)[1:]) and agreement(" ") == 1
    if agreement(best) > 0.3 and not is_aligned:
        return best
    last = rows(" ")[-1:]
    are_numbers = last and len(last[0]) > 1 and 2 * sum(map(cells.is_number, last[0])) > len(last[0])
    return " " if is_aligned or are_numbers else ","


def _has_spaced_numbers(row: list[str]) -> bool:
    """One space may part thousands, so it takes three numbers, or more space."""
    several = (cell for cell in row if ("  " in cell or len(cell.split()) > 2) and not cells.is_number(cell))
    return any(all(cells.is_number(word) or word in cells.MISSING for word in cell.split()) for cell in several)


def read_workbook(path: Path, options: TableFormat) -> Table:
    try:
        import openpyxl
    except ImportError:
        raise missing_extra(f"Reading {path}", "openpyxl") from None
    try:
        # The warnings are of styles that it does not know.
        with warnings.catch_warnings(action="ignore", category=UserWarning), path.open("rb") as file:
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                grids = _grids(book, path, options.name)
            name = _only_sheet(grids, path)
            grid = grids[name]
            width = max(map(len, grid), default=0)
            rows = [[cells.as_text(cell.value) for cell in row] + [""] * (width - len(row)) for row in grid]
            if not all(map(all, rows)):  # only a slower way of loading tells why a cell is empty
                sheet = openpyxl.load_workbook(file)[name]
                _check_computed(grid, sheet, path)
                _fill_merged_rows(rows, sheet)
    except (OSError, ValueError, KeyError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read the workbook {path}: {error}. Save it again.") from None
    return lay_out(list(enumerate(rows, 1)), path, options)


def _grids(book: Any, path: Path, name: str | None) -> dict[str, Grid]:
    if name not in (None, *book.sheetnames):
        raise InputError(f'{path} has no sheet "{name}". It has: {listing(book.sheetnames)}.', "data.table.name")
    grids = {}
    for sheet in book.worksheets:
        if sheet.title == name or (name is None and sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # some programs record wrong ones, which would cut rows off
            grids[sheet.title] = list(sheet.iter_rows())
    return grids


def _only_sheet(grids: dict[str, Grid], path: Path) -> str:
    def full_rows(name: str) -> int:
        return sum(sum(cell.value is not None for cell in row) > 1 for row in grids[name])

    tables = [name for name in grids if full_rows(name) > 1]
    if len(tables) > 1:
        message = f"{path} has tables on several sheets: {listing(tables)}. Set data.table.name to one of them."
        raise InputError(message, "data.table.name")
    return tables[0] if tables else max(grids, key=lambda name: len(grids[name]))


def _check_computed(grid: Grid, formulas: Any, path: Path) -> None:
    for line, row in enumerate(grid, 1):
        for place, cell in enumerate(row, 1):
            if cell.value is None and cell.data_type == "n" and formulas.cell(line, place).data_type == "f":
                raise InputError(
                    f"{path}, cell {cell.coordinate} has a formula that was never computed. "
                    "Open the workbook in a spreadsheet program, and save it."
                )


def _fill_merged_rows(rows: list[list[str]], sheet: Any) -> None:
    """A cell that is merged downwards holds for each of its rows. One that is merged across is a heading."""
    for merged in sheet.merged_cells.ranges:
        covered, place = rows[merged.min_row - 1 : merged.max_row], merged.min_col - 1
        for row in covered[1:]:
            if any(row) and place < len(row):
                row[place] = covered[0][place]


def read_typed_table(path: Path, head: bytes, options: TableFormat) -> Table | None:
    """Return None if the file, which begins with `head`, is of none of these kinds."""
    kind = _typed_kind(path, head)
    if kind is None:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            columns = _TYPED_READERS[kind](path)
    except ImportError:
        raise missing_extra(f"Reading {path}", "pyarrow") from None
    except InputError:
        raise
    except UnicodeEncodeError:  # SciPy's
        raise InputError(f"The labels in an ARFF file must be ASCII, and {path} has others. Save it as CSV.") from None
    except Exception as error:  # each library has errors of its own
        cause = str(error).rstrip(".") or type(error).__name__
        raise InputError(
            f"Cannot read {path} as {kind}: {cause}. If it is cut off, copy it again; or else save it as CSV."
        ) from None
    return named_table(columns, path, options) if isinstance(columns, dict) else frame_table(columns, path, options)


def _typed_kind(path: Path, head: bytes) -> str | None:
    lines = [line.strip().lower() for line in head.removeprefix(b"\xef\xbb\xbf").splitlines()]
    first = next((line for line in lines if line and not line.startswith(b"%")), b"")
    fits = {
        "Parquet": head.startswith(b"PAR1"),
        "Feather": head.startswith((b"ARROW1", b"FEA1")),
        "Stata": head.startswith(b"<stata_dta>") or (path.suffix == ".dta" and b"\0" in head),
        "JSON Lines": first.startswith((b'{"', b'{ "')) or ".jsonl" in path.suffixes,
        "ARFF": first.startswith(b"@relation"),
    }
    return next((kind for kind, found in fits.items() if found), None)


def _parquet(path: Path) -> Any:
    from pyarrow import parquet

    with parquet.ParquetFile(path, pre_buffer=False) as file:
        check_size(file.metadata.num_rows, file.metadata.num_columns, path)
        return _from_arrow(file.read(use_threads=False))


def _feather(path: Path) -> Any:
    from pyarrow import feather

    return _from_arrow(feather.read_table(path, use_threads=False))


def _from_arrow(table: Any) -> Any:
    """Without threads, since the workers are forked from this process; and with no whole number made a float."""
    return table.to_pandas(use_threads=False, integer_object_nulls=True)


def _stata(path: Path) -> Any:
    import pandas as pd

    return pd.read_stata(path)


def _json_lines(path: Path) -> Any:
    import pandas as pd

    options = {"dtype": False, "convert_dates": False, "precise_float": True, "encoding": "utf-8-sig"}
    records = pd.read_json(path, lines=True, typ="series", **options).tolist()
    frame = pd.DataFrame(records)
    for name, column in frame.items():
        if column.dtype == float and column.abs().max() >= 2**53:  # a missing value has made floats of whole numbers
            frame[name] = pd.Series([record.get(name) for record in records], dtype=object)
        if column.dtype == object and any(isinstance(cell, dict) for cell in column):
            raise ValueError(f'"{name}" holds objects, and a table needs a value or a list of numbers in each cell')
    return frame


def _arff(path: Path) -> dict[str, np.ndarray]:
    from scipy.io import arff

    with path.open(encoding="utf-8-sig") as file:
        records = arff.loadarff(file)[0]
    return {name: records[name] for name in records.dtype.names}


_TYPED_READERS: dict[str, Callable[[Path], Any]] = {
    "Parquet": _parquet,
    "Feather": _feather,
    "Stata": _stata,
    "JSON Lines": _json_lines,
    "ARFF": _arff,
}

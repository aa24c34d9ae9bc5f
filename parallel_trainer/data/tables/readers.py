"""Reads CSV and its relatives."""

import csv
import gzip
import io
import itertools
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from parallel_trainer.config.data import TableFormat
from parallel_trainer.data.tables import cells
from parallel_trainer.data.tables.header import lay_out
from parallel_trainer.data.tables.header_rows import Row
from parallel_trainer.data.tables.table import Table
from parallel_trainer.support.decoding import decode
from parallel_trainer.support.errors import InputError

MAX_TEXT_BYTES = 512 * 2**20

_DELIMITERS = "\t;|,"  # commas last: they may be decimal marks
_ENCODING = "data.table.encoding"
_QUOTED_NAMES = re.compile(r'("[^"\n]*" )+"[^"\n]*"\r?\n')  # as R's write.table begins
_SAMPLE_CHARACTERS = 2**20
_UNSEEN = re.compile("[\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\x1a]")


def read_text_table(path: Path, options: TableFormat) -> Table:
    text, remarks = _text(path, options)
    delimiter = options.delimiter or _delimiter(text[:_SAMPLE_CHARACTERS])
    grid: list[Row] = []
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
    return str(match), [remark] * (match.encoding == "cp1252")


def _decoded_as(encoding: str, raw: bytes, path: Path) -> str:
    try:
        return raw.decode(encoding)
    except LookupError:
        raise InputError(f'"{encoding}" is not an encoding. Try utf-8.', _ENCODING) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        message = f"{path}, line {line} is not {encoding}: {error.reason}. Mend it, or name another encoding."
        raise InputError(message, _ENCODING) from None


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
    if agreement(best) > 0.3:
        return best
    last = rows(" ")[-1:]
    return " " if last and len(last[0]) > 1 and 2 * sum(map(cells.is_number, last[0])) > len(last[0]) else ","

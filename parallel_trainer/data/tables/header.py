"""Finds the table in a grid of cells: below any title, with a header or without. No row of data is ever dropped."""

from collections import Counter
from pathlib import Path

import numpy as np

from parallel_trainer.config.data import TableFormat
from parallel_trainer.data.tables import cells
from parallel_trainer.data.tables.dataframes import check_names
from parallel_trainer.data.tables.table import Table
from parallel_trainer.errors import InputError
from parallel_trainer.text import counted

Row = tuple[int, list[str]]
"""A line's number, from 1, and its cells without spaces around them."""

_SAMPLE_ROWS = 200
_TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")


def lay_out(grid: list[Row], path: Path, options: TableFormat) -> Table:
    rows = [(line, row) for line, row in grid if line > (options.skip or 0) and any(row)]
    if not rows:
        raise InputError(f"{path} has no rows of data. Check that it is the right file.")
    start = 0 if options.skip is not None else _first_full_row(rows)
    has_header = _is_header(rows[start:], path, options) if options.header is None else options.header
    if not has_header:
        start = _first_data_row(rows, start, path)
    header, body = rows[start][1] if has_header else [], rows[start + has_header :]
    if not body:
        raise InputError(f"{path} has a header and no rows of data. Check that it is the right file.")
    width = _check_widths(header, body, path)
    _check_last_row(body, path)
    matrix = np.array([row for _, row in body], dtype=object)
    header = [*header, *[""] * width][:width]
    used = [at for at in range(width) if header[at] or any(matrix[:, at])]
    if not has_header:
        used = list(range(used[-1] + 1))
    names = [" ".join(header[at].split()) or f"{'column ' * has_header}{at + 1}" for at in used]
    check_names(names, path)
    columns = {name: matrix[:, at] for name, at in zip(names, used, strict=True)}
    table = Table(columns, [(path, len(body))], options, np.array([line for line, _ in body]))
    table.has_header = has_header
    if has_header:  # pandas and R write their row numbers in a column without a name
        table.non_input_columns = {
            n for n, at in zip(names, used, strict=True) if header[at] in ("", "Unnamed: 0") and at == 0
        }
    if start:
        table.remarks.append(
            f"{path}: the table starts on line {rows[start][0]}; what is above it is taken as a title."
        )
    return table


def _first_full_row(rows: list[Row]) -> int:
    counts = [sum(map(bool, row)) for _, row in rows[:_SAMPLE_ROWS]]
    usual = Counter(len(row) for _, row in rows[:_SAMPLE_ROWS]).most_common(1)[0][0]
    fullest = min(max(counts), usual)
    for index, (_, row) in enumerate(rows[:_SAMPLE_ROWS]):
        unnamed_index = len(row) == 2 and not row[0]
        if (2 * counts[index] > fullest or unnamed_index) and len(row) >= fullest - 1:
            return index
    return 0


def _first_data_row(rows: list[Row], full: int, path: Path) -> int:
    """Without a header, only a short line of text can be told from a row with many gaps."""
    start = 0
    while start < full and len(rows[start][1]) < len(rows[full][1]) and not cells.is_number(rows[start][1][0]):
        start += 1
    for line, row in rows[start:full]:
        if row[0] and not any(row[1:]) and not cells.is_number(row[0]):
            raise InputError(
                f'{path}, line {line}: "{row[0][:60]}" may be a title or a row with gaps. '
                "Set data.table.skip to the number of lines above the table, or to 0.",
                "data.table",
            )
    return start


def _is_header(rows: list[Row], path: Path, options: TableFormat) -> bool:
    """Let each column say whether its first cell is like the others."""
    (line, first), body = rows[0], [row for _, row in rows[1:] if row != rows[0][1]]
    blank = cells.MISSING | cells.MISSING_NUMBER | set(map(str, options.missing))
    alike, unlike, unseen = [], [], []
    for at, cell in enumerate(first):
        if cell in blank:
            continue
        below = [row[at] for row in body[:_SAMPLE_ROWS] if at < len(row) and row[at] not in blank]
        if cells.is_number(cell) or (cells.is_date(cell) and below and cells.is_date(below[0])):
            alike.append(cell)
        elif 2 * sum(map(cells.is_number, below[:20])) > len(below[:20]):
            unlike.append(cell)
        elif any(at < len(row) and row[at] == cell for row in body):
            alike.append(cell)
        elif 2 * len(set(below)) <= len(below):
            unseen.append(cell)
    numbers = [cells.number(cell, ".") for cell in alike]
    counts_up = len(numbers) > 2 and None not in numbers and (np.diff(np.array(numbers)) == 1).all()
    if counts_up and (numbers[0] == 0 or unlike or unseen):
        return True  # 0, 1, 2, … as pandas numbers its columns, or years
    if not alike or len(unlike) > len(alike):
        return True
    if not unlike and not unseen:
        return False
    raise InputError(
        f'{path}, line {line}: this may be a header, as "{[*unlike, *unseen][0][:60]}" suggests, or a row of data, as '
        f'"{alike[0][:60]}" does. Set data.table.header to true or false.',
        "data.table",
    )


def _check_widths(header: list[str], body: list[Row], path: Path) -> int:
    """Refuse a row whose cells could have shifted."""
    named = max((at + 1 for at, name in enumerate(header) if name), default=0)
    widths = Counter(len(row) for _, row in body)
    width = len(header) if len(header) in widths else max(named, widths.most_common(1)[0][0])
    for line, row in body:
        if row == header:
            raise InputError(f"{path}, line {line} repeats the header. Delete it.")
        if len(row) != width or (header and any(row[len(header) :])):
            wanted = f"the header has {named}" if header and width in (named, len(row)) else f"other rows have {width}"
            cure = "Give it a cell for each column, or delete it if it is a note."
            if len(row) >= width:
                cure = "Put quotes around any cell that holds the delimiter, or name every column."
            raise InputError(f"{path}, line {line} has {counted(row, 'cell')}, but {wanted}. {cure}")
    return width


def _check_last_row(body: list[Row], path: Path) -> None:
    line, row = body[-1]
    at, cell = next((at, cell) for at, cell in enumerate(row) if cell)
    if cell.lower().rstrip(":") in _TOTALS and not any(other[at] == cell for _, other in body[:-1]):
        raise InputError(f'{path}, line {line} looks like a total of the rows above it. Delete it, or rename "{cell}".')

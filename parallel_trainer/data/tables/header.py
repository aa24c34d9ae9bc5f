"""Finds the table in a grid of cells: below any title, with a header or without. It says what it leaves out."""

from collections import Counter
from pathlib import Path

import numpy as np

from parallel_trainer.config.data import TableFormat
from parallel_trainer.data.tables import cells
from parallel_trainer.data.tables.dataframes import check_names
from parallel_trainer.data.tables.header_rows import SAMPLE_ROWS, Row, column_names, further_header_rows, is_header
from parallel_trainer.data.tables.stray_rows import (
    check_last_rows,
    check_unnamed_total,
    check_widths,
    commented_rows_remark,
    without_comments,
)
from parallel_trainer.data.tables.table import Table
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing


def lay_out(grid: list[Row], path: Path, options: TableFormat, *, may_name_rows: bool = False) -> Table:
    """With `may_name_rows`, a first cell for which the header has no name may be any text, and not only a number."""
    rows = [(line, row) for line, row in grid if line > (options.skip or 0) and any(row)]
    if not rows:
        raise InputError(f"{path} has no rows of data. Check that it is the right file.")
    rows, comments = without_comments(rows, options)
    remarks = (
        [f"{path}: comments are left out (line{'s' * (len(comments) > 1)} {listing(comments)})."] if comments else []
    )
    start = 0 if options.skip is not None else _first_full_row(rows)
    if _has_row_names(rows[start:], may_name_rows):
        rows[start] = rows[start][0], ["", *rows[start][1]]
        remarks.append(f"{path}: the header is one name short, so each row's first cell is taken as its name, as in R.")
    has_header = is_header(rows[start:], path, options) if options.header is None else options.header
    if not has_header:
        start = _first_data_row(rows, start, path)
    stop = start + 1 + further_header_rows(rows[start + 1 :], options) if has_header else start
    first = start
    while start and has_header and _repeats_a_name(rows[first][1], rows[start - 1][1]):
        start -= 1  # a row of few headings was taken for a title
    if start:
        remarks.append(f"{path}: the table starts on line {rows[start][0]}; what is above it is taken as a title.")
    header, body = rows[start:stop], rows[stop:]
    if not body:
        raise InputError(f"{path} has a header and no rows of data. Check that it is the right file.")
    names, lines = column_names(header)
    if len(header) > 1:
        remarks.append(
            f"{path}: lines {header[0][0]} to {header[-1][0]} look like a header with units or headings, and not "
            f"like data. The columns are named by line{'s' * (len(lines) > 1)} {listing(lines)}."
        )
    table = _table(names, body, path, options)
    check_unnamed_total(table)
    table.remarks += remarks + commented_rows_remark(body, path)
    return table


def _table(header: list[str], body: list[Row], path: Path, options: TableFormat) -> Table:
    width, has_header = check_widths(header, body, path), bool(header)
    check_last_rows(body, path)
    matrix = np.array([row for _, row in body], dtype=object)
    header = [*header, *[""] * width][:width]
    used = [at for at in range(width) if header[at] or any(matrix[:, at])]
    if not has_header:
        used = list(range(used[-1] + 1))
    names = [" ".join(header[at].split()) or f"{'column ' * has_header}{at + 1}" for at in used]
    check_names(names, path, " If the next line names the columns too, join the two lines into one.")
    columns = {name: matrix[:, at] for name, at in zip(names, used, strict=True)}
    table = Table(columns, [(path, len(body))], options, np.array([line for line, _ in body]))
    table.has_header = has_header
    if has_header and used[0] == 0 and header[0] in ("", "Unnamed: 0"):  # as pandas and R write their row numbers
        table.non_input_columns = {names[0]}
    return table


def _repeats_a_name(names: list[str], above: list[str]) -> bool:
    """Tell whether names repeat, below a row that has a heading for some of their columns."""
    given = list(filter(None, names))
    return len(set(given)) < len(given) and len(above) == len(names) and any(above[1:])


def _has_row_names(rows: list[Row], may_be_text: bool) -> bool:
    body = [row for _, row in rows[1:]]
    if len(body) < 2 or any(len(row) != len(rows[0][1]) + 1 for row in body) or not any(row[-1] for row in body):
        return False
    names = [row[0] for row in body]
    are_numbers = all(map(str.isdecimal, names)) and sorted(names, key=int) == names
    return len(set(names)) == len(names) and (may_be_text or are_numbers) and not any(map(cells.is_number, rows[0][1]))


def _first_full_row(rows: list[Row]) -> int:
    counts = [sum(map(bool, row)) for _, row in rows[:SAMPLE_ROWS]]
    usual = Counter(len(row) for _, row in rows[:SAMPLE_ROWS]).most_common(1)[0][0]
    fullest = min(max(counts), usual)
    for index, (_, row) in enumerate(rows[:SAMPLE_ROWS]):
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

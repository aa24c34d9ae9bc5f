"""Finds the table in a grid of cells: below any title, with a header or without.

Comments are left out, with a remark. A row that may not be data, such as a total, is refused with its line.
"""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from parallel_trainer.config.data import TableFormat
from parallel_trainer.runtime import cells
from parallel_trainer.runtime.table import Table, check_names, check_size
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing

Row = tuple[int, list[str]]
"""A line's number, from 1, and its cells without spaces around them."""

_SAMPLE_ROWS = 200
_MOST_HEADER_ROWS = 5
_FEWEST_TO_COMPARE = 5  # rows of data
_TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")
_STATISTICS = (
    *("average", "averages", "avg", "mean", "means", "median", "sd", "std", "stdev", "std dev", "standard deviation"),
    *("mittelwert", "durchschnitt", "moyenne", "promedio"),
)
_LAST_ROWS = 6
_FEWEST_SUMMED = 5  # rows


def lay_out(grid: list[Row], path: Path, options: TableFormat, *, may_name_rows: bool = False) -> Table:
    """With `may_name_rows`, a first cell for which the header has no name may be any text, and not only a number."""
    rows = [(line, row) for line, row in grid if line > (options.skip or 0) and any(row)]
    if not rows:
        raise InputError(f"{path} has no rows of data. Check that it is the right file.")
    check_size(len(rows), max(len(row) for _, row in rows[:_SAMPLE_ROWS]), path)
    rows, comments = _without_comments(rows, options)
    remarks = [f"{path}: comments are left out ({_lines(comments)})."] if comments else []
    start = 0 if options.skip is not None else _first_full_row(rows)
    if _has_row_names(rows[start:], may_name_rows):
        rows[start] = rows[start][0], ["", *rows[start][1]]
        remarks.append(f"{path}: the header is one name short, so each row's first cell is taken as its name, as in R.")
    has_header = _is_header(rows[start:], path, options) if options.header is None else options.header
    if not has_header:
        start = _first_data_row(rows, start, path)
    stop = start + 1 + _further_header_rows(rows[start + 1 :], options) if has_header else start
    first = start
    while start and has_header and _repeats_a_name(rows[first][1], rows[start - 1][1]):
        start -= 1  # a row of few headings was taken for a title
    if start:
        remarks.append(f"{path}: the table starts on line {rows[start][0]}; what is above it is taken as a title.")
    header, body = rows[start:stop], rows[stop:]
    if not body:
        raise InputError(f"{path} has a header and no rows of data. Check that it is the right file.")
    names, lines = _column_names(header)
    if len(header) > 1:
        remarks.append(
            f"{path}: lines {header[0][0]} to {header[-1][0]} look like a header with units or headings, and not "
            f"like data. The columns are named by {_lines(lines)}."
        )
    table = _table(names, body, path, options)
    _check_unnamed_total(table)
    table.remarks += remarks + _commented_rows_remark(body, path)
    return table


def _table(header: list[str], body: list[Row], path: Path, options: TableFormat) -> Table:
    width, has_header = _check_widths(header, body, path), bool(header)
    _check_last_rows(body, path)
    matrix = np.array([row for _, row in body], dtype=object)
    header = [*header, *[""] * width][:width]
    used = [at for at in range(width) if header[at] or any(matrix[:, at])]
    if not has_header:
        used = list(range(used[-1] + 1))
    names = [" ".join(header[at].split()) or (f"column {at + 1}" if has_header else str(at + 1)) for at in used]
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
    counts = [sum(map(bool, row)) for _, row in rows[:_SAMPLE_ROWS]]
    usual = Counter(len(row) for _, row in rows[:_SAMPLE_ROWS]).most_common(1)[0][0]
    fullest = min(max(counts), usual)
    for index, (_, row) in enumerate(rows[:_SAMPLE_ROWS]):
        unnamed_index = len(row) == 2 and not row[0]
        if (2 * counts[index] > fullest or unnamed_index) and len(row) >= fullest - 1:
            return index
    return 0


def _first_data_row(rows: list[Row], full: int, path: Path) -> int:
    """Without a header, only a short line of text can be told from a row with many missing values."""
    start = 0
    while start < full and len(rows[start][1]) < len(rows[full][1]) and not cells.is_number(rows[start][1][0]):
        start += 1
    for line, row in rows[start:full]:
        if row[0] and not any(row[1:]) and not cells.is_number(row[0]):
            raise InputError(
                f'{path}, line {line}: "{row[0][:60]}" may be a title or a row with missing values. '
                "Set data.table.skip to the number of lines above the table, or to 0.",
                "data.table",
            )
    return start


def _is_header(rows: list[Row], path: Path, options: TableFormat) -> bool:
    """Let each column say whether its first cell is like the others."""
    (line, first), body = rows[0], [row for _, row in rows[1:] if row != rows[0][1]]
    blank = _blanks(options)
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
        if _names_a_scale(first, body[:_SAMPLE_ROWS]):
            raise InputError(
                f'{path}, line {line}: "{alike[0][:60]}" to "{alike[-1][:60]}" rise as years or wavelengths in a '
                "header do, but may be a row of data. Set data.table.header to true or false.",
                "data.table",
            )
        return False
    raise InputError(
        f'{path}, line {line}: this may be a header, as "{[*unlike, *unseen][0][:60]}" suggests, or a row of data, as '
        f'"{alike[0][:60]}" does. Set data.table.header to true or false.',
        "data.table",
    )


def _further_header_rows(rows: Sequence[Row], options: TableFormat) -> int:
    """Count the first of the rows below a header that name or describe columns too, as a row of units does."""
    for count in range(min(_MOST_HEADER_ROWS, len(rows) - 1)):
        row = rows[count][1]
        names_the_index = count > 0 and not any(row[1:]) and not cells.is_number(row[0])  # as pandas writes it
        if not (names_the_index or _has_words_over_numbers(rows[count:], options)):
            return count
    return 0


def _has_words_over_numbers(rows: Sequence[Row], options: TableFormat) -> bool:
    """Tell a first row that has no value like those below it, and words where they have numbers."""
    blank, words, others = _blanks(options), 0, 0
    for at, cell in enumerate(rows[0][1]):
        below = [row[at] for _, row in rows[1:_SAMPLE_ROWS] if at < len(row) and row[at] not in blank]
        if cell in blank:
            continue
        if cells.is_number(cell) or cells.is_measure(cell) or cells.is_date(cell) or cell in below[_MOST_HEADER_ROWS:]:
            return False
        is_of_numbers = 2 * sum(map(cells.is_number, below[-20:])) > len(below[-20:])
        if cell in below and not is_of_numbers:
            return False
        words, others = words + is_of_numbers, others + (not is_of_numbers)
    return words > 1 or (words, others) == (1, 0)


def _column_names(header: Sequence[Row]) -> tuple[list[str], list[int]]:
    """Return the names, and the lines that gave them: the first row that tells the columns apart, or else all."""
    if not header:
        return [], []
    width = max(len(row) for _, row in header)
    rows = [[*row, *[""] * width][:width] for _, row in header]
    named = [at for at in range(width) if any(row[at] for row in rows)]
    for (line, _), row in zip(header, rows, strict=True):
        if len({row[at] for at in named} - {""}) == len(named) or len(rows) == 1:
            return row, [line]
    # A heading that is merged across several columns stands in the first of them.
    upper = [[next((cell for cell in row[at::-1] if cell), "") for at in range(width)] for row in rows[:-1]]
    names = [" ".join(dict.fromkeys(filter(None, parts))) for parts in zip(*upper, rows[-1], strict=True)]
    return [name if at in named else "" for at, name in enumerate(names)], [line for line, _ in header]


def _names_a_scale(first: list[str], body: list[list[str]]) -> bool:
    """Tell numbers that rise in equal steps as no other row's do, or that rise and lie far from those below."""
    places = [at for at, cell in enumerate(first) if cells.is_number(cell)]
    if len(places) < 2 or not (np.diff([_value(first[at]) for at in places]) > 0).all():
        return False
    values = np.array([[_value(row[at]) for at in places] for row in (first, *body) if len(row) == len(first)])
    values = values[~np.isnan(values).any(axis=1)]
    if len(values) <= _FEWEST_TO_COMPARE:
        return False
    steps = np.diff(values)
    is_even = np.isclose(steps, steps[:, :1]).all(axis=1) & (steps[:, 0] != 0)
    low, high = values[1:].min(axis=0), values[1:].max(axis=0)
    is_far = (values[0] < 2 * low - high) | (values[0] > 2 * high - low)
    return bool(is_far.all() or (is_even[0] and not is_even[1:].any() and (len(places) > 3 or is_far.any())))


def _value(cell: str) -> float:
    return next((value for mark in cells.MARKS if (value := cells.number(cell, mark)) is not None), np.nan)


def _blanks(options: TableFormat) -> frozenset[str]:
    return cells.MISSING | cells.MISSING_NUMBER | set(map(str, options.missing))


def _without_comments(rows: list[Row], options: TableFormat) -> tuple[list[Row], list[int]]:
    """Return the other rows, and the comments' lines. The last comment above the data may be its header."""
    plain = [(line, row) for line, row in rows if not _is_marked(row)]
    if len(plain) in (0, len(rows)):
        return rows, []
    width = Counter(len(row) for _, row in plain).most_common(1)[0][0]
    # A full row that begins with "#1" or "#ff0000" is data.
    above = list(itertools.takewhile(lambda row: row[1][0][:2] in ("#", "# ", "##") or _is_odd(row, width), rows))
    kept = [row for row in rows[len(above) :] if not _is_odd(row, width)]
    if above and options.header is not False and not _has_words_over_numbers(kept, options):
        line, names = above[-1]
        names = names[1:] if names[0] == "#" and len(names) == width + 1 else names  # as np.savetxt writes it
        if len(names) == width:
            kept.insert(0, (line, names))
    return kept, sorted({line for line, _ in rows} - {line for line, _ in kept})


def _is_odd(row: Row, width: int) -> bool:
    return _is_marked(row[1]) and len(row[1]) != width


def _is_marked(row: list[str]) -> bool:
    return row[0].startswith("#") and row[0] not in cells.MISSING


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
            fix = "Give it a cell for each column, or delete it if it is a note."
            if len(row) >= width:
                fix = "Put quotes around any cell that holds the delimiter, or name every column."
                if line == body[0][0]:
                    fix += " If the header is further down, set data.table.skip."
            raise InputError(f"{path}, line {line} has {counted(row, 'cell')}, but {wanted}. {fix}")
    return width


def _check_last_rows(body: list[Row], path: Path) -> None:
    for index in range(max(0, len(body) - _LAST_ROWS), len(body)):
        line, row = body[index]
        at, cell = next((at, cell) for at, cell in enumerate(row) if cell)
        above, word = [other[at] for _, other in body[:index]], re.sub(r"[:.]*(\s*\(.*\))?[:.]*$", "", cell.lower())
        is_total = word in _TOTALS and index == len(body) - 1
        is_statistic = word in _STATISTICS and 2 * len(set(above)) > len(above) > 1  # among names, not categories
        if (is_total or is_statistic) and cell not in above:
            raise InputError(
                f"{path}, line {line} looks like a {'total' if is_total else 'summary'} of the rows above it. "
                f'Delete it, or rename "{cell}".'
            )


def _check_unnamed_total(table: Table) -> None:
    """Refuse a last row that holds the sum of each column of numbers or, with a name missing, the mean."""
    if table.rows <= _FEWEST_SUMMED:
        return
    are_sums, are_means, lacks_a_name = [], [], False
    for column in table.columns.values():
        if not column.cells[-1]:
            lacks_a_name |= all(column.cells[:-1])
        elif cells.is_number(column.cells[-1]) and column.kind == "number":
            values = column.parsed(column.marks[0])
            above, last = values[:-1], values[-1]
            total, decimals = np.nansum(above), len(re.split("[.,]", column.cells[-1])[-1]) * bool(last % 1)
            rounding = 0.51 * 10.0**-decimals * (1 + len(above) * bool(decimals)) + 1e-9 * abs(total)
            are_sums.append(abs(last - total) <= rounding and last not in above)
            are_means.append(abs(last - np.nanmean(above)) <= 0.51 * 10.0**-decimals and last not in above)
            if not (are_sums[-1] or are_means[-1]):
                return
    if len(are_sums) > 1 and (all(are_sums) or (all(are_means) and lacks_a_name)):
        what = "sums" if all(are_sums) else "means"
        raise InputError(f"{table.place(table.rows - 1)} holds the {what} of the rows above it. Delete it.")


def _commented_rows_remark(body: list[Row], path: Path) -> list[str]:
    """A few full rows that begin with "#" may have been commented out."""
    lines = [line for line, row in body if _is_marked(row)]
    if not 0 < 4 * len(lines) < len(body):
        return []
    where = _lines(lines)
    return [f'{path}: a full row is taken as data, though it begins with "#" ({where}). Delete it if it is not.']


def _lines(numbers: list[int]) -> str:
    return f"{'lines' if len(numbers) > 1 else 'line'} {listing(numbers)}"

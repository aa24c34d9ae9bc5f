"""Finds the rows of a table that are not data: comments, which are left out, and others, which are refused."""

import itertools
import re
from collections import Counter
from pathlib import Path

import numpy as np

from parallel_trainer.config.data import TableFormat
from parallel_trainer.data.tables import cells
from parallel_trainer.data.tables.header_rows import Row, has_words_over_numbers
from parallel_trainer.data.tables.table import Table
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing

_TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")
_STATISTICS = (
    *("average", "averages", "avg", "mean", "means", "median", "sd", "std", "stdev", "std dev", "standard deviation"),
    *("mittelwert", "durchschnitt", "moyenne", "promedio"),
)
_LAST_ROWS = 6
_FEWEST_SUMMED = 5  # rows


def without_comments(rows: list[Row], options: TableFormat) -> tuple[list[Row], list[int]]:
    """Return the other rows, and the comments' lines. The last comment above the data may be its header."""
    plain = [(line, row) for line, row in rows if not row[0].startswith("#")]
    if len(plain) in (0, len(rows)):
        return rows, []
    width = Counter(len(row) for _, row in plain).most_common(1)[0][0]
    # A full row that begins with "#1" or "#ff0000" is data.
    above = list(itertools.takewhile(lambda row: row[1][0][:2] in ("#", "# ", "##") or _is_odd(row, width), rows))
    kept = [row for row in rows[len(above) :] if not _is_odd(row, width)]
    if above and options.header is not False and not has_words_over_numbers(kept, options):
        line, names = above[-1]
        names = names[1:] if names[0] == "#" and len(names) == width + 1 else names  # as np.savetxt writes it
        kept = [(line, names)] * (len(names) == width) + kept
    return kept, sorted({line for line, _ in rows} - {line for line, _ in kept})


def _is_odd(row: Row, width: int) -> bool:
    return row[1][0].startswith("#") and not row[1][0].startswith("#N/A") and len(row[1]) != width


def check_widths(header: list[str], body: list[Row], path: Path) -> int:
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
                cure += " If the header is further down, set data.table.skip." * (line == body[0][0])
            raise InputError(f"{path}, line {line} has {counted(row, 'cell')}, but {wanted}. {cure}")
    return width


def check_last_rows(body: list[Row], path: Path) -> None:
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


def check_unnamed_total(table: Table) -> None:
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


def commented_rows_remark(body: list[Row], path: Path) -> list[str]:
    """A few full rows that begin with "#" may have been commented out."""
    lines = [line for line, row in body if row[0].startswith("#") and not row[0].startswith("#N/A")]
    if not 0 < 4 * len(lines) < len(body):
        return []
    where = f"line{'s' * (len(lines) > 1)} {listing(lines)}"
    return [f'{path}: a full row is taken as data, though it begins with "#" ({where}). Delete it if it is not.']

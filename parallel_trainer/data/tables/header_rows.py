"""Tells the rows that name a table's columns from its data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from parallel_trainer.config.data import TableFormat
from parallel_trainer.data.tables import cells
from parallel_trainer.support.errors import InputError

Row = tuple[int, list[str]]
"""A line's number, from 1, and its cells without spaces around them."""

SAMPLE_ROWS = 200

_MOST_HEADER_ROWS = 5
_FEWEST_TO_COMPARE = 5  # rows of data


def is_header(rows: list[Row], path: Path, options: TableFormat) -> bool:
    """Let each column say whether its first cell is like the others."""
    (line, first), body = rows[0], [row for _, row in rows[1:] if row != rows[0][1]]
    blank = _blanks(options)
    alike, unlike, unseen = [], [], []
    for at, cell in enumerate(first):
        if cell in blank:
            continue
        below = [row[at] for row in body[:SAMPLE_ROWS] if at < len(row) and row[at] not in blank]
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
        if _names_a_scale(first, body[:SAMPLE_ROWS]):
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


def further_header_rows(rows: Sequence[Row], options: TableFormat) -> int:
    """Count the first of the rows below a header that name or describe columns too, as a row of units does."""
    for count in range(min(_MOST_HEADER_ROWS, len(rows) - 1)):
        row = rows[count][1]
        names_the_index = count > 0 and not any(row[1:]) and not cells.is_number(row[0])  # as pandas writes it
        if not (names_the_index or has_words_over_numbers(rows[count:], options)):
            return count
    return 0


def has_words_over_numbers(rows: Sequence[Row], options: TableFormat) -> bool:
    """Tell a first row that has no value like those below it, and words where they have numbers."""
    blank, words, others = _blanks(options), 0, 0
    for at, cell in enumerate(rows[0][1]):
        below = [row[at] for _, row in rows[1:SAMPLE_ROWS] if at < len(row) and row[at] not in blank]
        if cell in blank:
            continue
        if cells.is_number(cell) or cells.is_measure(cell) or cells.is_date(cell) or cell in below[_MOST_HEADER_ROWS:]:
            return False
        is_of_numbers = 2 * sum(map(cells.is_number, below[-20:])) > len(below[-20:])
        if cell in below and not is_of_numbers:
            return False
        words, others = words + is_of_numbers, others + (not is_of_numbers)
    return words > 1 or (words, others) == (1, 0)


def column_names(header: Sequence[Row]) -> tuple[list[str], list[int]]:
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

"""When each row was recorded, for a split in time: by `split.time`, or else as the rows stand, if their dates agree."""

import re
import warnings

import numpy as np

from parallel_trainer.data.formats.open import ArrayFile
from parallel_trainer.data.row_metadata import read_labels
from parallel_trainer.runtime.cells import as_text
from parallel_trainer.runtime.table import Column
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

_KEY = "split.time"
_NAMES = {"date", "datetime", "timestamp"}  # under which any numbers are times
_IN_DIGITS = re.compile(r"(19|20)\d\d([-/](0[1-9]|1[0-2])|(0[1-9]|1[0-2])[0-3]\d)")  # 2019-12, or 20191231


def read_times(file: ArrayFile, name: str | None, rows: int) -> tuple[np.ndarray | None, str | None]:
    """Return a number for each row that rises with time, unless the file has no dates, and any note."""
    if name is not None:
        return _named(file, name, rows), None
    columns = [own for own in file.table.columns.values() if _holds_dates(own)] if file.table else []
    dated = [(own.name, times) for own in columns for times in _readings(own)]
    for _, times in dated:
        if (np.diff(times[~np.isnan(times)]) >= 0).all() and np.nanmax(times) > np.nanmin(times):
            return None if np.isnan(times).any() else times, None
    varied = {name: times for name, times in dated if np.nanmax(times) > np.nanmin(times)}
    for name, times in dated:
        if name in varied and (np.diff(times) <= 0).all():
            return times, f'The rows go back in time by "{name}", so the split takes them from the last to the first.'
    if varied:
        raise InputError(
            f"The split is in time, but the rows are not in the order of their dates ({listing(varied)}), so later "
            f"rows would train a model that earlier ones score. Set {_KEY} to the column that says when each row was "
            "recorded or, if the rows are in order as they stand, to false.",
            _KEY,
        )
    return None, None


def _holds_dates(column: Column) -> bool:
    if column.kind == "date" or (column.kind == "number" and column.name.lower() in _NAMES):
        return True
    present = column.cells[~column.missing]
    return len(present) > 0 and all(_IN_DIGITS.fullmatch(as_text(cell)) for cell in present)


def _named(file: ArrayFile, name: str, rows: int) -> np.ndarray:
    column = file.table.column(name, _KEY) if file.table else None
    if column is None or column.kind == "number":
        return np.unique(read_labels(file, name, rows, _KEY), return_inverse=True)[1]
    column.values(_KEY)  # which refuses a missing one
    orders = [np.unique(times, return_inverse=True)[1] for times in _readings(column)]
    if not orders or not np.array_equal(orders[0], orders[-1]):
        problem = "may have the day or the month first" if orders else "holds neither numbers nor dates of one form"
        raise InputError(f'Column "{column.name}" {problem}. Write its dates as 2024-12-31.', _KEY)
    return orders[0]


def _readings(column: Column) -> list[np.ndarray]:
    """Return the seconds of each way in which all its dates can be read, with NaN where one is missing."""
    import pandas as pd

    if column.kind == "number":
        return [] if len(column.strays) or column.missing.all() else [column.numbers(_KEY)]
    cells, found = pd.Series(column.cells).mask(column.missing), []
    for options in ({"format": "ISO8601"}, {"dayfirst": False}, {"dayfirst": True}):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of the format that it infers
            dates = pd.to_datetime(cells, errors="coerce", utc=True, **options)
        if np.array_equal(dates.isna(), column.missing) and not column.missing.all():
            found.append((dates - dates.min()).dt.total_seconds().to_numpy())
            if "format" in options:
                break
    return found

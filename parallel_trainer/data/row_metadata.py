"""What a file says of each row beside its inputs: targets, group, weight and id."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from parallel_trainer.config.schema import Config
from parallel_trainer.data.formats.open import ArrayFile
from parallel_trainer.data.targets import task_of
from parallel_trainer.runtime.arrays import check_finite
from parallel_trainer.runtime.table import Column, Table
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing


def read_column(file: ArrayFile, name: str, rows: int, key: str) -> np.ndarray:
    array = _by_row(file.read(name, key), name, rows, key)
    check_finite(array, name, key)
    return array


def _by_row(array: np.ndarray, name: str, rows: int, key: str) -> np.ndarray:
    if len(array) != rows and array.size == rows:  # a row vector
        array = array.reshape(-1)
    check_rows(array, name, rows, key)
    return array


def read_labels(file: ArrayFile, name: str, rows: int, key: str) -> np.ndarray:
    array = read_column(file, name, rows, key)
    if array.size != rows:
        raise InputError(f'"{name}" has the shape {array.shape}, but {key} needs one value per row.', key)
    return array.reshape(-1)


def read_targets(file: ArrayFile, config: Config, rows: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the one array of targets, or a list of them side by side, and any rows that have none.

    Those get the targets of another row. Where a row lacks only some, they are NaN.
    """
    names, key = config.data.target_names, "data.targets"
    names = file.table.expanded(names) if file.table else names
    if len(names) == 1 and file.table:
        values, missing = _table_targets(file.table, names[0], config, rows)
    else:
        each = [_with_missing(file, name, rows, only_numbers=len(names) > 1) for name in names]
        values = each[0] if len(each) == 1 else np.hstack([own.reshape(rows, -1) for own in each])
        absent = (values != values).reshape(rows, -1)
        missing = absent.any(axis=1) if config.loss and config.loss.name == "cox" else absent.all(axis=1)
    if missing.all():
        raise InputError(f"{listing(names)} has no value in any row. Name other targets.", key)
    if not missing.any():
        return values, None
    return values[np.where(missing, missing.argmin(), np.arange(rows))], np.flatnonzero(missing)


def _with_missing(file: ArrayFile, name: str, rows: int, *, only_numbers: bool) -> np.ndarray:
    key = "data.targets"
    column = file.table.column(name, key) if file.table else None
    if column and column.kind in ("number", "truth") and column.missing.any():
        array = column.numbers(key)
    else:
        array = _by_row(file.read(name, key), name, rows, key)
    if array.dtype.kind == "f" and np.isinf(array).any():
        check_finite(np.where(np.isnan(array), 0, array), name, key)
    return _numbers(array, name) if only_numbers else array


def read_named_targets(file: ArrayFile, names: dict[str, str], rows: int) -> dict[str, np.ndarray]:
    """Return targets that the user's loss gets as they are: whole-number types as int64, the rest as float64."""
    arrays = {key: _numbers(read_column(file, name, rows, "data.targets"), name) for key, name in sorted(names.items())}
    return {key: array.astype(np.int64 if array.dtype.kind in "iu" else np.float64) for key, array in arrays.items()}


def read_groups(file: ArrayFile, name: str | None, rows: int) -> np.ndarray | None:
    if name is None or not file.table:
        return None if name is None else read_labels(file, name, rows, "data.groups")
    column = file.table.column(name, "data.groups")
    groups = column.values("data.groups", as_labels=True, known=["NA"] if column.has_na_among_codes else [])
    check_rows(groups, name, rows, "data.groups")
    with suppress(InputError):  # "7" beside "7b" is a label like any other
        # Numbers sort in another way, which moves the folds. They stand in only if they tell the same groups apart.
        numbers = column.values("data.groups")
        if len(np.unique(numbers)) == len(np.unique(groups)):
            return numbers
    return groups


def read_group_codes(file: ArrayFile, name: str | None) -> np.ndarray | None:
    column = file.table.column(name, "data.groups") if name and file.table else None
    return column.names() if column and column.holds_codes else None


def read_stratum(file: ArrayFile, name: str, rows: int, *, is_label: bool) -> np.ndarray:
    """Return numbers or text, of which some may be missing."""
    key = "split.stratify"
    if not file.table:
        return read_labels(file, name, rows, key)
    column = file.table.column(name, key)
    return column.numbers(key) if column.kind == "number" and not is_label else column.labels().astype(str)


def read_ids(file: ArrayFile, name: str | None, rows: int) -> np.ndarray | None:
    if name is not None and file.table:
        ids = file.table.column(name, "data.id").names()
        check_rows(ids, name, rows, "data.id")
        return ids
    return None if name is None else read_labels(file, name, rows, "data.id")


def read_weights(file: ArrayFile, name: str | None, rows: int) -> np.ndarray | None:
    if name is None:
        return None
    key = "data.weights"
    weights = read_labels(file, name, rows, key)
    if weights.dtype.kind == "U":
        raise InputError(f'"{name}" holds text, but weights must be numbers. Name another.', key)
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        raise InputError(f'"{name}" is {weights[row]} in row {row}, but weights must be 0 or more. Correct it.', key)
    if not weights.any():
        raise InputError(f'"{name}" is 0 in every row, so no row would count. Name other weights.', key)
    return weights.astype(np.float64)


def check_rows(array: np.ndarray, name: str, rows: int, key: str) -> None:
    if len(array) != rows:
        raise InputError(
            f'"{name}" has {len(array):,} rows, but the inputs have {rows:,}: row {min(len(array), rows)} is '
            "the first without a partner. Every array needs the same rows, along its first axis or data.row_axis.",
            key,
        )


def spelling_variants(labels: Iterable[str]) -> str | None:
    """Name two labels that differ only in letter case, a closing full stop or leading zeros, if there are any."""
    seen: dict[str, str] = {}
    for label in labels:
        folded = label.lstrip("0") or "0" if label.isdecimal() else label.casefold().removesuffix(".") or label
        if seen.setdefault(folded, label) != label:
            return f'"{seen[folded]}" and "{label}"'
    return None


def _table_targets(table: Table, name: str, config: Config, rows: int) -> tuple[np.ndarray, np.ndarray]:
    key, data = "data.targets", config.data
    column = table.column(name, key)
    listed = any(table.find(other) is column for other in data.categorical)
    known = [label for label in data.classes or () if isinstance(label, str)]
    missing = column.missing & (column.labels(known) == "" if known else True)
    if missing.all():
        return column.cells, missing
    if missing.any() and not column.has_na_among_codes:  # which may be a class, and is refused
        column = Column(table, column.name, np.where(missing, column.cells[missing.argmin()], column.cells))
    values = column.values(key, as_labels=listed or bool(known), known=known)
    if column.holds_codes and data.encode_labels and not data.classes and task_of(values, config) == "classification":
        values = column.values(key, as_labels=True)
    check_rows(values, name, rows, key)
    return values, missing


def _numbers(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind == "U":
        message = f'"{name}" holds text, but several targets must all be numbers. Recode it, or name it alone.'
        raise InputError(message, "data.targets")
    return array

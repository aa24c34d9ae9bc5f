"""What a file says of each row beside its inputs: targets, group, weight and id."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from parallel_trainer.config.schema import Config
from parallel_trainer.data.formats.open import ArrayFile
from parallel_trainer.data.targets import task_of
from parallel_trainer.runtime.arrays import check_finite
from parallel_trainer.runtime.table import Table
from parallel_trainer.support.errors import InputError


def read_column(file: ArrayFile, name: str, rows: int, key: str) -> np.ndarray:
    array = file.read(name, key)
    if len(array) != rows and array.size == rows:  # a row vector
        array = array.reshape(-1)
    check_rows(array, name, rows, key)
    check_finite(array, name, key)
    return array


def read_labels(file: ArrayFile, name: str, rows: int, key: str) -> np.ndarray:
    array = read_column(file, name, rows, key)
    if array.size != rows:
        raise InputError(f'"{name}" has the shape {array.shape}, but {key} needs one value per row.', key)
    return array.reshape(-1)


def read_targets(file: ArrayFile, config: Config, rows: int) -> np.ndarray:
    """Return the one array of targets, or a list of them side by side."""
    names = config.data.target_names
    if len(names) == 1 and file.table:
        return _table_targets(file.table, names[0], config, rows)
    if len(names) == 1:
        return read_column(file, names[0], rows, "data.targets")
    return np.hstack([_numbers(file, name, rows).reshape(rows, -1) for name in names])


def read_named_targets(file: ArrayFile, names: dict[str, str], rows: int) -> dict[str, np.ndarray]:
    """Return targets that the user's loss gets as they are: whole-number types as int64, the rest as float64."""
    arrays = {key: _numbers(file, name, rows) for key, name in sorted(names.items())}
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


def _table_targets(table: Table, name: str, config: Config, rows: int) -> np.ndarray:
    key, data = "data.targets", config.data
    column = table.column(name, key)
    listed = any(table.find(other) is column for other in data.categorical)
    known = [label for label in data.classes or () if isinstance(label, str)]
    values = column.values(key, as_labels=listed or bool(known), known=known)
    if column.holds_codes and data.encode_labels and not data.classes and task_of(values, config) == "classification":
        values = column.values(key, as_labels=True)
    check_rows(values, name, rows, key)
    if (
        values.dtype.kind == "U"
        and not (data.classes or table.verbatim)
        and (variants := spelling_variants(np.unique(values)))
    ):
        message = f'Column "{column.name}" has both {variants}. Spell them alike, or list every class in data.classes.'
        raise InputError(message, key)
    return values


def _numbers(file: ArrayFile, name: str, rows: int) -> np.ndarray:
    array = read_column(file, name, rows, "data.targets")
    if array.dtype.kind == "U":
        message = f'"{name}" holds text, but several targets must all be numbers. Recode it, or name it alone.'
        raise InputError(message, "data.targets")
    return array

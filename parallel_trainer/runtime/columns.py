"""Predictions as named columns, and those as CSV that a spreadsheet opens as data."""

import codecs
import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from parallel_trainer.runtime.arrays import blocks
from parallel_trainer.support.nested import leaves

_HEADINGS = {
    "rows": "row",
    "folds": "fold",
    "trials": "trial",
    "groups": "group",
    "weights": "weight",
    "targets": "target",
    "predictions": "prediction",
    "low": "low",
    "high": "high",
    "probabilities": "probability",
    "sets": "set",
}
_OF_PREDICT = re.compile("row_?|set_?|(prediction|probability|low|high)([_/].*)?")
_CELL_COST = 4  # a Python number against one in an array
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def as_columns(arrays: dict[str, Any], targets: Sequence[str], id_name: str | None) -> dict[str, np.ndarray] | None:
    """Spread arrays over named columns; None if a row is more than a short vector. `targets` are their names."""
    if arrays.get("sets") is not None:
        arrays = arrays | {"sets": _listed(arrays["sets"], arrays.get("classes"))}
    columns: dict[str, np.ndarray] = {}
    for name, heading in _HEADINGS.items():
        for title, array in leaves(arrays.get(name), heading):
            too_deep = name == "probabilities" and array.ndim > 2
            if len(array) != len(arrays["rows"]) or array[:1].size > 10_000 or too_deep:
                return None
            table = array.reshape(len(array), -1)
            labels = targets if len(targets) == table.shape[1] else range(table.shape[1])
            labels = arrays["classes"] if name == "probabilities" and "classes" in arrays else labels
            titles = [title] if table.shape[1] == 1 else [f"{title}_{label}" for label in labels]
            columns |= dict(zip(titles, table.T, strict=False))
    if arrays.get("ids") is None:
        return columns
    name = id_name or "id"  # frames have ids of their own
    # The id keeps the user's name even where that is one of ours, such as "row".
    return {name: arrays["ids"]} | {f"{t}_" if t == name else t: column for t, column in columns.items()}


def _listed(sets: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    labels = (np.arange(sets.shape[1]) if classes is None else classes).astype(str)
    return np.array(["|".join(labels[members]) for members in sets])


def holds_predictions(path: Path) -> bool:
    """Tell a CSV file of `predict` by its columns, of which the first may be an id. An out-of-fold table has more."""
    with path.open(encoding="utf-8-sig", errors="replace") as text:
        names = next(csv.reader([text.readline(2**16)]))
    others = [name for name in names if not _OF_PREDICT.fullmatch(name)]
    return (
        any(name.startswith("prediction") for name in names)
        and {"row", "row_"} & set(names) != set()
        and others in ([], names[:1])
    )


def write_columns(file: BinaryIO, columns: Mapping[str, np.ndarray]) -> None:
    texts = [columns, *(column.tolist() for column in columns.values() if column.dtype.kind not in "biuf")]
    is_ascii = all(str(cell).isascii() for cells in texts for cell in cells)
    # Without a byte order mark, Excel reads anything beyond ASCII in the local code page.
    writer = csv.writer(codecs.getwriter("ascii" if is_ascii else "utf-8-sig")(file), lineterminator="\n")
    writer.writerow(map(_cell, columns))
    for rows in blocks(max(map(len, columns.values())), _CELL_COST * len(columns)):
        parts = (column[rows] for column in columns.values())
        cells = [c.tolist() if c.dtype.kind in "biuf" else list(map(_cell, c.tolist())) for c in parts]
        writer.writerows(zip(*cells, strict=True))


def _cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r") else value

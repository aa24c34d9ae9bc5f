"""CSV that a spreadsheet opens as data."""

import codecs
import csv
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.runtime.arrays import blocks
from parallel_trainer.storage.files.atomic import writing

_CELL_COST = 4  # a Python number against one in an array
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def write_csv(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    texts = [columns, *(column.tolist() for column in columns.values() if column.dtype.kind not in "biuf")]
    is_ascii = all(str(cell).isascii() for cells in texts for cell in cells)
    with writing(path) as file:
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

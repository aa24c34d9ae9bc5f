"""CSV that a spreadsheet opens as data."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.runs.atomic import write_bytes

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def write_csv(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    cells = [c.tolist() if c.dtype.kind in "biuf" else list(map(_cell, c.tolist())) for c in columns.values()]
    writer.writerows(zip(*cells, strict=True))
    content = text.getvalue()
    # Without a byte order mark, Excel reads anything beyond ASCII in the local code page.
    write_bytes(path, content.encode("ascii" if content.isascii() else "utf-8-sig"))


def _cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r") else value

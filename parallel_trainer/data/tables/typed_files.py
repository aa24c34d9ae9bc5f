"""Reads tables whose columns have types: Parquet, Feather, Stata, JSON Lines and ARFF."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.config.data import TableFormat
from parallel_trainer.data.tables.dataframes import frame_table, named_table
from parallel_trainer.data.tables.table import Table
from parallel_trainer.support.errors import InputError, missing_extra


def read_typed_table(path: Path, head: bytes, options: TableFormat) -> Table | None:
    """Return None if the file, which begins with `head`, is of none of these kinds."""
    if (kind := _kind(path, head)) is None:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            columns = _READERS[kind](path)
    except ImportError:
        raise missing_extra(f"Reading {path}", "pyarrow") from None
    except UnicodeEncodeError:  # SciPy's
        raise InputError(f"The labels in an ARFF file must be ASCII, and {path} has others. Save it as CSV.") from None
    except Exception as error:  # each library has errors of its own
        cause = str(error).rstrip(".") or type(error).__name__
        raise InputError(
            f"Cannot read {path} as {kind}: {cause}. If it is cut off, copy it again; or else save it as CSV."
        ) from None
    return named_table(columns, path, options) if isinstance(columns, dict) else frame_table(columns, path, options)


def _kind(path: Path, head: bytes) -> str | None:
    lines = [line.strip().lower() for line in head.removeprefix(b"\xef\xbb\xbf").splitlines()]
    first = next((line for line in lines if line and not line.startswith(b"%")), b"")
    fits = {
        "Parquet": head.startswith(b"PAR1"),
        "Feather": head.startswith((b"ARROW1", b"FEA1")),
        "Stata": head.startswith(b"<stata_dta>") or (path.suffix == ".dta" and b"\0" in head),
        "JSON Lines": first.startswith((b'{"', b'{ "')) or ".jsonl" in path.suffixes,
        "ARFF": first.startswith(b"@relation"),
    }
    return next((kind for kind, found in fits.items() if found), None)


def _parquet(path: Path) -> Any:
    from pyarrow import parquet

    with parquet.ParquetFile(path, pre_buffer=False) as file:
        return _from_arrow(file.read(use_threads=False))


def _feather(path: Path) -> Any:
    from pyarrow import feather

    return _from_arrow(feather.read_table(path, use_threads=False))


def _from_arrow(table: Any) -> Any:
    """Without threads, since the workers are forked from this process; and with no whole number made a float."""
    return table.to_pandas(use_threads=False, integer_object_nulls=True)


def _stata(path: Path) -> Any:
    import pandas as pd

    return pd.read_stata(path)


def _json_lines(path: Path) -> Any:
    import pandas as pd

    options = {"dtype": False, "convert_dates": False, "precise_float": True, "encoding": "utf-8-sig"}
    records = pd.read_json(path, lines=True, typ="series", **options).tolist()
    frame = pd.DataFrame(records)
    for name, column in frame.items():
        if column.dtype == float and column.abs().max() >= 2**53:  # a gap has made floats of whole numbers
            frame[name] = pd.Series([record.get(name) for record in records], dtype=object)
        if column.dtype == object and any(isinstance(cell, list | dict) for cell in column):
            raise ValueError(f'"{name}" holds lists or objects, and a table needs one value in each cell')
    return frame


def _arff(path: Path) -> dict[str, np.ndarray]:
    from scipy.io import arff

    with path.open(encoding="utf-8-sig") as file:
        records = arff.loadarff(file)[0]
    return {name: records[name] for name in records.dtype.names}


_READERS: dict[str, Callable[[Path], Any]] = {
    "Parquet": _parquet,
    "Feather": _feather,
    "Stata": _stata,
    "JSON Lines": _json_lines,
    "ARFF": _arff,
}

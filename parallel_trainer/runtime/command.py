"""`python load.py DATA --output FILE`: an export's own command, which writes what `predict` writes."""

import argparse
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.runtime.columns import as_columns, holds_predictions, write_columns
from parallel_trainer.runtime.exported import Export
from parallel_trainer.runtime.preprocessing import Json
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, plain_text


def main(export: Export, read_ids: Callable[[Path, Json, int], Any]) -> int:
    parser = argparse.ArgumentParser(description="Predict the rows of a file. README.md says what it must hold.")
    parser.add_argument("data", type=Path, help="a file or folder like the one that trained the model")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="the .csv file to write")
    arguments = parser.parse_args()
    try:
        with warnings.catch_warnings(record=True) as raised:
            rows = _write(export, arguments.data, arguments.output, read_ids)
    except (InputError, OSError) as error:
        print(plain_text(f"Error: {error}"), file=sys.stderr)
        return 2
    for text in dict.fromkeys(str(warning.message) for warning in raised):
        print(plain_text(f"Warning: {text}"), file=sys.stderr)
    print(f"Wrote {counted(rows, 'row')} to {arguments.output}.")
    return 0


def _write(export: Export, data: Path, output: Path, read_ids: Callable[[Path, Json, int], Any]) -> int:
    if output.suffix.lower() != ".csv" or output.is_dir():
        raise InputError(f"{output} must be a file whose name ends in .csv.")
    if output.resolve() == data.resolve() or (
        output.exists() and output.stat().st_size and not holds_predictions(output)
    ):
        raise InputError(f"{output} holds other data, which would be lost. Choose another --output.")
    manifest = export.trials[0].manifest
    arrays, rows = export.predict([data], None, None)
    targets = manifest["data"].get("targets", "y")
    arrays |= {"rows": np.arange(rows), "ids": read_ids(data, manifest, rows)}
    columns = as_columns(arrays, targets if isinstance(targets, list) else [], manifest["data"].get("id"))
    if columns is None:
        raise InputError("These predictions have too many values per row for CSV. Call predict from Python.")
    output.parent.mkdir(parents=True, exist_ok=True)
    partial = output.with_name(f".{output.name}.partial")
    with partial.open("wb") as file:
        write_columns(file, columns)
    partial.replace(output)
    return rows

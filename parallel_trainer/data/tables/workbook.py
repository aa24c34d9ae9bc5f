"""Reads a sheet of an Excel workbook as a table."""

import warnings
import zipfile
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any

from parallel_trainer.config.data import TableFormat
from parallel_trainer.data.tables import cells
from parallel_trainer.data.tables.header import lay_out
from parallel_trainer.data.tables.table import Table
from parallel_trainer.support.errors import InputError, missing_extra
from parallel_trainer.support.text import listing

Grid = list[tuple[Any, ...]]


def read_workbook(path: Path, options: TableFormat) -> Table:
    try:
        import openpyxl
    except ImportError:
        raise missing_extra(f"Reading {path}", "openpyxl") from None
    try:
        # The warnings are of styles that it does not know.
        with warnings.catch_warnings(action="ignore", category=UserWarning), path.open("rb") as file:
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                grids = _grids(book, path, options.name)
            grid = grids[name := _only_sheet(grids, path)]
            width = max(map(len, grid), default=0)
            rows = [[cells.as_text(cell.value) for cell in row] + [""] * (width - len(row)) for row in grid]
            if not all(map(all, rows)):  # only a slower way of loading tells why a cell is empty
                sheet = openpyxl.load_workbook(file)[name]
                _check_computed(grid, sheet, path)
                _fill_merged_rows(rows, sheet)
    except (OSError, ValueError, KeyError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read the workbook {path}: {error}. Save it again.") from None
    return lay_out(list(enumerate(rows, 1)), path, options)


def _grids(book: Any, path: Path, name: str | None) -> dict[str, Grid]:
    if name not in (None, *book.sheetnames):
        raise InputError(f'{path} has no sheet "{name}". It has: {listing(book.sheetnames)}.', "data.table.name")
    grids = {}
    for sheet in book.worksheets:
        if sheet.title == name or (name is None and sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # some programs record wrong ones, which would cut rows off
            grids[sheet.title] = list(sheet.iter_rows())
    return grids


def _only_sheet(grids: dict[str, Grid], path: Path) -> str:
    def full_rows(name: str) -> int:
        return sum(sum(cell.value is not None for cell in row) > 1 for row in grids[name])

    tables = [name for name in grids if full_rows(name) > 1]
    if len(tables) > 1:
        message = f"{path} has tables on several sheets: {listing(tables)}. Set data.table.name to one of them."
        raise InputError(message, "data.table.name")
    return tables[0] if tables else max(grids, key=lambda name: len(grids[name]))


def _check_computed(grid: Grid, formulas: Any, path: Path) -> None:
    for line, row in enumerate(grid, 1):
        for place, cell in enumerate(row, 1):
            if cell.value is None and cell.data_type == "n" and formulas.cell(line, place).data_type == "f":
                raise InputError(
                    f"{path}, cell {cell.coordinate} has a formula that was never computed. "
                    "Open the workbook in a spreadsheet program, and save it."
                )


def _fill_merged_rows(rows: list[list[str]], sheet: Any) -> None:
    """A cell that is merged downwards holds for each of its rows. One that is merged across is a heading."""
    for merged in sheet.merged_cells.ranges:
        covered, place = rows[merged.min_row - 1 : merged.max_row], merged.min_col - 1
        for row in covered[1:]:
            if any(row) and place < len(row):
                row[place] = covered[0][place]

"""`assess --output`: each chart as SVG and PDF, and each table as CSV and LaTeX."""

import re
import sys
from pathlib import Path

import numpy as np

from parallel_trainer.analysis.charts import assessment_charts, image
from parallel_trainer.data.folds import Splits
from parallel_trainer.interface.assessment import (
    Assessment,
    DataTable,
    Estimate,
    assessment_blocks,
    data_tables,
    score_table,
)
from parallel_trainer.interface.tables import Table
from parallel_trainer.storage.files.atomic import write_bytes, write_json, write_text
from parallel_trainer.storage.files.spreadsheets import write_csv
from parallel_trainer.storage.results.out_of_fold import write_folds
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import plain_text

_MARK = "assessment.json"
_OURS = re.compile(
    r"(score|metrics|baselines|classes|threshold|subgroups-\d+|importance|mistakes|roc|precision-recall|predicted|residuals"
    r"|calibration)\.(csv|tex|svg|pdf)"
)
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "−": "$-$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


def check_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and ((folder / _MARK).exists() or not any(folder.iterdir()))):
        raise InputError(f"{folder} holds other files. Give --output a new folder, or one that assess wrote.")


def write_files(folder: Path, found: Assessment, splits: Splits) -> None:
    """What an earlier assessment left there goes, so that no file is of another run."""
    write_json(folder / _MARK, found.to_dict())
    for path in [path for path in folder.iterdir() if _OURS.fullmatch(path.name)]:
        path.unlink()
    for name, table in ({"score": score_table(found)} | data_tables(found)).items():
        write_csv(folder / f"{name}.csv", _columns(table))
        write_text(folder / f"{name}.tex", latex(table.as_text()))
    for name, _, axes in assessment_charts(found):
        for kind in ("svg", "pdf"):
            write_bytes(folder / f"{name}.{kind}", image(axes, kind))
    sentences = (block for block in assessment_blocks(found, sys.maxsize) if isinstance(block, str))
    write_text(folder / "summary.txt", "\n\n".join(sentences) + "\n")
    write_folds(folder / "folds.csv", splits, None, None)


def latex(table: Table) -> str:
    """Return a table for the booktabs package."""

    def line(cells: list[str]) -> str:
        return " & ".join(map(_escaped, cells)) + r" \\"

    lines = [r"\begin{table}", r"\centering", rf"\caption{{{_escaped(table.title)}}}"]
    lines += [rf"\begin{{tabular}}{{{'l' * len(table.header)}}}", r"\toprule", line(table.header), r"\midrule"]
    return "\n".join([*lines, *map(line, table.rows), r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _escaped(text: str) -> str:
    return " ".join(plain_text(text).split()).translate(_LATEX)


def _columns(table: DataTable) -> dict[str, np.ndarray]:
    """An estimate takes three columns."""
    columns = {}
    for name in table.header:
        cells = [row.get(name) for row in table.rows]
        if any(isinstance(cell, Estimate) for cell in cells):
            for title, field in ((name, "value"), (f"{name} low", "low"), (f"{name} high", "high")):
                columns[title] = np.array([getattr(cell, field, None) for cell in cells], object)
        else:
            columns[name] = np.array(cells, object)
    return columns

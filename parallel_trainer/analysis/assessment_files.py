"""`assess --output`: each chart as SVG and PDF, and each table as CSV and LaTeX."""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import xxhash

from parallel_trainer.analysis.charts import assessment_charts, image
from parallel_trainer.analysis.subject import Subject
from parallel_trainer.interface.assessment import (
    Assessment,
    DataTable,
    Estimate,
    assessment_blocks,
    data_tables,
    score_table,
)
from parallel_trainer.interface.tables import Table
from parallel_trainer.storage.files.atomic import read_json, storing, write_bytes, write_csv, write_json, write_text
from parallel_trainer.storage.results.out_of_fold import write_folds
from parallel_trainer.storage.run.placement import check_output
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing, plain_text

_RECORD = ".written-by-assess.json"  # for each file, the digests that it may have
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "−": "$-$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


def check_folder(folder: Path) -> None:
    check_output(folder / "folds.csv", lambda path: True)  # which a run has too
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --output a folder.")


def write_files(folder: Path, found: Assessment, subject: Subject) -> list[str]:
    """What an earlier assessment wrote goes, so that no file is of another run. Any other file stays as it is.

    Returns the figures whose font lacks a letter.
    """
    with tempfile.TemporaryDirectory("-assessment") as scratch:
        boxed = _write(Path(scratch), found, subject)
        new = {path.name: path.read_bytes() for path in sorted(Path(scratch).iterdir())}
    recorded: dict[str, list[str]] = read_json(folder / _RECORD) if (folder / _RECORD).exists() else {}
    present = {
        path.name: _digest(path.read_bytes())
        for path in folder.glob("*")
        if path.is_file() and path.name in {*new, *recorded}
    }
    ours = {
        name
        for name, digest in present.items()
        if digest in recorded.get(name, ()) or not (folder / name).stat().st_size
    }
    if lost := [
        name
        for name in new
        if (folder / name).exists() and name not in ours and present.get(name) != _digest(new[name])
    ]:
        raise InputError(
            f"{folder} holds {listing(lost)}, which assess did not write so, and which would be lost. Move them, or "
            "choose another --output."
        )
    digests = {name: [_digest(content)] for name, content in new.items()}
    # Both versions count until all is written, so that the same command completes what a crash has left.
    write_json(folder / _RECORD, digests | {name: [*digests.get(name, ()), present[name]] for name in sorted(ours)})
    for name in ours:
        with storing(folder / name):
            (folder / name).unlink()
    for name, content in new.items():
        write_bytes(folder / name, content)
    write_json(folder / _RECORD, digests)
    return boxed


def _write(folder: Path, found: Assessment, subject: Subject) -> list[str]:
    write_json(folder / "assessment.json", found.to_dict())
    for name, table in ({"score": score_table(found)} | data_tables(found)).items():
        write_csv(folder / f"{name}.csv", _columns(table))
        write_text(folder / f"{name}.tex", latex(table.as_text()))
    boxed = []
    for name, _, axes in assessment_charts(found):
        write_bytes(folder / f"{name}.svg", image(axes, "svg"))
        with warnings.catch_warnings(record=True, action="always") as raised:
            write_bytes(folder / f"{name}.pdf", image(axes, "pdf"))
        if any(str(warning.message).startswith("Glyph") for warning in raised):
            boxed.append(f"{name}.pdf")
    sentences = (block for block in assessment_blocks(found, sys.maxsize) if isinstance(block, str))
    write_text(folder / "summary.txt", "\n\n".join(sentences) + "\n")
    write_folds(folder / "folds.csv", subject.splits, _groups_by_row(subject), None, None)
    return boxed


def _groups_by_row(subject: Subject) -> np.ndarray | None:
    """Only held-out rows are known, so any other has an empty cell."""
    whole = subject.whole
    if whole.groups is None or len(whole.groups) != len(whole.rows):
        return None
    groups = np.full(
        1 + max(side.max(initial=0) for own in subject.splits.folds.values() for side in vars(own).values()), "", object
    )
    groups[whole.rows] = whole.groups
    return groups


def _digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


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

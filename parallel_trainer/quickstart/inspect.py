"""`inspect`: what is in a data file, a folder of images or a run folder, and the tables that show it.

It changes nothing. The readers are imported when they are needed, since the public API imports this module.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from parallel_trainer.config.data import Data
from parallel_trainer.config.keys import with_settings
from parallel_trainer.config.loading import explain
from parallel_trainer.config.schema import Config
from parallel_trainer.interface.results import RunResult
from parallel_trainer.interface.tables import Block, Table, as_html, run_blocks, state_of
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing

_MOST_ENTRIES = 200
_MOST_FOLDS = 20


@dataclass(frozen=True)
class Entry:
    """An array or a column. A field is None where it does not apply, or the array is too large to read for it."""

    name: str
    shape: tuple[int, ...] | None = None
    type: str | None = None
    missing: int | None = None
    distinct: int | None = None
    classes: dict[str, int] | None = None
    """The rows of each label, if there are few labels."""
    low: float | None = None
    high: float | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Inspection:
    path: Path
    kind: Literal["arrays", "table", "images", "run"]
    rows: int | None = None
    """Of a table, or of a folder of images."""
    entries: list[Entry] = field(default_factory=list)
    """For each array or column: `name`, `shape`, `type`, `missing`, `distinct`, `classes`, `low`, `high`, `problem`."""
    remarks: list[str] = field(default_factory=list)
    result: RunResult | None = None
    """Of a run folder: its folds so far."""
    record: dict[str, Any] | None = None
    """Of a run folder: its run.json."""

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        head = {"path": str(self.path), "kind": self.kind}
        if self.result is not None:
            return head | self.result.to_dict() | {"record": self.record}
        return head | {"rows": self.rows, "entries": list(map(asdict, self.entries)), "remarks": self.remarks}

    def _repr_html_(self) -> str:
        return as_html(inspection_blocks(self))


def inspect_path(path: Path, overrides: Mapping[str, Any]) -> Inspection:
    from parallel_trainer.data.formats.open import open_arrays
    from parallel_trainer.quickstart.column_stats import survey
    from parallel_trainer.storage.run.folder import RunFolder

    data = data_settings(path, overrides)
    if RunFolder(path).exists() or (path / "trial-1/config.json").is_file():
        from parallel_trainer.storage.results.search_score import with_search_score
        from parallel_trainer.storage.results.summary import current_summary

        run = RunFolder.open(path)
        return Inspection(path, "run", result=with_search_score(run, current_summary(run)), record=dict(run.record))
    with open_arrays(location_of(path), "data.path", data) as file:
        table = file.table
        if table is None:
            return Inspection(path, "arrays", None, survey(file))
        remarks = list(table.remarks)
        if not table.has_header:
            remarks.append("There is no header, so the columns are numbered from 1.")
        return Inspection(path, "images" if table.verbatim else "table", table.rows, survey(file), remarks)


def data_settings(path: Path, overrides: Mapping[str, Any]) -> Data:
    """Check `--set`, and return the `data` section that it gives."""
    try:
        return Config.model_validate(with_settings({"data": {"path": str(path)}, "model": "mlp"}, overrides)).data
    except ValidationError as error:
        raise InputError("\n".join(f"--set: {message}" for _, message in explain(error))) from None


def location_of(path: Path) -> Path | str:
    return str(path) if str(path).startswith("builtin:") else path


def inspection_blocks(inspection: Inspection) -> list[Block]:
    if inspection.result is not None:
        return _run(inspection)
    entries, shown = inspection.entries, inspection.entries[:_MOST_ENTRIES]
    size = {
        "arrays": counted(entries, "array"),
        "table": f"{counted(inspection.rows or 0, 'row')} of {counted(entries, 'column')}",
        "images": counted(inspection.rows or 0, "image"),
    }[inspection.kind]
    rows = [
        [
            entry.name,
            "×".join(map(str, entry.shape or ())),
            entry.type or "",
            "" if entry.missing is None else f"{entry.missing:,}",
            _values(entry),
        ]
        for entry in shown
    ]
    blocks: list[Block] = [f"{inspection.path}: {size}"]
    if rows:
        blocks.append(Table("", ["name", "shape", "type", "missing", "values"], rows))
    notes = [*inspection.remarks, *dict.fromkeys(entry.problem for entry in shown if entry.problem)]
    if len(shown) < len(entries):
        notes.append(f"These are the first {_MOST_ENTRIES}; --json lists all.")
    return [*blocks, "\n".join(notes)] if notes else blocks


def _values(entry: Entry) -> str:
    if entry.problem:
        return "see below"
    if entry.classes and (entry.low is None or len(entry.classes) <= 12):
        return listing((f"{label[:30]} ({count:,})" for label, count in entry.classes.items()), limit=12)
    span = [] if entry.low is None else [f"{entry.low:.6g} to {entry.high:.6g}"]
    return ", ".join(span + ([] if entry.distinct is None else [f"{entry.distinct:,} distinct"]))


def _run(inspection: Inspection) -> list[Block]:
    result, record = inspection.result, inspection.record
    assert result is not None and record is not None
    finished = sum(fold.status == "finished" for fold in result.folds)
    lines = [
        f"{inspection.path}: a run of {counted(record['trials'], 'trial')}, with {counted(finished, 'finished fold')}",
        f"Experiment: {record['experiment']}",
        "Platform:   " + ", ".join(f"{name} {value}" for name, value in record["platform"].items()),
    ]
    blocks: list[Block] = ["\n".join(lines)]
    unfinished = [fold for fold in result.folds + result.nested_folds if fold.activity]
    if unfinished and len(record["trials"]) > 1:  # the table below shows only the leading trial
        unfinished.sort(key=lambda fold: (fold.activity != "running", not fold.epochs))
        rows = [[str(fold.trial), fold.label, state_of(fold)] for fold in unfinished[:_MOST_FOLDS]]
        first = f", of which the first {len(rows)}" if len(rows) < len(unfinished) else ""
        blocks.append(Table(counted(unfinished, "unfinished fold") + first, ["trial", "fold", "state"], rows))
    return blocks + (run_blocks(result) if result.folds else [])

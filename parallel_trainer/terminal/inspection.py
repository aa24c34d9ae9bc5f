"""What `inspect` found, as plain text."""

from parallel_trainer.analysis.tables import Table
from parallel_trainer.quickstart.column_stats import Entry
from parallel_trainer.quickstart.inspect import Inspection
from parallel_trainer.terminal.results import run_text, table_text
from parallel_trainer.text import counted, listing

_MOST_ENTRIES = 200


def inspection_text(inspection: Inspection) -> str:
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
    blocks = [f"{inspection.path}: {size}"]
    blocks += [table_text(Table("", ["name", "shape", "type", "missing", "values"], rows))] * bool(rows)
    notes = [*inspection.remarks, *dict.fromkeys(entry.problem for entry in shown if entry.problem)]
    notes += [f"These are the first {_MOST_ENTRIES}; --json lists all."] * (len(shown) < len(entries))
    return "\n\n".join([*blocks, "\n".join(notes)]).rstrip()


def _values(entry: Entry) -> str:
    if entry.problem:
        return "see below"
    if entry.classes and (entry.low is None or len(entry.classes) <= 12):
        return listing((f"{label[:30]} ({count:,})" for label, count in entry.classes.items()), limit=12)
    span = [] if entry.low is None else [f"{entry.low:.6g} to {entry.high:.6g}"]
    return ", ".join(span + ([] if entry.distinct is None else [f"{entry.distinct:,} distinct"]))


def _run(inspection: Inspection) -> str:
    result, record = inspection.result, inspection.record
    assert result is not None and record is not None
    finished = sum(fold.status == "finished" for fold in result.folds)
    lines = [
        f"{inspection.path}: a run of {counted(record['trials'], 'trial')}, with {counted(finished, 'finished fold')}",
        f"Experiment: {record['experiment']}",
        "Platform:   " + ", ".join(f"{name} {value}" for name, value in record["platform"].items()),
    ]
    return "\n".join(lines) + (f"\n\n{run_text(result)}" if result.folds else "")

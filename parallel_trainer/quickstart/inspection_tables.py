"""What `inspect` found, as tables."""

from parallel_trainer.interface.tables import Block, Table, run_blocks, state_of
from parallel_trainer.quickstart.column_stats import Entry
from parallel_trainer.quickstart.inspect import Inspection
from parallel_trainer.support.text import counted, listing

_MOST_ENTRIES = 200
_MOST_FOLDS = 20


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
    blocks += [Table("", ["name", "shape", "type", "missing", "values"], rows)] * bool(rows)
    notes = [*inspection.remarks, *dict.fromkeys(entry.problem for entry in shown if entry.problem)]
    notes += [f"These are the first {_MOST_ENTRIES}; --json lists all."] * (len(shown) < len(entries))
    return [*blocks, *["\n".join(notes)] * bool(notes)]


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
        first = f", of which the first {len(rows)}" * (len(rows) < len(unfinished))
        blocks.append(Table(counted(unfinished, "unfinished fold") + first, ["trial", "fold", "state"], rows))
    return blocks + (run_blocks(result) if result.folds else [])

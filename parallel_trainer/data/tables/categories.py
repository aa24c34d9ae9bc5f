"""Matches a column's cells with the labels that a model knows."""

from collections import Counter
from collections.abc import Sequence

from parallel_trainer.data.tables import cells
from parallel_trainer.data.tables.table import Column
from parallel_trainer.support.text import counted, listing

_GAP_IN_PANDAS = "None"  # the one text that `read_csv` takes for a gap, and we for a label


def category_indices(column: Column, labels: Sequence[str], file: str) -> tuple[list[int], list[str]]:
    """Return each cell's index among the labels, or -1, and any warnings."""
    texts, warnings = column.labels(labels).tolist(), []
    indices = {label: index for index, label in enumerate(labels)}
    if column.cells.dtype != object:
        indices = _as_numbers(labels) | indices
    if column.kind == "number":
        indices = _with_commas(labels, texts) | indices
    if column.table.lines is None and _GAP_IN_PANDAS in indices and "" in texts:
        indices.setdefault("", indices[_GAP_IN_PANDAS])
        taken = f'"{_GAP_IN_PANDAS}"' if indices[""] == indices[_GAP_IN_PANDAS] else "gaps"
        warnings.append(
            f'Column "{column.name}" of {file} has gaps, which is also how pandas reads its label "{_GAP_IN_PANDAS}". '
            f"They are taken as {taken}. Give the file's path, or read it with keep_default_na=False."
        )
    if unknown := [f'"{text}"' for text in sorted(set(texts)) if text and text not in indices]:
        warnings.append(
            f'Column "{column.name}" of {file} has {counted(unknown, "unknown label")}, which the model gets as no '
            f"category at all: {listing(unknown)}."
        )
    return [indices.get(text, -1) for text in texts], warnings


def _with_commas(labels: Sequence[str], texts: Sequence[str]) -> dict[str, int]:
    """Return the texts that are the same numbers as labels with a decimal comma, as 0.5 is "0,5"."""
    known = {cells.number(label, ","): index for index, label in enumerate(labels) if "," in label}
    if not any(cells.number(label, ".") is None for label in labels if "," in label):  # they may part thousands
        return {}
    values = {text: cells.number(text, "," if "," in text else ".") for text in set(texts)}
    return {text: known[value] for text, value in values.items() if value is not None and value in known}


def _as_numbers(labels: Sequence[str]) -> dict[str, int]:
    """A column of numbers cannot spell "01". Return such labels as it does spell them, unless two would be alike."""
    numbers = {index: number for index, label in enumerate(labels) if (number := cells.number(label, ".")) is not None}
    counts = Counter(numbers.values())
    return {cells.as_text(number): index for index, number in numbers.items() if counts[number] == 1}

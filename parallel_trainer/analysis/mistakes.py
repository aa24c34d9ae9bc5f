"""The held-out rows that a model gets most wrong, and what their inputs were."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from parallel_trainer.analysis.subject import Subject
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.loading import open_data
from parallel_trainer.runtime.cells import as_text
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import leaves

_MOST_MISTAKES, _MOST_COLUMNS, _MOST_LETTERS = 10, 8, 80
_THUMBNAIL = 96  # pixels


def mistakes(subject: Subject) -> list[dict[str, Any]]:
    """Return the rows whose truth the model found least likely, or missed by most. Seeds and repeats are averaged."""
    whole, scored = subject.whole, subject.whole.scored
    if scored is None or whole.case_rows is None or len(scored.truth) > len(whole.rows):
        return []
    _, first, places, counts = np.unique(whole.rows[whole.case_rows], True, True, True)
    means = np.zeros((len(first), scored.width))
    np.add.at(means, places, scored.estimates / counts[places, None])
    truth, cases, names = scored.truth[first], np.arange(len(first)), subject.column_names(scored)
    if scored.task == "classification":
        column = means.argmax(axis=1)
        errors = means[cases, column] * (column != truth)
    else:
        distances = np.nan_to_num(np.abs(means - truth))
        column = distances.argmax(axis=1)
        errors = distances[cases, column] * ((distances[cases, column] > 0.5) | (scored.task == "regression"))
    errors, found = errors * (scored.own_weights[first] > 0), []
    for at in np.argsort(-errors, kind="stable")[: min(_MOST_MISTAKES, np.count_nonzero(errors))]:
        place, value = whole.case_rows[first[at]], means[at, column[at]].item()
        row = {"row": whole.rows[place].item()} | ({} if whole.ids is None else {"id": whole.ids[place].item()})
        if scored.task == "classification":
            found.append(row | {"true": names[truth[at]], "predicted": names[column[at]], "probability": value})
        else:
            if len(names) > 1:
                row["target"] = names[column[at]]
            given = "predicted" if scored.task == "regression" else "probability"
            found.append(row | {"true": truth[at, column[at]].item(), given: value})
    return found


def with_inputs(subject: Subject, found: list[dict[str, Any]], important: Sequence[str]) -> list[dict[str, Any]]:
    """Add a few cells of each row, from the most `important` columns, if the data is at hand."""
    data, rows = subject.config.data, [own["row"] for own in found]
    columns: dict[str, Any] = {}
    if rows and not (data.dataset or subject.config.sequences):
        with suppress(InputError):
            columns = _columns(subject, rows, important)
    return [
        own | ({"inputs": {name: _cell(cells[at]) for name, cells in columns.items()}} if columns else {})
        for at, own in enumerate(found)
    ]


def _columns(subject: Subject, rows: list[int], important: Sequence[str]) -> dict[str, Any]:
    source = subject.source()
    assert isinstance(source, ArraySource)
    if any(own.categories is not None for own in source.inputs):
        names = subject.config.data.input_names
        with open_data(subject.config.data, subject.recorded.loader) as file:
            table, shown = file.table, dict.fromkeys([*(name for name in important if name in names), *names])
            assert table is not None
            return {name: table.column(name, "data.inputs").cells[rows] for name in list(shown)[:_MOST_COLUMNS]}
    flat = {
        f"{own.names[0]}[{at}]": column
        for own in source.inputs
        if own.values.ndim == 2
        for at, column in enumerate(own.values[rows].T)
    }
    return {
        name: flat[name]
        for name in [name for name in dict.fromkeys([*important, *flat]) if name in flat][:_MOST_COLUMNS]
    }


def _cell(value: Any) -> str:
    text = f"{value:g}" if isinstance(value, np.floating) and value == value else as_text(np.asarray(value).item())
    return text if len(text) <= _MOST_LETTERS else f"{text[: _MOST_LETTERS - 1]}…"


def thumbnails(subject: Subject, rows: list[int]) -> list[str]:
    """Return each row's first input as an embedded picture; none unless that is an image, and at hand."""
    if not rows or subject.config.sequences:
        return []
    try:
        source = subject.source()
    except InputError:
        return []
    if isinstance(source, ArraySource):
        images = list(source.inputs[0].values[rows])
    else:
        images = [next(leaves(item))[1] for item in source.fetch(np.array(rows), False, 0)]
    channels = source.description.channels
    shapes = [tuple(getattr(image, "shape", ())) for image in images]
    is_image = all(
        (len(shape) == 2 and channels == "none")
        or (len(shape) == 3 and shape[-1 if channels == "last" else 0] in (1, 3))
        for shape in shapes
    )
    return [_picture(np.asarray(image, np.float64), channels) for image in images] if is_image else []


def _picture(values: np.ndarray, channels: str) -> str:
    values = np.moveaxis(values, 0, -1) if values.ndim == 3 and channels != "last" else values
    values = values[..., 0] if values.shape[2:] == (1,) else values
    image = Image.fromarray((255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8))
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(content := io.BytesIO(), "png")
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()

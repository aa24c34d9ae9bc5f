"""Reads another tool's out-of-fold predictions from a table, beside those of a run."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from parallel_trainer.analysis.subject import Subject
from parallel_trainer.config.built_in import DECISION_METRICS
from parallel_trainer.data.formats.open import open_arrays
from parallel_trainer.runtime.table import Table
from parallel_trainer.storage.results.held_out import Predicted, passes_of
from parallel_trainer.storage.results.out_of_fold import target_labels
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

_KEY = "compare"
_AT_CHANCE = {"roc_auc": 0.5, "concordance": 0.5, "r2": 0.0}


def other_predictions(path: Path, subject: Subject, metric: str) -> tuple[list[Predicted], list[str]]:
    """Return them, and what had to be assumed or looks wrong."""
    with open_arrays(path, _KEY) as file:
        table = file.table
    if table is None:
        raise InputError(f"{path} is neither a run folder nor a table of predictions.")
    if subject.whole.scored is None and not subject.scoring.targets.has_events:
        raise InputError("A table can stand beside a classifier or a regression, and this run is neither.")
    cautions: list[str] = []
    rows, outputs = _rows(table, path, subject, cautions), _outputs(table, path, subject, metric, cautions)
    folds = _numbers(table, "fold") if table.find("fold") else None
    if folds is None:
        cautions.append(f"{path} has no column `fold`, so nothing shows that it used the run's folds.csv.")
    returns, pieces = None if subject.scoring.targets.task == "regression" else "probabilities", []
    for number in np.unique(subject.whole.folds).tolist():
        ours = subject.first_pass_of(number)
        lines = np.flatnonzero(np.isin(rows, ours.rows) & (True if folds is None else folds == number))
        if not np.array_equal(np.sort(rows[lines]), ours.rows):
            raise InputError(
                f"Fold {number} holds out {len(ours.rows):,} rows, but {path} has {len(lines):,} lines for them. Give "
                f"one for each, on the folds of {subject.run.path / 'folds.csv'} and under its fold numbers."
            )
        lines = lines[np.argsort(rows[lines])]
        _check_targets(table, lines, ours, subject)
        pieces.append(ours.with_outputs(outputs[lines], subject.scoring, returns))
    passes = passes_of(pieces)
    if returns and not _is_of_decisions(subject, metric) and np.isin(outputs, (0, 1)).all():
        cautions.append(f"{path} has only 0s and 1s, which puts it at a disadvantage in {metric}. Give probabilities.")
    return passes, [*cautions, *_near_chance(passes, path, subject)]


def _near_chance(passes: list[Predicted], path: Path, subject: Subject) -> Iterator[str]:
    """Predictions for the other class, or for other rows, would lose to the run without any other sign."""
    noise = max(0.05, 1.2 / len(subject.rows) ** 0.5)  # two standard errors of the area under a random ranking
    for metric, chance in _AT_CHANCE.items():
        scoring = subject.scoring_of([metric], subject.scoring_of_others)
        if not scoring.metrics:
            continue
        value = subject.value(passes, metric, scoring)
        if value < chance + noise:
            is_reversed = chance and value < chance - noise
            fix = "are not reversed, as those of another class would be" if is_reversed else "are in the rows' order"
            yield f"{path} has {metric} {value:.2f}, where chance has {chance:g}. Check that its predictions {fix}."


def _is_of_decisions(subject: Subject, metric: str) -> bool:
    return all(own.name in DECISION_METRICS for own, _ in subject.scoring_of([metric]).metrics)


def _check_targets(table: Table, lines: np.ndarray, ours: Predicted, subject: Subject) -> None:
    """A column of true targets shows whether the lines are of the rows that they claim to be."""
    column = next(filter(None, map(table.find, ["target", *subject.config.data.target_names[:1]])), None)
    if column is None or not isinstance(ours.targets, np.ndarray) or ours.targets.size != len(lines):
        return
    truth = ours.targets.ravel()
    labels = target_labels(truth, subject.scoring.targets)
    if labels.dtype.kind == "U" and column.kind == "text":
        readings = [column.labels(labels.tolist())[lines] == labels]
    else:  # classes may be given by their index, and values may be rounded
        given, slack = column.numbers(_KEY)[lines], 0.1 * np.nanstd(truth) if truth.dtype.kind == "f" else 0
        numbers = [own for own in (labels, truth, truth == subject.scoring.positive) if own.dtype.kind != "U"]
        readings = [np.isclose(given, own, atol=slack, equal_nan=True) for own in numbers]
    right = max(readings, key=np.count_nonzero)
    if not right.all():
        at = int(right.argmin())
        raise InputError(
            f'{table.place(int(lines[at]))} has the {column.name} "{column.cells[lines[at]]}", but row {ours.rows[at]} '
            f'of the data has "{labels[at]}". Put the predictions in the order of the rows that they are listed with.'
        )


def _rows(table: Table, path: Path, subject: Subject, cautions: list[str]) -> np.ndarray:
    whole, name = subject.whole, subject.config.data.id
    numbered = _numbers(table, "row").astype(np.int64) if name != "row" and table.find("row") else None
    column = table.find(name) if name else None
    if column and whole.ids is not None:
        row_of = dict(zip(map(str, whole.ids.tolist()), whole.rows.tolist(), strict=True))
        if len(row_of) == len(subject.rows):
            ids = column.values(_KEY, as_labels=whole.ids.dtype.kind == "U").tolist()
            rows = np.array([row_of.get(str(own), -1) for own in ids])
            if numbered is None:
                return rows
            wrong = (rows >= 0) & (rows != numbered)
            if wrong.any():
                at = int(wrong.argmax())
                raise InputError(
                    f"{table.place(at)} is row {numbered[at]} by its column `row`, but {name} {ids[at]} is row "
                    f"{rows[at]} of the data. Remove the column that is wrong."
                )
    if numbered is not None:
        return numbered
    if table.rows != len(subject.rows) or len(subject.rows) != subject.rows[-1] + 1:
        or_ids = f", or {name}" if name else ""
        raise InputError(f"{path} does not say which rows it has. Add the column `row` of folds.csv{or_ids}.")
    cautions.append(f"{path} has no column `row`, so its lines are taken to be in the order of the data.")
    return np.arange(table.rows)


def _outputs(table: Table, path: Path, subject: Subject, metric: str, cautions: list[str]) -> np.ndarray:
    scored = subject.whole.scored
    names = subject.column_names(scored) if scored else ["risk"]
    stem = "prediction" if scored is None or scored.task == "regression" else "probability"
    wanted = [stem] if len(names) == 1 else [f"{stem}_{name.removeprefix('output ')}" for name in names]
    if all(map(table.find, wanted)):
        values = _checked(np.stack([_numbers(table, name) for name in wanted], axis=1), stem, path)
        off = abs(values.sum(1) - 1) > 0.01 * len(names)
        if scored and scored.task == "classification" and off.any():
            raise InputError(
                f"The probabilities of {table.place(int(off.argmax()))} add up to {values[off][0].sum():.3g}. "
                "Divide each line's by their sum."
            )
        return values
    name = next(filter(table.find, [wanted[scored.positive], stem]), None) if scored and scored.is_binary else None
    if scored and name:
        if name == stem:
            cautions.append(f"The column `probability` is taken to be that of {names[scored.positive]}.")
        chances = _checked(_numbers(table, name), stem, path)
        return np.stack([1 - chances, chances][:: 1 if scored.positive else -1], axis=1)
    column = table.find("prediction")
    if column and scored and scored.task == "classification" and _is_of_decisions(subject, metric):
        classes = np.array(subject.scoring.targets.classes)
        labels = column.values(_KEY, as_labels=classes.dtype.kind == "U")
        chosen = labels[:, None] == classes
        if not chosen.any(axis=1).all():
            raise InputError(f"{path} predicts {labels[~chosen.any(axis=1)][0]}, but the classes are {listing(names)}.")
        return chosen * 1.0
    raise InputError(f"For {metric}, {path} needs the columns {listing(wanted)}. It has: {listing(table.columns)}.")


def _numbers(table: Table, name: str) -> np.ndarray:
    values = table.column(name, _KEY).numbers(_KEY)
    if np.isnan(values).any():
        raise InputError(f'{table.place(int(np.isnan(values).argmax()))} has no "{name}". Give every line one.')
    return values


def _checked(values: np.ndarray, stem: str, path: Path) -> np.ndarray:
    if stem == "probability" and not 0 <= values.min() <= values.max() <= 1:
        raise InputError(
            f"The probabilities of {path} lie from {values.min():g} to {values.max():g}. Give them from 0 to 1."
        )
    return values

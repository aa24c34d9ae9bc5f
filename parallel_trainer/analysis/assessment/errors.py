"""Where a model goes wrong: in which subgroups, and on which rows."""

import itertools
from typing import Any

import numpy as np

from parallel_trainer.analysis.assessment.classes import Lines, class_names
from parallel_trainer.analysis.assessment.ranking import has_pooled_ranking, ranked_titles
from parallel_trainer.analysis.assessment.subject import Subject
from parallel_trainer.data.loading import open_data
from parallel_trainer.data.row_metadata import check_rows
from parallel_trainer.interface.assessment import Estimate, Estimates
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

_MOST_SUBGROUPS, _FEW_NUMBERS = 50, 12
_MOST_MISTAKES, _MOST_POINTS = 10, 2000
_MISSING = "(missing)"


def subgroups(subject: Subject, column: str) -> dict[str, Estimates]:
    """Score the run's own metrics and the main one, for each value of a column, or each quarter of its numbers."""
    labels, order = _labels(subject, column)
    if len(order) > _MOST_SUBGROUPS:
        raise InputError(
            f'"{column}" has {len(order):,} values, and --by takes up to {_MOST_SUBGROUPS}. Choose another.'
        )
    titles = [subject.metric, *(metric.title for metric in subject.config.metrics or [])]
    scoring, found = subject.scoring_of(titles), {}
    ranked, pooled = ranked_titles(scoring), []
    for label in order:
        if passes := [own.only(chosen) for own in subject.passes if (chosen := labels[own.rows] == label).any()]:
            figures = subject.resampler.estimates(passes, lambda own: subject.scorer(own, None, scoring))
            found[label] = {"rows": Estimate(int((labels[subject.rows] == label).sum())), **figures}
            is_ranked = any(own.value is not None for name, own in figures.items() if name in ranked)
            if is_ranked and has_pooled_ranking(passes):
                pooled.append(f'"{label}"')
    if pooled:
        subject.warnings.append(
            f"Where {column} is {listing(pooled)}, some folds lack a class, so the rows of all folds are ranked "
            f"together for {' and '.join(ranked)}. That is biased, mostly downwards."
        )
    return found


def mistakes(subject: Subject) -> list[dict[str, Any]]:
    """Return the rows whose truth the model found least likely, or missed by most. Seeds and repeats are averaged."""
    whole, scored = subject.whole, subject.whole.scored
    if scored is None or whole.case_rows is None or len(scored.truth) > len(whole.rows):
        return []
    _, first, places, counts = np.unique(whole.rows[whole.case_rows], True, True, True)
    estimates = np.zeros((len(first), scored.estimates.shape[1]))
    np.add.at(estimates, places, scored.estimates / counts[places, None])
    truth, cases, names = scored.truth[first], np.arange(len(first)), class_names(subject, scored)
    if scored.task == "classification":
        column = estimates.argmax(axis=1)
        errors = estimates[cases, column] * (column != truth)
    else:
        column = (distances := np.nan_to_num(np.abs(estimates - truth))).argmax(axis=1)
        errors = distances[cases, column] * ((distances[cases, column] > 0.5) | (scored.task == "regression"))
    errors, found = errors * (whole.case_weights[first] > 0), []
    for at in np.argsort(-errors, kind="stable")[: min(_MOST_MISTAKES, np.count_nonzero(errors))]:
        place, value = whole.case_rows[first[at]], estimates[at, column[at]].item()
        row = {"row": whole.rows[place].item()} | ({} if whole.ids is None else {"id": whole.ids[place].item()})
        if scored.task == "classification":
            found.append(row | {"true": names[truth[at]], "predicted": names[column[at]], "probability": value})
        else:
            row |= {"target": names[column[at]]} if len(names) > 1 else {}
            given = "predicted" if scored.task == "regression" else "probability"
            found.append(row | {"true": truth[at, column[at]].item(), given: value})
    return found


def regression_points(subject: Subject, scored: ScoredRows) -> dict[str, Lines]:
    kept, names = slice(None, None, -(-scored.truth.size // _MOST_POINTS)), class_names(subject, scored)
    pairs = dict(zip(names[:10], zip(scored.truth[kept].T, scored.estimates[kept].T, strict=True), strict=False))
    return {
        "predicted": {name: {"x": true.tolist(), "y": given.tolist()} for name, (true, given) in pairs.items()},
        "residuals": {
            name: {"x": given.tolist(), "y": (true - given).tolist()} for name, (true, given) in pairs.items()
        },
    }


def _labels(subject: Subject, name: str) -> tuple[np.ndarray, list[str]]:
    """Return each row's subgroup, and the subgroups in order."""
    data, rows = subject.config.data, subject.source().description.rows
    if data.path is None or subject.config.sequences:
        raise InputError("--by names a column or array of data.path, and this run has no such file.")
    with open_data(data, subject.recorded.loader) as file:
        column = file.table.column(name, "--by") if file.table else None
        if column is None:
            values = file.read(name, "--by").reshape(-1)
        else:
            values = column.numbers("--by") if column.kind == "number" else column.cells.astype(str)
        missing = column.missing if column else values != values
    check_rows(values, name, rows, "--by")
    known = np.unique(values[~missing])
    if values.dtype.kind in "iuf" and len(known) > _FEW_NUMBERS and name not in [data.groups, *data.categorical]:
        edges = np.unique(np.quantile(values[~missing], [0.25, 0.5, 0.75], method="lower"))
        order = [
            f"up to {edges[0]:g}",
            *(f"over {a:g}, up to {b:g}" for a, b in itertools.pairwise(edges)),
            f"over {edges[-1]:g}",
        ]
        places = np.searchsorted(edges, values)
    else:
        order = [f"{value:.15g}" if isinstance(value, float) else str(value) for value in known.tolist()]
        places = np.searchsorted(known, values)
    return np.array([*order, _MISSING])[np.where(missing, -1, places)], [*order, _MISSING]

"""What lies behind a model's score: how it does in subgroups, its errors on values, and the columns that it needs."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from parallel_trainer.analysis.intervals import estimates
from parallel_trainer.analysis.subject import Subject
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.loading import open_data
from parallel_trainer.data.row_metadata import check_rows
from parallel_trainer.inference.saved_models import SavedModel, SavedRun, outputs_of
from parallel_trainer.interface.assessment import Estimate, Estimates, Lines
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.runtime.mean import MeanPrediction
from parallel_trainer.storage.results.bootstrap import has_pooled_ranking, ranked_titles
from parallel_trainer.storage.results.held_out import Predicted, joined
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import map_leaves
from parallel_trainer.support.seeds import Purpose, generator_for
from parallel_trainer.support.text import listing
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.preprocess import given_inputs

_MOST_SUBGROUPS, _FEW_NUMBERS = 50, 12
_MOST_POINTS = 2000
_MISSING = "(missing)"
_REPEATS = 5
_MOST_ROWS = 5000
_QUICK_COLUMNS, _QUICK_WORK = 100, 10**11  # the work is weights times rows times columns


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
        is_member = labels == label
        passes = [own.only(is_member[own.rows]) for own in subject.passes if is_member[own.rows].any()]
        if passes:
            metrics = estimates(subject.resampler, passes, lambda own: subject.scorer(own, None, scoring))
            found[label] = {"rows": Estimate(int(is_member[subject.rows].sum())), **metrics}
            is_ranked = any(own.value is not None for name, own in metrics.items() if name in ranked)
            if is_ranked and has_pooled_ranking(passes):
                pooled.append(f'"{label}"')
    if pooled:
        subject.warnings.append(
            f"Where {column} is {listing(pooled)}, some folds lack a class, so the rows of all folds are ranked "
            f"together for {' and '.join(ranked)}. That is biased, mostly downwards."
        )
    return found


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


def regression_points(subject: Subject, scored: ScoredRows) -> dict[str, Lines]:
    kept, names = slice(None, None, -(-scored.truth.size // _MOST_POINTS)), subject.column_names(scored)
    columns = zip(names[:10], scored.truth[kept].T, scored.estimates[kept].T, scored.known[kept].T, strict=False)
    pairs = {name: (true[known], given[known]) for name, true, given, known in columns}
    return {
        "predicted": {name: {"x": true.tolist(), "y": given.tolist()} for name, (true, given) in pairs.items()},
        "residuals": {
            name: {"x": given.tolist(), "y": (true - given).tolist()} for name, (true, given) in pairs.items()
        },
    }


class _Column(NamedTuple):
    name: str
    array: int
    place: int | None  # None for a whole array


class _Model(NamedTuple):
    members: list[tuple[SavedModel, Fold, nn.Module]]  # of a bag, or the fold alone
    held_out: Predicted


def importance(subject: Subject, metric: str, *, only_if_quick: bool) -> dict[str, dict[str, float]]:
    """Return how much worse each fold's model does on its held-out rows when one column is shuffled.

    That is of the first seed and repeat, on up to `_MOST_ROWS` rows. Raises `InputError` where it does not apply.
    """
    if subject.config.fit:
        raise InputError("It needs the models, and those of a fit are not saved.")
    if subject.ensemble:
        raise InputError("It is taken for one trial. Name one with --trial.")
    source = None if subject.config.data.dataset or subject.config.sequences else subject.source()
    columns = list(_columns(source)) if isinstance(source, ArraySource) else []
    if len(columns) < 2:
        raise InputError("It needs inputs that are columns, or several arrays.")
    if only_if_quick and len(columns) > _QUICK_COLUMNS:
        raise InputError(f"It would take long for {len(columns):,} columns. --importance computes it all the same.")
    first = subject.passes[0]
    kept = generator_for(0, Purpose.IMPORTANCE).permutation(len(first.rows)) < _MOST_ROWS
    models = list(_models(subject, first.only(kept)))
    work = (
        sum(weights.numel() for *_, module in models[0].members for weights in module.parameters())
        * int(kept.sum())
        * len(columns)
    )
    if only_if_quick and work > _QUICK_WORK:
        raise InputError("It would take long for so large a model. --importance computes it all the same.")

    def score(column: _Column | None, repeat: int) -> float:
        return subject.value([joined([_predicted(subject, model, column, repeat) for model in models])], metric)

    sign, plain = -1 if subject.higher_is_better(metric) is False else 1, score(None, 0)
    losses = {own.name: [sign * (plain - score(own, repeat)) for repeat in range(_REPEATS)] for own in columns}
    if not np.isfinite(list(losses.values())).all():
        raise InputError(f"{metric} is undefined on some of the shuffled rows.")
    ranked = sorted(losses.items(), key=lambda pair: -np.mean(pair[1]))
    return {name: {"mean": float(np.mean(own)), "std": float(np.std(own, ddof=1))} for name, own in ranked}


def _columns(source: ArraySource) -> Iterator[_Column]:
    for at, entry in enumerate(source.inputs):
        if entry.categories is not None:
            yield from (_Column(name, at, place) for place, name in enumerate(entry.names))
        elif entry.values.ndim == 2 and entry.is_float and entry.lengths is None:
            yield from (_Column(f"{entry.names[0]}[{place}]", at, place) for place in range(entry.values.shape[1]))
        elif not any(other.lengths is not None for other in source.inputs):  # padding must stay with its length
            yield _Column(entry.names[0], at, None)


def _models(subject: Subject, predicted: Predicted) -> Iterator[_Model]:
    trials = {fold.fold: fold.trial for fold in reversed(subject.folds)}
    for number in np.unique(predicted.folds).tolist():
        (saved,) = SavedRun(replace(subject.request, fold=number, trial=trials[number]), lambda message: None).trials
        held_out = predicted.only(predicted.folds == number)
        yield _Model(list(saved.as_modules(subject.source(trials[number]), held_out.rows)), held_out)


def _predicted(subject: Subject, model: _Model, column: _Column | None, repeat: int) -> Predicted:
    mean = MeanPrediction(subject.scoring.targets.task)
    for saved, fold, module in model.members:
        outputs = _outputs(fold, module, saved.epoch, model.held_out.rows, column, repeat)
        mean.add(outputs, fold.config.model.returns, fold.config.model.class_axis)
    outputs = mean.outputs if len(model.members) > 1 else outputs
    return model.held_out.with_outputs(outputs, subject.scoring, fold.config.model.returns)


def _outputs(fold: Fold, module: nn.Module, epoch: int, rows: np.ndarray, column: _Column | None, repeat: int) -> Any:
    arrays, targets = fold.trial.source.fetch(rows, False, 0)
    if column is not None:
        order = generator_for(0, Purpose.IMPORTANCE, fold.id.number, repeat).permutation(len(rows))
        if fold.trial.transformed:
            arrays = [
                fold.trial.transformed.transformer.apply(
                    _shuffled(given_inputs(fold.trial.source, rows), column, order)
                )
            ]
        else:
            _shuffled(arrays[column.array], column, order)
    return outputs_of(
        fold, module, epoch, len(rows), lambda own: map_leaves(operator.itemgetter(own), (arrays, targets))
    )


def _shuffled(values: Any, column: _Column, order: np.ndarray) -> Any:
    """Shuffle a column in place."""
    if hasattr(values, "iloc"):
        values[column.name] = values[column.name].take(order).set_axis(values.index)
    else:
        own = values if column.place is None else values[:, column.place]
        own[...] = own[order]
    return values

"""Permutation importance: how much worse each fold's model does on its held-out rows when one column is shuffled."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import nn

from parallel_trainer.analysis.assessment.subject import Subject
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.inference.held_out import Predicted, joined
from parallel_trainer.inference.saved_models import SavedModels, outputs_of
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import map_leaves
from parallel_trainer.support.seeds import Purpose, generator_for
from parallel_trainer.training.fold.fold import Fold

_REPEATS = 5
_MOST_ROWS = 5000
_QUICK_COLUMNS, _QUICK_WORK = 100, 10**11  # the work is weights times rows times columns


class _Column(NamedTuple):
    name: str
    array: int
    place: int | None  # None for a whole array


class _Model(NamedTuple):
    fold: Fold
    module: nn.Module
    epoch: int
    held_out: Predicted


def importance(subject: Subject, metric: str, *, only_if_quick: bool) -> dict[str, dict[str, float]]:
    """Of the first seed and repeat, on up to `_MOST_ROWS` rows. Raises `InputError` where it does not apply."""
    source = None if subject.config.data.dataset or subject.config.sequences else subject.source()
    if not isinstance(source, ArraySource) or len(columns := list(_columns(source))) < 2:
        raise InputError("It needs inputs that are columns, or several arrays.")
    if only_if_quick and len(columns) > _QUICK_COLUMNS:
        raise InputError(f"It would take long for {len(columns):,} columns. --importance computes it all the same.")
    first = subject.passes[0]
    kept = generator_for(0, Purpose.IMPORTANCE).permutation(len(first.rows)) < _MOST_ROWS
    models = list(_models(subject, first.only(kept)))
    work = sum(weights.numel() for weights in models[0].module.parameters()) * int(kept.sum()) * len(columns)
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
        saved = SavedModels(replace(subject.request, fold=number, trial=trials[number]), lambda message: None)
        ((model, fold, module),) = saved.as_modules(subject.source(trials[number]))
        yield _Model(fold, module, model.epoch, predicted.only(predicted.folds == number))


def _predicted(subject: Subject, model: _Model, column: _Column | None, repeat: int) -> Predicted:
    fold, rows = model.fold, model.held_out.rows
    arrays, targets = fold.trial.source.fetch(rows, False, 0)
    if column is not None:
        order = generator_for(0, Purpose.IMPORTANCE, fold.id.number, repeat).permutation(len(rows))
        values = arrays[column.array] if column.place is None else arrays[column.array][:, column.place]
        values[...] = values[order]
    outputs = outputs_of(
        fold, model.module, model.epoch, len(rows), lambda own: map_leaves(operator.itemgetter(own), (arrays, targets))
    )
    return model.held_out.with_outputs(outputs, subject.scoring, fold.config.model.returns)

"""Fits a simple model on each of a run's folds, with that fold's own preprocessing."""

import inspect
import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from parallel_trainer.analysis.assessment.subject import Subject
from parallel_trainer.config.sections import REFERENCE, Part
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.folds import FoldId
from parallel_trainer.data.inputs import Input
from parallel_trainer.inference.held_out import Predicted, passes_of
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.support.text import suggest

BUILT_IN = ("constant", "linear", "boosting")

_MOST_VALUES = 2**28  # of the encoded inputs
_QUICK = {"linear": 10**8, "boosting": 2 * 10**7}  # values times outputs, for a baseline that was not asked for


class Unsuited(Exception):
    """Its text completes "There is no such baseline, since …"."""


def estimator_of(given: Any, subject: Subject) -> Any:
    """Return a built-in's name, or the user's own estimator, unfitted."""
    if isinstance(given, str) and given not in BUILT_IN:
        if not (reference := REFERENCE.fullmatch(given)):
            raise InputError(f'"{given}" is no baseline. {suggest(given, BUILT_IN)} Name your own as file.py:callable.')
        is_here = reference[1].endswith(".py") and Path(reference[1]).is_file()
        given = subject.recorded.loader.find(
            Part(name=str(Path(given).absolute()) if is_here else given), "--baselines"
        )
    if not isinstance(given, str) and (inspect.isclass(given) or (callable(given) and not hasattr(given, "fit"))):
        try:
            inspect.signature(given).bind()
        except TypeError as error:
            raise InputError(
                f"A baseline's class or function is called without arguments, but here is {error}."
            ) from None
        given = given()
    if not isinstance(given, str) and not hasattr(given, "fit"):
        raise InputError(f"A baseline must be a scikit-learn estimator, or give one, but is a {type(given).__name__}.")
    return given


def predictions_of(estimator: Any, subject: Subject, *, only_if_quick: bool) -> list[Predicted]:
    """Raises `Unsuited`."""
    scored, kind = subject.whole.scored, subject.scoring.targets
    if scored is None or len(scored.truth) > len(subject.whole.rows) or (kind.task == "classification" and kind.shape):
        raise Unsuited("the task is not one class, or a few labels or values, for each row")
    targets, weights = _targets(subject)
    inputs = [] if estimator == "constant" else _inputs(subject)
    values = len(targets) * sum(math.prod(entry.shape) for entry in inputs)
    if values > _MOST_VALUES:
        raise Unsuited(f"the encoded inputs have {values:,} values, and the limit is {_MOST_VALUES:,}")
    if only_if_quick and values * (1 if scored.is_binary else kind.outputs) > _QUICK.get(estimator, math.inf):
        raise Unsuited(f"it would take long on {values:,} values; --baselines {estimator} fits it all the same")
    folds, returns = [], None if kind.task == "regression" else "probabilities"
    for number in np.unique(subject.whole.folds).tolist():
        own, rows = (
            next(p.only(p.folds == number) for p in subject.passes if number in p.folds),
            subject.splits.folds[FoldId(number)],
        )
        train = np.union1d(rows.train, rows.inner)
        features = _features(inputs, subject, train, own.rows)
        seed_globals(0, Purpose.BASELINE, number)
        try:
            outputs = _outputs(
                estimator, subject, features, targets[train], None if weights is None else weights[train]
            )
        except (ValueError, TypeError) as error:
            raise Unsuited(f"scikit-learn refuses fold {number}: {str(error).splitlines()[0].rstrip('.')}") from None
        folds.append(own.with_outputs(outputs, subject.scoring, returns))
    return passes_of(folds)


def _targets(subject: Subject) -> tuple[np.ndarray, np.ndarray | None]:
    """Return every row's target and weight: from the predictions if all training rows were held out too."""
    whole, sides = (
        subject.whole,
        [subject.splits.folds[FoldId(fold.fold)] for fold in subject.folds if fold.fold != "all"],
    )
    if all(np.isin(np.r_[own.train, own.inner], subject.rows).all() for own in sides):
        places = np.zeros(subject.rows[-1] + 1, np.int64)
        places[whole.rows] = np.arange(len(whole.rows))
        return whole.targets[places], whole.weights[places] if subject.config.data.weights else None
    if (data := _source(subject).description).targets.values is None:
        raise Unsuited("only the Dataset's items have the training rows' targets")
    return data.targets.values, data.weights


def _source(subject: Subject) -> Any:
    try:
        return subject.source()
    except InputError as error:
        raise Unsuited(f"the data is not at hand: {' '.join(str(error).split()).rstrip('.')}") from None


def _inputs(subject: Subject) -> list[Input]:
    if subject.config.data.dataset or subject.config.sequences:
        raise Unsuited("it needs a table or arrays, and not a Dataset or sequences")
    source: ArraySource = _source(subject)
    if others := [entry for entry in source.inputs if entry.type == "integer" and entry.categories is None]:
        raise Unsuited(f'"{others[0].names[0]}" holds integers, which may be tokens or lengths')
    return [replace(entry, type="float", as_codes=False) for entry in source.inputs]


def _features(inputs: list[Input], subject: Subject, train: np.ndarray, held_out: np.ndarray) -> list[np.ndarray]:
    """Return both sides as matrices: gaps filled, categories one-hot and numbers standardised by the training rows."""
    if not inputs:
        return [np.zeros((len(rows), 1)) for rows in (train, held_out)]
    scalings = [entry.fit(train, subject.source().description.channels, normalize=True) for entry in inputs]
    return [
        np.hstack(
            [
                own.apply(entry.values[rows]).reshape(len(rows), -1)
                for entry, own in zip(inputs, scalings, strict=True)
                if own
            ]
        )
        for rows in (train, held_out)
    ]


def _outputs(
    given: Any, subject: Subject, features: list[np.ndarray], y: np.ndarray, weights: np.ndarray | None
) -> Any:
    """Return probabilities or values. Several labels or values each get a model of their own."""
    kind, (train, held_out) = subject.scoring.targets, features
    columns = []
    for column in y.reshape(len(y), -1).T:
        is_regression = kind.task == "regression"
        known = np.isfinite(column) & (is_regression | (column != kind.ignore_index))
        labels = column[known] if is_regression else column[known].round().astype(np.int64)
        model = _new(given if is_regression or len(set(labels)) > 1 else "constant", is_regression=is_regression)
        _fit(model, train[known], labels, None if weights is None else weights[known], subject)
        if is_regression:
            columns.append(model.predict(held_out))
            continue
        if not hasattr(model, "predict_proba"):
            raise Unsuited("it gives no probabilities; wrap it in CalibratedClassifierCV")
        probabilities = np.zeros((len(held_out), len(kind.classes or (0, 1))))
        probabilities[:, model.classes_] = model.predict_proba(held_out)
        if kind.task == "classification":
            return probabilities
        columns.append(probabilities[:, 1])
    return np.stack(columns, axis=1)


def _new(given: Any, *, is_regression: bool) -> Any:
    if isinstance(given, str):
        classifiers = DummyClassifier(), LogisticRegression(max_iter=1000), HistGradientBoostingClassifier()
        regressors = DummyRegressor(), Ridge(), HistGradientBoostingRegressor()
        given = (regressors if is_regression else classifiers)[BUILT_IN.index(given)]
    model = clone(given)
    unseeded = [key for key, value in model.get_params().items() if key.endswith("random_state") and value is None]
    return model.set_params(**dict.fromkeys(unseeded, 0))


def _fit(model: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None, subject: Subject) -> None:
    name, last = model.steps[-1] if isinstance(model, Pipeline) else (None, model)
    options = {}
    if weights is not None and has_fit_parameter(last, "sample_weight"):
        options[f"{name}__sample_weight" if name else "sample_weight"] = weights
    elif weights is not None:
        subject.warnings.append(f"{type(last).__name__} takes no row weights, so it is fitted without them.")
    with warnings.catch_warnings(record=True) as raised:
        model.fit(x, y, **options)
    if any(issubclass(warning.category, ConvergenceWarning) for warning in raised):
        subject.warnings.append(f"The baseline {type(last).__name__} did not converge, so it may be too weak.")

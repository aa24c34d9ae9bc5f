"""Fits a scikit-learn estimator, for `fit` and for the baselines alike: seeded, on fixed threads, with the weights."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_trainer.data.given import rows_of
from parallel_trainer.data.targets import Targets
from parallel_trainer.parts.estimators import copy_of, is_estimator, settled
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing


def check_estimator(estimator: Any, kind: Targets, key: str | None = None) -> None:
    if not is_estimator(estimator):
        raise InputError(f"A scikit-learn estimator is needed, but this is a {type(estimator).__name__}.", key)
    if kind.task != "regression" and not hasattr(estimator, "predict_proba"):
        raise InputError(
            f"{type(estimator).__name__} gives no probabilities, and the task is {kind.task}. Wrap a classifier in "
            "CalibratedClassifierCV; for a regressor, set data.task to regression.",
            key,
        )


def weights_keyword(estimator: Any) -> str | None:
    name, last = estimator.steps[-1] if hasattr(estimator, "steps") else (None, estimator)
    if "sample_weight" not in inspect.signature(last.fit).parameters:
        return None
    return f"{name}__sample_weight" if name else "sample_weight"


def fit_estimator(
    estimator: Any, inputs: Any, targets: Any, weights: np.ndarray | None, kind: Targets, seed: int, threads: int = 1
) -> Callable[[Any], np.ndarray]:
    """Return a function from inputs to probabilities or values. The estimator itself is left as it is.

    Several labels or values each get a model, of the rows that have them, unless the estimator takes all at once.
    """
    from sklearn.dummy import DummyClassifier

    keyword, is_regression = weights_keyword(estimator), kind.task == "regression"

    def fitted(rows: np.ndarray, own: Any) -> Any:
        is_constant = not is_regression and len(np.unique(np.asarray(own))) < 2
        model = settled(DummyClassifier() if is_constant else copy_of(estimator), seed, threads)
        options = {keyword: weights[rows]} if weights is not None and keyword and not is_constant else {}
        model.fit(inputs if len(rows) == len(targets) else rows_of(inputs, rows), own, **options)
        return model

    table = np.asarray(targets).reshape(len(targets), -1)
    is_known = (table == table) & (is_regression | (table != kind.ignore_index))
    if kind.task == "classification":
        rows = np.flatnonzero(is_known[:, 0] | (kind.ignore_index in (kind.classes or ())))
        models = [fitted(rows, rows_of(targets, rows))]
    elif is_known.all() and (table.shape[1] == 1 or _takes_several_targets(estimator)):
        models = [fitted(np.arange(len(table)), targets)]
    else:
        models = [fitted(np.flatnonzero(own), column[own]) for column, own in zip(table.T, is_known.T, strict=True)]
    return lambda new: np.column_stack([predictions_of(model, new, kind) for model in models])


def predictions_of(model: Any, inputs: Any, kind: Targets) -> np.ndarray:
    """A class that the training rows lacked gets the probability 0."""
    if kind.task == "regression":
        return np.asarray(model.predict(inputs))
    if not hasattr(model, "predict_proba"):
        check_estimator(model, kind, "fit")
    found = model.predict_proba(inputs)
    labels: Any = getattr(model, "classes_", None)
    if kind.task == "classification":
        return np.asarray(found) if labels is None else _by_class(found, labels, kind.classes or ())
    if isinstance(found, list):
        return np.column_stack([_by_class(one, own, (0, 1))[:, 1] for one, own in zip(found, labels, strict=True)])
    is_of_one_label = labels is not None and found.shape[1] == len(labels) <= 2 and not hasattr(model, "multilabel_")
    return _by_class(found, labels, (0, 1))[:, 1] if is_of_one_label else np.asarray(found)


def _by_class(found: Any, labels: Sequence[Any], classes: Sequence[Any]) -> np.ndarray:
    """The estimator may have been given the labels, or their indices."""
    places = {own: at for at, label in enumerate(classes) for own in (str(label), label)}
    columns: list[Any] = [places.get(label, places.get(str(label))) for label in np.asarray(labels).tolist()]
    if None in columns:
        if not np.array_equal(labels, np.arange(len(classes))):
            raise InputError(f"The estimator's classes are {listing(labels)}, but the data's are {listing(classes)}.")
        return np.asarray(found)
    probabilities = np.zeros((len(found), len(classes)), np.asarray(found).dtype)
    probabilities[:, columns] = found
    return probabilities


def _takes_several_targets(estimator: Any) -> bool:
    from sklearn.utils import get_tags

    return hasattr(estimator, "__sklearn_tags__") and bool(get_tags(estimator).target_tags.multi_output)

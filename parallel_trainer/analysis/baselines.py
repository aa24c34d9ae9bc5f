"""Simple models beside the network: whether it beats them by more than noise.

Each is fitted on the run's own folds, with each fold's own preprocessing, and is scored as the network is.
"""

import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import Pipeline

from parallel_trainer.analysis.classifier import calibration, roc_of_all
from parallel_trainer.analysis.compare import corrected_t_test, held_out_share
from parallel_trainer.analysis.intervals import estimate, estimates
from parallel_trainer.analysis.other_predictions import other_predictions
from parallel_trainer.analysis.per_group import metrics_per_group
from parallel_trainer.analysis.subject import Subject
from parallel_trainer.config.sections import REFERENCE, Part
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.folds import FoldId
from parallel_trainer.data.inputs import Input
from parallel_trainer.data.source import Source
from parallel_trainer.fitting.estimators import fit_estimator, weights_keyword
from parallel_trainer.interface.assessment import Baseline, Estimate
from parallel_trainer.interface.events import format_metric
from parallel_trainer.parts.loader import BASELINES
from parallel_trainer.storage.results.bootstrap import scorer_of
from parallel_trainer.storage.results.held_out import Predicted, joined, passes_of
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.support.text import counted, suggest

_BUILT_IN = ("constant", "linear", "boosting")
_MOST_VALUES = 2**28  # of the encoded inputs
# For a baseline that was not asked for: the most work, as values times outputs times folds; and what a tree costs
# beside its values.
_QUICK, _TREE = {"linear": 5 * 10**8, "boosting": 12 * 10**7}, 10**6


class _Unsuited(Exception):
    """Its text completes "There is no such baseline, since …"."""


def baselines_of(subject: Subject, wanted: Mapping[str, Any] | None, *, per_group: bool) -> dict[str, Baseline]:
    given = {name: name for name in _BUILT_IN} if wanted is None else wanted
    estimators, found = {name: _estimator_of(own, subject) for name, own in given.items()}, {}
    for name, estimator in estimators.items():
        try:
            if isinstance(estimator, Path):
                passes, cautions = other_predictions(estimator, subject, subject.metric)
                subject.warnings += cautions
            else:
                passes = _predictions_of(estimator, subject, only_if_quick=wanted is None)
            found[name] = _assessed(name, subject, passes)
            if per_group:
                found[name] = replace(found[name], per_group=metrics_per_group(subject, passes))
        except _Unsuited as reason:
            found[name] = Baseline(f"There is no {name} baseline, since {reason}.")
    return found


def _assessed(name: str, subject: Subject, passes: list[Predicted]) -> Baseline:
    scoring = subject.scoring_of_others
    metrics = estimates(subject.resampler, passes, lambda own: scorer_of(own, scoring))
    metric = subject.metric if subject.metric in metrics else next(iter(metrics))
    if metric != subject.metric:
        subject.notes.append(f"{subject.metric} takes this model's own outputs, so baselines are tested by {metric}.")
    ours, theirs = subject.by_fold(subject.passes, metric), subject.by_fold(passes, metric, scoring)
    differences, t, p = [ours[fold] - theirs[fold] for fold in ours], None, None
    if len(differences) > 1 and all(map(math.isfinite, differences)):
        mean, interval, t, p = corrected_t_test(differences, held_out_share(subject.splits, list(ours)))
        difference = Estimate(mean, *interval or ())
    else:
        difference = _resampled_difference(subject, passes, metric)
    found, scored = (
        Baseline(_verdict(name, subject, metric, difference, p), metrics, metric, difference, t, p),
        joined(passes).scored,
    )
    if scored is None or scored.task == "regression":
        return found
    # A constant's curve would only show how the folds' shares differ.
    return replace(found, roc=None if name == "constant" else roc_of_all(scored), calibration=calibration(scored))


def _resampled_difference(subject: Subject, passes: Sequence[Predicted], metric: str) -> Estimate:
    subject.notes.append(
        f"The corrected test needs {metric} in each of several folds. In its place, differences from the baselines "
        "have intervals from resampling, which leave out the variance of training."
    )
    sides = (subject.passes, None), (passes, subject.scoring_of_others)
    values = [subject.value(own, metric, scoring) for own, scoring in sides]
    samples = [
        subject.resampler.samples(own, [subject.scorer(p, metric, scoring) for p in own]) for own, scoring in sides
    ]
    return estimate(values[0] - values[1], samples[0][metric] - samples[1][metric], subject.resampler.units)


def _verdict(name: str, subject: Subject, metric: str, difference: Estimate, p: float | None) -> str:
    higher, value, low, high = subject.higher_is_better(metric), difference.value, difference.low, difference.high
    if value is None or low is None or high is None or higher is None:
        reason = "is undefined" if value is None else "does not vary" if low is None else "has no known direction"
        return (
            f"The {subject.noun} cannot be tested against the {name} baseline: their difference in {metric} {reason}."
        )
    chance = "" if p is None else ", p < 0.001" if p < 0.001 else f", p = {p:.2g}"
    compared = metric if p is None else f"mean {metric} over the folds"
    evidence = f"(its {compared} is {format_metric(abs(value))} {'higher' if value > 0 else 'lower'}{chance})"
    if low <= 0 <= high:
        return f"The {subject.noun} does not beat the {name} baseline by more than noise {evidence}."
    if (value > 0) != higher:
        return f"The {subject.noun} loses to the {name} baseline {evidence}."
    caveat = f", but these folds chose its {subject.chosen}, which flatters it" if subject.chosen else ""
    return f"The {subject.noun} beats the {name} baseline {evidence}{caveat}."


def _estimator_of(given: Any, subject: Subject) -> Any:
    """Return a built-in's name, the path of another tool's predictions, or the user's own estimator, unfitted."""
    if isinstance(given, str) and given not in _BUILT_IN and Path(given).is_file():
        return Path(given)
    if isinstance(given, str) and given not in _BUILT_IN:
        reference = REFERENCE.fullmatch(given)
        if not reference:
            raise InputError(
                f'"{given}" is no baseline. {suggest(given, _BUILT_IN)} Or give file.py:callable, or a CSV.'
            )
        is_here = reference[1].endswith(".py") and Path(reference[1]).is_file()
        given = subject.recorded.loader.find(Part(name=str(Path(given).absolute()) if is_here else given), BASELINES)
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


def _predictions_of(estimator: Any, subject: Subject, *, only_if_quick: bool) -> list[Predicted]:
    """Raises `_Unsuited`."""
    scored, kind = subject.whole.scored, subject.scoring.targets
    if scored is None or len(scored.truth) > len(subject.whole.rows) or (kind.task == "classification" and kind.shape):
        raise _Unsuited("the task is not one class, or a few labels or values, for each row")
    targets, weights = _targets(subject)
    inputs = [] if estimator == "constant" else _inputs(subject)
    values = len(targets) * sum(math.prod(entry.shape) for entry in inputs)
    if values > _MOST_VALUES:
        raise _Unsuited(f"the encoded inputs have {values:,} values, and the limit is {_MOST_VALUES:,}")
    fits = (1 if scored.is_binary else kind.outputs) * len(np.unique(subject.whole.folds))
    if only_if_quick and fits * (values + (_TREE if estimator == "boosting" else 0)) > _QUICK.get(estimator, math.inf):
        size = f"{values:,} values, and {counted(kind.outputs, 'output')}"
        raise _Unsuited(f"it would take long for {size}; --baselines {estimator} fits it all the same")
    folds, returns = [], None if kind.task == "regression" else "probabilities"
    for number in np.unique(subject.whole.folds).tolist():
        own, train = subject.first_pass_of(number), subject.splits.rows(FoldId(number), with_inner=False).train
        features = _features(inputs, subject, train, own.rows)
        seed_globals(0, Purpose.BASELINE, number)
        try:
            outputs = _outputs(
                estimator, subject, features, targets[train], None if weights is None else weights[train]
            )
        except (ValueError, TypeError) as error:
            raise _Unsuited(f"scikit-learn refuses fold {number}: {str(error).splitlines()[0].rstrip('.')}") from None
        folds.append(own.with_outputs(outputs, subject.scoring, returns))
    return passes_of(folds)


def _targets(subject: Subject) -> tuple[np.ndarray, np.ndarray | None]:
    """Return every row's target and weight: from the predictions if all training rows were held out too."""
    whole = subject.whole
    sides = [subject.splits.rows(FoldId(fold.fold), with_inner=False) for fold in subject.folds if fold.fold != "all"]
    if all(np.isin(own.train, subject.rows).all() for own in sides):
        places = np.zeros(subject.rows[-1] + 1, np.int64)
        places[whole.rows] = np.arange(len(whole.rows))
        return whole.targets[places], whole.weights[places] if subject.config.data.weights else None
    data = _source(subject).description
    if data.targets.values is None:
        raise _Unsuited("only the Dataset's items have the training rows' targets")
    return data.targets.values, data.weights


def _source(subject: Subject) -> Source:
    try:
        return subject.encoded_source
    except InputError as error:
        raise _Unsuited(f"the data is not at hand: {' '.join(str(error).split()).rstrip('.')}") from None


def _inputs(subject: Subject) -> list[Input]:
    if subject.config.data.dataset or subject.config.sequences:
        raise _Unsuited("it needs a table or arrays, and not a Dataset or sequences")
    source = _source(subject)
    assert isinstance(source, ArraySource)
    for entry in source.inputs:
        if entry.type == "integer" and entry.categories is None:
            raise _Unsuited(f'"{entry.names[0]}" holds integers, which may be tokens or lengths')
    return [replace(entry, type="float", as_codes=False) for entry in source.inputs]


def _features(inputs: list[Input], subject: Subject, train: np.ndarray, held_out: np.ndarray) -> list[np.ndarray]:
    """Return both sides as matrices, with no missing value, categories one-hot, and scaled by the training rows."""
    if not inputs:
        return [np.zeros((len(rows), 1)) for rows in (train, held_out)]
    data = subject.encoded_source.description
    scalings = [entry.fit(train, data.channels, data.weights, normalize=True) for entry in inputs]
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
) -> np.ndarray:
    """Return probabilities or values. `y` has classes by their indices."""
    kind, (train, held_out) = subject.scoring.targets, features
    kind = replace(kind, classes=kind.classes and tuple(range(len(kind.classes))))
    if isinstance(given, str):
        classifiers = DummyClassifier(), LogisticRegression(max_iter=1000), HistGradientBoostingClassifier()
        regressors = DummyRegressor(), Ridge(), HistGradientBoostingRegressor()
        given = (regressors if kind.task == "regression" else classifiers)[_BUILT_IN.index(given)]
    if kind.task != "regression" and not hasattr(given, "predict_proba"):
        raise _Unsuited("it gives no probabilities; wrap it in CalibratedClassifierCV")
    name = type(given[-1] if isinstance(given, Pipeline) else given).__name__
    if weights is not None and weights_keyword(given) is None:
        subject.warnings.append(f"{name} takes no row weights, so it is fitted without them.")
    with warnings.catch_warnings(record=True) as raised:
        predict = fit_estimator(given, train, y if kind.task == "regression" else y.round(), weights, kind, 0)
    if any(issubclass(warning.category, ConvergenceWarning) for warning in raised):
        subject.warnings.append(f"The baseline {name} did not converge, so it may be too weak.")
    return predict(held_out)

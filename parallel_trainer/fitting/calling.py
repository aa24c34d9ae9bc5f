"""Calls what `fit` names: a function of the fold, or an estimator, its class, or a function that makes one."""

import copy
import inspect
from typing import Any

from parallel_trainer.fitting.estimators import check_estimator, fit_estimator, weights_keyword
from parallel_trainer.fitting.handle import FoldHandle
from parallel_trainer.parts.estimators import estimator_from, is_estimator
from parallel_trainer.parts.loader import check_arguments
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.trial import Trial


def check_fit(trial: Trial) -> None:
    part, config = trial.config.fit, trial.config
    assert part is not None
    if parameter := fold_parameter(trial):
        check_arguments(trial.factory, part, "fit", complete=True, supplied=parameter)
        return
    if not (is_estimator(trial.factory) or callable(trial.factory)):
        raise InputError(f"fit is a {type(trial.factory).__name__}. Give a function of a fold, or an estimator.", "fit")
    try:
        estimator = estimator_from(trial.factory, part.args)
    except (TypeError, ValueError) as error:
        raise InputError(f"{part.name} does not take its arguments: {error}", "fit.args") from None
    if not is_estimator(estimator):
        message = f"{part.name} gave a {type(estimator).__name__}. Give it a first parameter `fold`, or return"
        raise InputError(f"{message} a scikit-learn estimator.", "fit")
    check_estimator(estimator, trial.source.description.targets, "fit")
    if config.data.dataset:
        raise InputError("An estimator takes arrays or a table, and not a Dataset. Give fit a function.", "fit")
    if config.data.weights and weights_keyword(estimator) is None:
        raise InputError(f"{part.name} takes no sample_weight. Remove data.weights, or give fit a function.", "fit")


def fold_parameter(trial: Trial) -> str | None:
    """Return the name under which a function takes the fold; None if it gives an estimator, or is one."""
    given, args = trial.factory, trial.config.fit.args if trial.config.fit else {}
    if is_estimator(given) or not callable(given):
        return None
    first = next(iter(inspect.signature(given).parameters.values()), None)
    takes_it = first is not None and first.name not in args and first.kind != first.VAR_KEYWORD
    return first.name if first and takes_it and (first.default is first.empty or first.name == "fold") else None


def call_fit(trial: Trial, fold: FoldHandle) -> Any:
    """Return what predicts."""
    config = trial.config
    assert config.fit is not None
    if fold_parameter(trial):
        predictor = trial.factory(fold, **copy.deepcopy(config.fit.args))
        if "train" not in vars(fold) and config.train.strict:
            raise InputError(
                "fit never looked at fold.train, so whatever it trained on has the held-out rows too. Train on "
                "fold.train.inputs or fold.train.rows. If it needs no training, set train.strict to false.",
                "fit",
            )
        return predictor
    train = fold.train
    estimator, kind = estimator_from(trial.factory, config.fit.args), trial.source.description.targets
    return fit_estimator(
        estimator, train.inputs, train.targets, train.weights, kind, fold.seed, config.train.math_threads
    )

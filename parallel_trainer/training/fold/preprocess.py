"""`data.preprocess`: fits a scikit-learn transformer on a fold's training rows, and gives the fold its outputs.

The training rows get what `fit_transform` gives, which a target encoder cross-fits. Each other set of rows goes through
the saved transformer in a call of its own, as it does in `test`, so no set can reach another.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.folds import FoldId
from parallel_trainer.data.given import rows_of
from parallel_trainer.data.inputs import MAX_CATEGORIES
from parallel_trainer.data.source import Source
from parallel_trainer.parts.estimators import copy_of, estimator_from, estimators_in, is_estimator, settled
from parallel_trainer.runtime.transformer import KEY, Transformer, as_numbers, on_one_thread
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.training.fold.trial import Transformed, Trial


class Fitted(NamedTuple):
    transformer: Transformer
    values: np.ndarray  # of the training rows


def fit_transformer(trial: Trial, fold: FoldId, rows: np.ndarray) -> Fitted:
    """It is seeded by the fold alone, so that trials of other seeds can share it."""
    part, targets = trial.config.data.preprocess, trial.source.description.targets
    assert part is not None
    with on_one_thread():
        seed = seed_globals(0, Purpose.PREPROCESS, *fold.address) % 2**31
        own, values, steps = settled(_new_transformer(trial), seed, 1), given_inputs(trial.source, rows), []
        if part.encoded:
            steps.append(_encoder(values, fills=True))
            values = steps[-1].fit_transform(values)
        steps.append(own)
        y = rows_of(targets.values, rows)
        values = own.fit_transform(values, y) if hasattr(own, "fit_transform") else own.fit(values, y).transform(values)
        if _text_columns(values):
            steps.append(_encoder(values, fills=False))
            values = steps[-1].fit_transform(values)
    return Fitted(_saved(steps), as_numbers(values, len(rows)))


def transformed(
    trial: Trial, transformer: Transformer, subsets: Sequence[np.ndarray], training: tuple[np.ndarray, ...] = ()
) -> Transformed:
    """Transform these sets of rows, and any test file. `training` has rows, and their values. Other rows are zeros."""
    pieces = [(rows, transformer.apply(given_inputs(trial.source, rows))) for rows in subsets if len(rows)]
    test = trial.test_source
    test_values = transformer.apply(given_inputs(test, np.arange(test.description.rows))) if test else None
    pieces += [(training[0], training[1])] if training else []
    shapes = {own.shape[1:] for own in [*(values for _, values in pieces), test_values] if own is not None}
    if len(shapes) > 1:
        raise InputError(f"{KEY} gives rows of the shapes {sorted(shapes)}. Its `fit` must settle one.", KEY)
    whole = np.zeros((trial.source.description.rows, *shapes.pop()))
    for rows, values in pieces:
        whole[rows] = values
    return Transformed(transformer, whole, test_values)


def given_inputs(source: Source, rows: np.ndarray) -> Any:
    """Return a copy of rows as the transformer takes them: a DataFrame that is indexed from 0, or an array."""
    assert isinstance(source, ArraySource) and source.original.given
    values = rows_of(source.original.given.inputs, rows)
    return values.reset_index(drop=True) if hasattr(values, "iloc") else np.asarray(values)


def has_text_or_gaps(values: Any) -> bool:
    return hasattr(values, "iloc") and bool(_text_columns(values) or values.isna().any(axis=None))


def _new_transformer(trial: Trial) -> Any:
    part = trial.config.data.preprocess
    assert part is not None
    try:
        found = estimator_from(trial.preprocess, part.args)
    except (TypeError, ValueError) as error:
        raise InputError(f"{part.name} cannot be made with its arguments: {error}", f"{KEY}.args") from None
    if not (is_estimator(found) and hasattr(found, "transform")):
        raise InputError(
            f"{part.name} gave a {type(found).__name__}. It must give a scikit-learn transformer, or a pipeline that "
            "ends in one. A class of your own needs BaseEstimator as its base.",
            KEY,
        )
    found = copy_of(found)  # unfitted, also if the user's function gives the same object each time
    for own in estimators_in(found):  # a target encoder would take whole numbers for classes
        if getattr(own, "target_type", None) == "auto" and trial.source.description.targets.task == "regression":
            own.set_params(target_type="continuous")
    return found


def _text_columns(values: Any) -> list[int]:
    import pandas as pd

    if np.ndim(values) != 2 or getattr(values, "dtype", np.dtype(object)).kind not in "OU":
        return []
    types = pd.DataFrame(values).infer_objects().dtypes
    return [at for at, own in enumerate(types) if not pd.api.types.is_numeric_dtype(own)]


def _encoder(values: Any, *, fills: bool) -> Any:
    """Return a step that makes text one-hot, behind the numbers."""
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder

    texts = _text_columns(values)
    numbers = [at for at in range(values.shape[1]) if at not in texts]
    filler = SimpleImputer(strategy="median", keep_empty_features=True) if fills else "passthrough"
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False, max_categories=MAX_CATEGORIES)
    return ColumnTransformer([("numbers", filler, numbers), ("text", one_hot, texts)])


def _saved(steps: list[Any]) -> Transformer:
    try:
        transformer = Transformer.of(steps)
        transformer.check()
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{KEY} cannot be saved without pickle ({type(error).__name__}: {error}). Its functions and classes must "
            "be importable: move a lambda, or one of the running script or a notebook, to the top level of a module.",
            KEY,
        ) from None
    return transformer

"""Tries `data.preprocess` on a fold before anything trains."""

from dataclasses import replace

import numpy as np

from parallel_trainer.checks.findings import Findings
from parallel_trainer.runtime.transformer import KEY, TransformError, cause_of
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.preprocess import fit_transformer, given_inputs, has_text_or_gaps, transformed
from parallel_trainer.training.fold.trial import Transformed

_LIBRARIES = ("sklearn.", "numpy.", "scipy.", "pandas.", "builtins.")


def tried(fold: Fold, findings: Findings) -> Transformed | None:
    """Return None after a correction or a refusal."""
    try:
        return _fitted(fold, findings)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, TransformError) else error
        if isinstance(cause, ValueError | TypeError) and _takes_encoded_columns(fold, findings):
            reason = f"{KEY} takes only numbers, so it gets text one-hot, and the median where a number is missing"
            findings.correct(f"{KEY}.encoded", True, reason)
        elif isinstance(error, InputError):
            findings.refuse(str(error), error.key or KEY)
        else:
            findings.refuse(
                f"{KEY} fails on fold {fold.id}, with {cause_of(error)}. Correct it, or its arguments.", KEY
            )
    return None


def _fitted(fold: Fold, findings: Findings) -> Transformed:
    trial, rows = fold.trial, fold.rows.train
    transformer, values = fit_transformer(trial, fold.id, rows)
    is_of_libraries = all(name.startswith(_LIBRARIES) for name in transformer.named_code)
    if not (is_of_libraries or np.array_equal(values, fit_transformer(trial, fold.id, rows).values, equal_nan=True)):
        findings.refuse(
            f"{KEY} gave two different results for the same rows, so the run could not be repeated. Draw from NumPy's "
            "global generator, or give it a parameter random_state.",
            KEY,
        )
    others = np.setdiff1d(trial.source.description.labelled, rows)
    return transformed(trial, transformer, [others if len(others) else rows], (rows, values))


def _takes_encoded_columns(fold: Fold, findings: Findings) -> bool:
    trial, key = fold.trial, f"{KEY}.encoded"
    tables = [given_inputs(own, own.description.labelled) for own in (trial.source, trial.test_source) if own]
    if key in findings.declared or not any(map(has_text_or_gaps, tables)):
        return False
    try:
        _fitted(replace(fold, trial=replace(trial, config=trial.config.with_values({key: True}))), Findings())
    except Exception:
        return False
    return True

"""A metric over several folds: their mean or, where they cannot define it, its value on all their rows at once."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress

from parallel_trainer.config.schema import Config
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.parts.loader import is_of_a_library
from parallel_trainer.storage.results.bootstrap import scorer_of, values_of
from parallel_trainer.storage.results.held_out import library_scoring, read_predicted, scoring_of
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError


def mean_of(values: Sequence[float | None]) -> float | None:
    """None if any value is: a failed fold or an undefined metric is never averaged away."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known and len(known) == len(values) else None


def needs_every_class(config: Config, name: str) -> bool:
    """Tell a metric, such as f1, whose value in a fold that lacks a class says nothing, though it is a number."""
    metric = next((own for own in config.metrics or [] if own.title == name), None)
    return metric is not None and is_of_a_library(metric) and not metric.is_per_row


def is_pooled(run: RunFolder, folds: Sequence[FoldResult], name: str) -> bool:
    if len(folds) < 2 or not all(name in (fold.metrics or {}) for fold in folds):
        return False
    is_undefined = any((fold.metrics or {})[name] is None for fold in folds)
    return is_undefined or (
        any(fold.lacks_a_class for fold in folds) and needs_every_class(run.config(folds[0].trial), name)
    )


def mean_over_folds(run: RunFolder, folds: Sequence[FoldResult], name: str) -> float | None:
    """The folds may be of several seeds. None for the user's own metric where a fold leaves it undefined."""
    if not is_pooled(run, folds, name):
        return mean_of([(fold.metrics or {}).get(name) for fold in folds])
    configs = {fold.trial: run.config(fold.trial) for fold in folds}
    if all(fold.predictions for fold in folds) and (
        scoring := library_scoring(configs[folds[0].trial], folds[0], name)
    ):
        with suppress(InputError):  # outputs that were not kept, or are too large
            passes = read_predicted(folds, {trial: scoring_of(config, folds[0]) for trial, config in configs.items()})
            value = values_of(passes, [scorer_of(own, scoring) for own in passes]).get(name, math.nan)
            return value if math.isfinite(value) else None
    return None

"""The held-out predictions that a run has saved, as the statistics take them."""

import functools
import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parallel_trainer.config.schema import Config
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.objectives.conventions import as_metric
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.parts.loader import is_of_a_library
from parallel_trainer.runtime.predicting import join
from parallel_trainer.storage.files.arrays import read_arrays
from parallel_trainer.storage.fold.preprocessing import read_preprocessing
from parallel_trainer.storage.results.folds import folder_of
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import leaves, map_leaves
from parallel_trainer.training.fold.trial import Scoring
from parallel_trainer.training.passes.metrics import read_scored_rows

MOST_BYTES = 2**30

_BY_ROW = ("rows", "outputs", "targets", "weights", "ids", "groups")
_BY_CASE = ("estimates", "truth", "weights", "folds")


@dataclass(frozen=True)
class Predicted:
    """Predictions in which no row comes twice: those of one seed, and of one repeat of the split."""

    rows: np.ndarray
    folds: np.ndarray
    outputs: Any
    targets: Any
    weights: np.ndarray
    ids: np.ndarray | None = None
    groups: np.ndarray | None = None
    scored: ScoredRows | None = None  # None for outputs that the built-in metrics cannot read
    case_rows: np.ndarray | None = None  # for each of its cases, the place in `rows`

    def only(self, chosen: np.ndarray) -> "Predicted":
        """Return the rows for which `chosen` is true."""
        names = (*_BY_ROW, "folds")
        kept = replace(self, **{name: map_leaves(lambda array: array[chosen], getattr(self, name)) for name in names})
        if self.scored is None or self.case_rows is None:
            return kept
        cases = chosen[self.case_rows]
        scored = replace(self.scored, **{name: getattr(self.scored, name)[cases] for name in _BY_CASE})
        return replace(kept, scored=scored, case_rows=(chosen.cumsum() - 1)[self.case_rows[cases]])

    def with_outputs(self, outputs: Any, scoring: Scoring, returns: str | None) -> "Predicted":
        """Return the same rows with other outputs, which are what `returns` says."""
        changed = replace(self, outputs=outputs, scored=None, case_rows=None)
        is_readable = isinstance(outputs, np.ndarray) and scoring.config.data.targets and not scoring.targets.has_events
        if returns == "raw" or not is_readable:
            return changed
        try:  # with row numbers for weights, each case's weight says which row it is of
            scored = read_scored_rows(scoring, outputs, self.targets, np.arange(len(self.rows)), returns)
        except InputError:
            return changed
        rows = scored.own_weights
        scored = replace(scored, weights=self.weights[rows], folds=self.folds[rows])
        return replace(changed, scored=scored, case_rows=rows)


def read_predicted(folds: Sequence[FoldResult], scorings: dict[int, Scoring]) -> list[Predicted]:
    """Read finished folds; `scorings` has the meaning of each one's trial."""
    if not fit_in_memory(folds):
        raise InputError(f"The held-out outputs take more than {MOST_BYTES >> 30} GiB, which is too much to assess.")
    return passes_of([_read_fold(fold, scorings[fold.trial]) for fold in folds])


def fit_in_memory(folds: Sequence[FoldResult]) -> bool:
    return sum(folder_of(fold).predictions.stat().st_size for fold in folds) <= MOST_BYTES


def passes_of(folds: Sequence[Predicted]) -> list[Predicted]:
    """Join folds in turn, and begin anew with one that holds out a row a second time."""
    passes: list[list[Predicted]] = [[]]
    is_taken = np.zeros(1 + max(fold.rows.max() for fold in folds), bool)
    for fold in folds:
        if is_taken[fold.rows].any():
            is_taken[:] = False
            passes.append([])
        is_taken[fold.rows] = True
        passes[-1].append(fold)
    return list(map(joined, passes))


def scoring_of(config: Config, fold: FoldResult) -> Scoring:
    """Return what a finished fold's outputs mean. It has no metrics yet."""
    targets = read_preprocessing(folder_of(fold).preprocessing).targets
    return Scoring(config, replace(targets, has_events=bool(config.loss and config.loss.name == "cox")), [])


def joined(pieces: Sequence[Predicted]) -> Predicted:
    whole = Predicted(**{name: join([getattr(piece, name) for piece in pieces]) for name in (*_BY_ROW, "folds")})
    each = [(piece.scored, piece.case_rows) for piece in pieces if piece.scored and piece.case_rows is not None]
    if len(each) < len(pieces):
        return whole
    starts = np.cumsum([0, *(len(piece.rows) for piece in pieces)])
    by_case: dict[str, Any] = {name: np.concatenate([getattr(own, name) for own, _ in each]) for name in _BY_CASE}
    case_rows = np.concatenate([places + start for (_, places), start in zip(each, starts, strict=False)])
    return replace(whole, scored=replace(each[0][0], **by_case), case_rows=case_rows)


def _read_fold(fold: FoldResult, scoring: Scoring) -> Predicted:
    stored = read_arrays(folder_of(fold).predictions)
    piece: dict[str, Any] = {name: stored.get(name) for name in _BY_ROW}
    count = len(stored["rows"])
    if piece["outputs"] is None:
        raise InputError("The run kept no outputs. Train with a metric, and with evaluation.outputs left true.")
    if any(len(array) != count for _, array in leaves(piece)):
        raise InputError("The run's outputs are not one for each row, so they cannot be resampled by row.")
    weights = np.ones(count) if piece["weights"] is None else piece["weights"]
    predicted = replace(Predicted(**piece, folds=np.full(count, fold.fold)), weights=weights)
    return predicted.with_outputs(piece["outputs"], scoring, scoring.config.model.returns)


def library_scoring(config: Config, fold: FoldResult, title: str) -> Scoring | None:
    """Return the scoring by one of a run's metrics, unless that would run the user's code."""
    metric = next((own for own in config.metrics or [] if own.title == title), None)
    if metric is None or not is_of_a_library(metric):
        return None
    location, _, name = metric.built_in.get(metric.name, metric.name).rpartition(":")
    function = functools.partial(getattr(importlib.import_module(location), name), **metric.args)
    return replace(scoring_of(config, fold), metrics=[(metric, as_metric(function, metric.name, "metrics"))])

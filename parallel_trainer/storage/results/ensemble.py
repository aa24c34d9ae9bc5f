"""Several trials as one model: the seeds of one setting, or a search's trials as a greedy choice weights them.

The choice is that of Caruana et al. (2004): it adds, again and again, the trial that most improves the mean, by the log
loss or the squared error of the held-out rows. To be scored, each fold gets the choice that the other folds' rows make.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from parallel_trainer.config.schema import Config
from parallel_trainer.interface.requests import TrialChoice
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.runtime.mean import MeanPrediction
from parallel_trainer.storage.results.folds import stored_results
from parallel_trainer.storage.results.held_out import (
    Predicted,
    fit_in_memory,
    joined,
    passes_of,
    read_predicted,
    scoring_of,
)
from parallel_trainer.storage.results.summary import chosen_trial, pooled_with, seed_groups, summarise_folder
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing
from parallel_trainer.training.fold.trial import Scoring

Members = dict[int, float]
"""Trials, each with its weight in the mean. The heaviest comes first."""

ConfigOf = Callable[[int], Config]

_ADDITIONS = 25
_SURE = 1e-15  # as in the metric log_loss


class Chosen:
    """What `--trial` means to a command that uses models. Without it, a run may only vary its seed."""

    def __init__(self, run: RunFolder, trial: TrialChoice, config_of: ConfigOf | None = None) -> None:
        self._run, self._trial, self._config_of = run, trial, functools.cache(config_of or run.config)
        self._greedy = _Greedy(run, self._config_of) if trial == "ensemble" else None
        self.members = self._greedy.members if self._greedy else self._seeds()

    @property
    def note(self) -> str:
        if self._greedy:
            weights = (f"{trial} ({weight:.2g})" for trial, weight in self.members.items())
            return f"The ensemble has these trials, with their weights: {listing(weights, limit=100)}."
        return f"Trials {listing(self.members)} differ only in their seed, and count as one model."

    @property
    def folds(self) -> list[FoldResult]:
        return held_out_folds(self._run, list(self.members))

    def held_out(self) -> list[Predicted]:
        """Return the mean's predictions of rows that neither trained it nor chose its weights."""
        if self._greedy:
            return self._greedy.cross_fitted()
        if not self.folds:
            raise InputError("That is fitted on held-out rows, and no fold has any yet. Run sweep first.")
        return mean_by_fold(self.folds, self._config_of)

    def _seeds(self) -> Members:
        run = self._run
        if self._trial is None and len(seed_groups(run, run.trial_numbers)) == 1:
            trials = run.trial_numbers
        else:
            number = chosen_trial(run, self._trial)
            trials = pooled_with(run, number) if self._trial == "best" else [number]
        return dict.fromkeys(trials, 1 / len(trials))


def held_out_folds(run: RunFolder, trials: Sequence[int]) -> list[FoldResult]:
    return [fold for fold in stored_results(run, trials) if fold.predictions and not fold.nested_fold]


class _Piece(NamedTuple):
    predicted: Predicted  # of one fold
    scoring: Scoring


def mean_by_fold(folds: Sequence[FoldResult], config_of: ConfigOf) -> list[Predicted]:
    """Return the passes in which the models of each fold, such as its seeds, are one."""
    return passes_of([piece.predicted for piece in _means(folds, config_of).values()])


def _means(folds: Sequence[FoldResult], config_of: ConfigOf) -> dict[int, _Piece]:
    by_fold: dict[int, list[_Piece]] = {}
    for fold in sorted(folds, key=lambda fold: fold.fold):
        scoring = scoring_of(config_of(fold.trial), fold)
        (predicted,) = read_predicted([fold], {fold.trial: scoring})
        by_fold.setdefault(int(fold.fold), []).append(_Piece(predicted, scoring))
    return {number: _mean(pieces, [1.0] * len(pieces)) for number, pieces in by_fold.items()}


def _mean(pieces: Sequence[_Piece], weights: Sequence[float]) -> _Piece:
    """Its outputs have the form of the first one's."""
    first, scoring = pieces[0]
    if len(pieces) == 1:
        return pieces[0]
    mean = MeanPrediction(scoring.targets.task)
    for (own, meaning), weight in zip(pieces, weights, strict=True):
        mean.add(own.outputs, meaning.config.model.returns, meaning.config.model.class_axis, weight)
    return _Piece(first.with_outputs(mean.outputs, scoring, scoring.config.model.returns), scoring)


class _Greedy:
    """Its candidates are the finished trials, with their seeds as one, that take and give what the winner does."""

    def __init__(self, run: RunFolder, config_of: ConfigOf) -> None:
        winner = chosen_trial(run, "best")
        ranked = [own.trials for own in summarise_folder(run).ranking if own.rank] or [[winner]]
        self._trials: list[list[int]] = []
        self._pieces: list[Mapping[int, _Piece]] = []
        taken: list[FoldResult] = []
        cases: list[np.ndarray] = []
        for trials in (own for own in ranked if _form(config_of(own[0])) == _form(config_of(winner))):
            folds = held_out_folds(run, trials)
            if cases and not fit_in_memory(taken + folds):
                break
            pieces = _means(folds, config_of)
            whole = joined([own.predicted for own in pieces.values()]) if pieces else None
            if not cases:
                self._begin(whole)
            if whole and whole.scored and _are_of_one_truth(whole.scored, self._scored):
                taken += folds
                self._trials.append(trials)
                self._pieces.append(pieces)
                cases.append(_linear_part(whole.scored))
        self._cases = np.array(cases)
        self._weights = self._chosen(np.ones(len(self._rows), bool))
        order = np.argsort(-self._weights, kind="stable")[: np.count_nonzero(self._weights)].tolist()
        self._first = order[0]
        self.members = {t: self._weights[at].item() / len(self._trials[at]) for at in order for t in self._trials[at]}

    def _begin(self, winners: Predicted | None) -> None:
        if winners is None or winners.scored is None or winners.case_rows is None:
            raise InputError("An ensemble is chosen by held-out probabilities or values, and this run has none.")
        self._scored, self._rows = winners.scored, winners.rows[winners.case_rows]

    def cross_fitted(self) -> list[Predicted]:
        folds = []
        for number, reference in self._pieces[self._first].items():
            others = ~np.isin(self._rows, reference.predicted.rows)
            if not others.any():
                raise InputError("An ensemble is scored on folds that did not choose it, so it needs two or more.")
            weights = self._chosen(others)
            taken = np.flatnonzero(weights).tolist()
            pieces = [reference, *(self._pieces[at][number] for at in taken)]
            folds.append(_mean(pieces, [0.0, *weights[taken]]).predicted)
        return passes_of(folds)

    def _chosen(self, cases: np.ndarray) -> np.ndarray:
        """Return the candidates' weights after the best number of additions. Of equals, the higher ranked wins."""
        parts, is_regression = self._cases[:, cases], self._scored.task == "regression"
        weights = self._scored.own_weights[cases, None]

        def loss(mean: np.ndarray) -> float:
            return float((weights * (np.square(mean) if is_regression else -np.log(mean.clip(min=_SURE)))).sum())

        total, counts = np.zeros_like(parts[0]), np.zeros(len(parts))
        best = np.inf, counts
        for size in range(1, _ADDITIONS + 1):
            losses = [loss((total + own) / size) for own in parts]
            added = int(np.argmin(losses))
            total += parts[added]
            counts[added] += 1
            if losses[added] < best[0] * (1 - 1e-9):
                best = losses[added], counts / size
        return best[1]


def _form(config: Config) -> object:
    return sorted(config.data.input_names), config.data.task, config.data.classes, config.sequences


def _are_of_one_truth(a: ScoredRows, b: ScoredRows) -> bool:
    """Targets that were scaled come back rounded."""
    return a.estimates.shape == b.estimates.shape and np.allclose(a.truth, b.truth, 1e-5, equal_nan=True)


def _linear_part(scored: ScoredRows) -> np.ndarray:
    """Return (cases, targets) values whose mean gives the mean's loss: errors, or the probabilities of the truth."""
    if scored.task == "regression":
        return np.nan_to_num(scored.estimates - scored.truth)
    if scored.task == "classification":
        return np.take_along_axis(scored.estimates, scored.truth[:, None], axis=1)
    return np.where(scored.known, np.where(scored.true_decisions, scored.estimates, 1 - scored.estimates), 1)

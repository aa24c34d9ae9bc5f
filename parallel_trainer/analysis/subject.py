"""What is assessed: a run's held-out predictions, the metrics that suit them and, where it is needed, its data."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parallel_trainer.config.built_in import ONE_CLASS_METRICS, RANKING_METRICS
from parallel_trainer.config.schema import Config, Metric
from parallel_trainer.data.loading import load_source
from parallel_trainer.data.source import Source
from parallel_trainer.experiment.reopen import RecordedRun
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import ModelRequest
from parallel_trainer.interface.results import Candidate, FoldResult
from parallel_trainer.objectives.conventions import as_metric
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.storage.results.bootstrap import (
    Resampler,
    Scorer,
    scorer_of,
    scorer_within_folds,
    size_of,
    takes_draws,
    values_of,
)
from parallel_trainer.storage.results.ensemble import Chosen, held_out_folds, mean_by_fold
from parallel_trainer.storage.results.held_out import Predicted, joined, read_predicted, scoring_of
from parallel_trainer.storage.results.search_score import groups_of
from parallel_trainer.storage.results.summary import chosen_trial, nested_choices, pooled_with, summarise_folder
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import suggest
from parallel_trainer.training.fold.resolving import check_metrics
from parallel_trainer.training.fold.trial import Scoring
from parallel_trainer.training.passes.metrics import takes_scored_rows

MANY_CLASSES = 20

_IF_MOVED = "If it has moved, add --set data.path=FILE."
_NAME_IT = "To name it, add --set data.positive=LABEL."
_STANDARD = {
    "regression": "rmse mae r2",
    "multilabel": "f1 roc_auc average_precision brier log_loss",
    "classification": "accuracy balanced_accuracy roc_auc f1 mcc brier log_loss",
    "binary": "accuracy balanced_accuracy roc_auc average_precision sensitivity specificity precision f1 mcc brier "
    "log_loss",
}
_LIKE_THE_LOSS = {"cross_entropy": "log_loss", "binary_cross_entropy": "log_loss", "mse": "rmse", "l1": "mae"}


class Subject:
    """One trial with its other seeds, or an ensemble. By default a search's nested choices, or else its winner."""

    def __init__(self, request: ModelRequest, metric: str | None, emit: Emit) -> None:
        self.request, self.emit = request, emit
        self.notes: list[str] = []
        self.recorded = RecordedRun(request, emit)
        self.run = self.recorded.folder
        self.summary, self.splits = summarise_folder(self.run), self.run.splits()
        self.warnings = list(self.summary.warnings)
        self.config_of = functools.cache(self.recorded.config)
        nested = self.summary.nested
        self.is_nested = request.trial in (None, "best") and nested is not None and nested.mean is not None
        self.ensemble = Chosen(self.run, "ensemble", self.config_of) if request.trial == "ensemble" else None
        if self.ensemble:
            self.folds = self.ensemble.folds
        elif self.is_nested:
            self.folds = [fold for _, fold in nested_choices(self.summary)]
        else:
            self.folds = self.folds_of(pooled_with(self.run, self._trial()))
        if not self.folds:
            raise InputError(f"{self.run.path} has no finished fold with held-out rows to assess. Run sweep first.")
        self.trials = list(self.ensemble.members) if self.ensemble else sorted({fold.trial for fold in self.folds})
        self.passes = self.ensemble.held_out() if self.ensemble else self.read(self.folds)
        self.scoring = self._with_metrics(scoring_of(self.config, self.folds[0]), metric)
        self.metric, self.ranking_metric = self._main_metrics(metric)

    @property
    def config(self) -> Config:
        return self.config_of(self.trials[0])

    @property
    def chosen(self) -> str | None:
        """What these same held-out rows chose, which flatters the scores."""
        chosen = {"settings": self.rivals, "epoch": any(fold.optimistic for fold in self.folds)}
        return " and ".join(name for name, applies in chosen.items() if applies) or None

    @property
    def rivals(self) -> list[Candidate]:
        """If this is the winner of a search, the candidates that finished, with itself."""
        ranked = [candidate for candidate in self.summary.ranking if candidate.rank]
        is_winner = len(self.summary.ranking) > 1 and ranked and sorted(ranked[0].trials) == self.trials
        return ranked if is_winner and not (self.is_nested or self.ensemble) else []

    def folds_of(self, trials: Sequence[int]) -> list[FoldResult]:
        return held_out_folds(self.run, trials)

    @functools.cached_property
    def shipped(self) -> list[Predicted]:
        """The passes of the model that `predict` and `export` give, in which seeds are averaged."""
        if self.ensemble or len(self.trials) == 1:
            return self.passes
        named = [fold for fold in self.folds if fold.trial == self.request.trial]
        return mean_by_fold(named or self.folds, self.config_of)

    def read(self, folds: Sequence[FoldResult]) -> list[Predicted]:
        first = {fold.trial: fold for fold in reversed(folds)}
        return read_predicted(folds, {trial: scoring_of(self.config_of(trial), fold) for trial, fold in first.items()})

    def first_pass_of(self, fold: int) -> Predicted:
        return next(own.only(own.folds == fold) for own in self.passes if fold in own.folds)

    def source(self, trial: int | None = None) -> Source:
        """Load the data, which must be what the run was trained on."""
        number = trial or self.trials[0]
        return self.recorded.sources(number, self.config_of(number), _IF_MOVED)[0]

    @functools.cached_property
    def encoded_source(self) -> Source:
        """The data as the trainer would give it to a model, where a fit or `data.preprocess` got it as it was."""
        source = self.source()
        if not (self.config.fit or self.config.data.preprocess) or self.config.data.dataset:
            return source
        data = self.config.data.model_copy(update={"preprocess": None})
        return load_source(self.config.model_copy(update={"fit": None, "data": data}), self.recorded.loader)

    @property
    def noun(self) -> str:
        return "ensemble" if self.ensemble else "model" if self.config.fit else "network"

    @functools.cached_property
    def whole(self) -> Predicted:
        return joined(self.passes)

    @functools.cached_property
    def rows(self) -> np.ndarray:
        return np.unique(self.whole.rows)

    @functools.cached_property
    def groups(self) -> np.ndarray | None:
        """Of `rows`. The first release did not save them with the predictions."""
        if (stored := groups_of(self.run, self.whole)) is not None:
            return stored
        found = self.source().description.groups if self.config.data.groups or self.config.sequences else None
        return None if found is None else found[self.rows]

    @functools.cached_property
    def resampler(self) -> Resampler:
        width = 1 if self.whole.scored is None or self.whole.scored.is_binary else self.whole.scored.width
        slowness = 1 if all(takes_draws(metric) for metric, _ in self.scoring.metrics) else 10
        return Resampler(self.rows, self.groups, size_of(self.whole) * min(width, MANY_CLASSES) * slowness)

    @functools.cached_property
    def scoring_of_others(self) -> Scoring:
        """For another tool's predictions. A classifier's are probabilities, which the user's metrics may not expect."""
        if self.scoring.targets.task == "regression":
            return self.scoring
        model = self.config.model.model_copy(update={"returns": "probabilities"})
        metrics = [pair for pair in self.scoring.metrics if takes_scored_rows(self.scoring, *pair)]
        return Scoring(self.config.model_copy(update={"model": model}), self.scoring.targets, metrics)

    def scoring_of(self, names: Sequence[str], scoring: Scoring | None = None) -> Scoring:
        """Keep only the metrics that give these values."""
        scoring = scoring or self.scoring
        kept = [pair for pair in scoring.metrics if any(f"{name}/".startswith(f"{pair[0].title}/") for name in names)]
        return replace(scoring, metrics=kept)

    def scorer(self, predicted: Predicted, name: str | None = None, scoring: Scoring | None = None) -> Scorer:
        """Score every metric, or only the one that gives the value `name`."""
        scoring = self.scoring_of([name], scoring) if name else scoring or self.scoring
        if self.scoring.targets.has_events:  # each fold's risks have a zero of their own
            return scorer_within_folds(predicted, scoring)
        return scorer_of(predicted, scoring)

    def value(self, passes: Sequence[Predicted], name: str, scoring: Scoring | None = None) -> float:
        return values_of(passes, [self.scorer(own, name, scoring) for own in passes]).get(name, np.nan)

    def by_fold(self, passes: Sequence[Predicted], name: str, scoring: Scoring | None = None) -> dict[int, float]:
        """Return each fold's value, as the mean over the seeds."""
        return {
            fold: self.value([own.only(own.folds == fold) for own in passes if fold in own.folds], name, scoring)
            for fold in np.unique(self.whole.folds).tolist()
        }

    def higher_is_better(self, name: str) -> bool | None:
        config = self.config.model_copy(update={"metrics": [metric for metric, _ in self.scoring.metrics]})
        return config.higher_is_better(name)

    def column_names(self, scored: ScoredRows) -> list[str]:
        """Name each class, label or target."""
        names = self.scoring.targets.classes or self.config.data.target_names
        if scored.task != "classification" and len(names) != scored.width:
            names = ()
        return [str(names[at]) if at < len(names) else f"output {at}" for at in range(scored.width)]

    def _trial(self) -> int:
        if self.request.trial is not None:
            return chosen_trial(self.run, self.request.trial)
        leaders = [own.trials[0] for own in self.summary.ranking] or [own.trial for own in self.summary.trials]
        return (leaders or [1])[0]

    def _with_metrics(self, scoring: Scoring, wanted: str | None) -> Scoring:
        """Take the run's own metrics, and the usual ones for its task."""
        scored, standard = self.whole.scored, []
        if scored is not None:
            standard = _STANDARD["binary" if scored.is_binary else scored.task].split()
            if scored.width > MANY_CLASSES:
                standard = [name for name in standard if name not in RANKING_METRICS]
            if scored.is_binary and not scoring.knows_positive:
                if wanted in ONE_CLASS_METRICS:
                    raise InputError(f"{wanted} scores one class, and the labels do not say which. {_NAME_IT}")
                standard = [name for name in standard if name not in ONE_CLASS_METRICS]
                self.notes.append(
                    f"The labels do not say which class is positive, so each has its own metrics. {_NAME_IT}"
                )
            if wanted and wanted in Metric.built_in and wanted not in standard:
                standard.append(wanted)
        own = list(self.config.metrics or [])
        own += [Metric(name=name) for name in standard if name not in {metric.title for metric in own}]
        check_metrics(self.config.model_copy(update={"metrics": own}), scoring.targets)
        functions, left_out = [], []
        for at, metric in enumerate(own):
            try:
                function = self.recorded.loader.function(metric, f"metrics.{at}")
                functions.append((metric, as_metric(function, metric.name, f"metrics.{at}")))
            except InputError as error:
                left_out.append(f"{metric.title} is left out. {error}")
        if not functions:
            message = "The run has no metric, and its outputs are not those of a classifier or a regression."
            raise InputError(" ".join([message, *left_out]))
        self.notes += left_out
        return replace(scoring, metrics=functions)

    def _main_metrics(self, wanted: str | None) -> tuple[str, str]:
        """Return the metric that is reported first, and the one that ranked the trials or is most like it."""
        names = list(values_of(self.passes[:1], [self.scorer(self.passes[0])]))
        if not names:
            raise InputError("No metric can be computed from the run's saved outputs.")
        if wanted is not None and wanted not in names:
            raise InputError(f'There is no metric "{wanted}" to assess. {suggest(wanted, names)}')
        loss = self.scoring.targets.default_loss if self.config.fit else self.config.loss and self.config.loss.name
        twin = _LIKE_THE_LOSS.get(loss or "")
        likeliest = [name for name in (self.config.evaluation.rank_by or "", twin or "") if name in names]
        ranking = [*likeliest, *names][0]
        return wanted or ranking, ranking

"""Results as tables of text, which the terminal and the report both show."""

from collections.abc import Iterator
from typing import NamedTuple

from parallel_trainer.config.keys import format_settings
from parallel_trainer.interface.events import format_figure
from parallel_trainer.interface.results import Figures, FoldResult, RunResult, TrialResult


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def fold_table(result: RunResult, trial: TrialResult) -> Table:
    """Return a row for each of a trial's folds, and one for their mean and spread."""
    folds = [fold for fold in result.folds if fold.trial == trial.trial]
    names, test_names = (list(trial.mean), list(dict.fromkeys(name for f in folds for name in f.test_metrics or {})))

    def row(fold: FoldResult) -> list[str]:
        if fold.status != "finished":
            return [fold.label, fold.status, *[""] * len(names + test_names), ""]
        epoch = f"{fold.reported_epoch} of {fold.epochs}" if fold.reported_epoch != fold.epochs else str(fold.epochs)
        figures = [*_cells(names, fold.metrics), *_cells(test_names, fold.test_metrics)]
        return [fold.label, epoch, *figures, (fold.fingerprint or "")[:12]]

    rows = list(map(row, folds))
    if len(folds) > 1:
        means = [*_cells(names, trial.mean, trial.std), *_cells(test_names, trial.test_mean, trial.test_std)]
        rows.append(["mean", "", *means, ""])
    title = f"Trial {trial.trial}: {format_settings(trial.settings)}" if trial.settings else ""
    return Table(title, ["fold", "epoch", *names, *(f"test {name}" for name in test_names), "fingerprint"], rows)


def ranking_table(result: RunResult) -> Table:
    seeds = any(len(candidate.trials) > 1 for candidate in result.ranking)
    rows = [
        [
            str(candidate.rank or "none"),
            ", ".join(map(str, candidate.trials)),
            format_settings(candidate.settings),
            format_figure(candidate.mean, candidate.std),
            *[format_figure(candidate.seed_std)] * seeds,
        ]
        for candidate in result.ranking
    ]
    metric = f"{result.ranking[0].metric} ± over folds"
    return Table("Ranking", ["rank", "trials", "settings", metric, *["± over seeds"] * seeds], rows)


def remarks(result: RunResult) -> Iterator[str]:
    """Yield what a reader must know beside the tables."""
    yield from (f"Warning: {warning}" for warning in result.warnings)
    folds = result.folds + result.nested_folds
    if failed := [f"trial {fold.trial} fold {fold.label}" for fold in folds if fold.status == "failed"]:
        yield f"Failed: {', '.join(failed)}. A trial with a failed fold has no mean and no rank."
    if any(fold.optimistic and fold.metrics for fold in result.folds):
        yield "These scores are optimistic: the held-out fold chose the epoch. Set split.inner to cure that."
    if result.nested:
        score = format_figure(result.nested.mean, result.nested.std)
        yield f"Nested cross-validation gives the search an unbiased {result.nested.metric} of {score}."
    elif len(result.ranking) > 1:
        yield "The winner's score is optimistic, since these folds chose it. split.nested gives an unbiased one."


def _cells(names: list[str], figures: Figures | None, spreads: Figures | None = None) -> list[str]:
    return [format_figure(figures.get(name), (spreads or {}).get(name)) if figures else "" for name in names]

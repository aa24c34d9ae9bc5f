"""Which of a run's trials `--trial` means."""

from collections.abc import Mapping
from typing import Any

from parallel_trainer.config.keys import format_settings
from parallel_trainer.errors import InputError
from parallel_trainer.interface.requests import TrialChoice, pick_trial
from parallel_trainer.storage.decisions import read_decisions
from parallel_trainer.storage.folder import RunFolder
from parallel_trainer.storage.summary import seed_groups, summarise_folder


def chosen_trial(run: RunFolder, trial: TrialChoice) -> int:
    """Of several seeds that win together, "best" is the first."""
    if trial != "best":
        return pick_trial(trial, len(run.trial_numbers))
    decisions = read_decisions(run)
    if decisions is None and len(run.trial_numbers) == 1 and "search.method" not in run.record["identity"]:
        return 1
    summary = summarise_folder(run)
    folds = {fold.fold for fold in summary.folds if fold.fold != "all"}
    ended = [fold for fold in summary.folds if fold.fold != "all" and fold.status != "unfinished"]
    if not (decisions.complete if decisions else folds and len(ended) == len(folds) * len(run.trial_numbers)):
        raise InputError(
            f"The sweep in {run.path} is not finished, so none is the best yet. Finish it, or give --trial a number."
        )
    if not summary.ranking:
        return 1
    if summary.ranking[0].rank is None:
        raise InputError(f"No trial of {run.path} has a score, so none is the best. Give --trial a number.")
    return summary.ranking[0].trials[0]


def pooled_with(run: RunFolder, trial: int) -> list[int]:
    """Return the trials that are ranked as one with this one."""
    decisions = read_decisions(run)
    searched = [entry.trials for search in decisions.searches for entry in search.entries] if decisions else []
    return next(group for group in [*searched, *seed_groups(run, run.trial_numbers)] if trial in group)


def best_trial_note(trial: int, settings: Mapping[str, Any]) -> str:
    return f"The best trial is {trial}{f': {format_settings(settings)}' if settings else '.'}"

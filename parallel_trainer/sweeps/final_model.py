"""How long fold `all` trains where scores choose the epoch: as long as the other folds found best."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from parallel_trainer.data.folds import ALL, FoldId
from parallel_trainer.execution.plan import Job
from parallel_trainer.support.errors import TrainingError
from parallel_trainer.support.text import counted, listing
from parallel_trainer.sweeps.scheduling import Scheduler


def choose_final_epochs(scheduler: Scheduler, jobs: Sequence[Job]) -> None:
    """Give the plan the median of their best epochs. They are trained first, if they are not finished."""
    experiment = scheduler.plan.experiment
    finals = [job for job in jobs if job.fold == ALL and experiment.folds_choose_length(job.trial)]
    numbers = range(1, experiment.splits.count + 1)
    # A final model of an earlier release has chosen its own epoch.
    folds = {
        job.trial: [Job(job.trial, FoldId(n)) for n in numbers]
        for job in finals
        if not scheduler.plan.stored(job).best_epoch
    }
    failures = []
    if waiting := scheduler.waiting([job for own in folds.values() for job in own]):
        scheduler.begin()
        scheduler.reporter.say(
            f"The folds choose how long fold all trains, so {counted(waiting, 'fold')} must come first."
        )
        failures = [outcome.result for outcome in scheduler.advance(waiting).values() if outcome.result.error]
    if failures:
        raise TrainingError(f"Fold {failures[0].label} failed, so fold all has no length.\n{failures[0].error}")
    lengths = {}
    for trial, own in folds.items():
        best = [result.best_epoch or result.epochs for result in map(scheduler.plan.stored, own)]
        lengths[trial], whose = statistics.median_high(best), f" of trial {trial}" if len(experiment.trials) > 1 else ""
        scheduler.reporter.say(
            f"Fold all{whose} trains on every row for {counted(lengths[trial], 'epoch')}: the median of the folds' "
            f"best epochs ({listing(best)})."
        )
    scheduler.plan = replace(scheduler.plan, final_epochs=lengths)

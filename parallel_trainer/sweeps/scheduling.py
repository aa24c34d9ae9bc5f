"""Takes a command's folds to their end, or to a rung: as they are, from another run, or by training them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from parallel_trainer.config.trials import Points
from parallel_trainer.data.folds import ALL, FoldId, pick_fold
from parallel_trainer.execution.bags import with_bags
from parallel_trainer.execution.plan import Executor, Job, Outcome, Plan
from parallel_trainer.experiment.experiment import Experiment, Warn, check_fold
from parallel_trainer.experiment.opening import continue_run, extend_run
from parallel_trainer.interface.events import Notice, Paused, Planned
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.storage.files.atomic import storing
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from parallel_trainer.storage.fold.copies import discard_copy
from parallel_trainer.storage.fold.folder import (
    KEPT_FIX,
    FoldFolder,
    FoldHeld,
    damaged_files,
    mark_as_of,
    refuse_foreign,
)
from parallel_trainer.storage.run.transformers import forget_transformers
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.locks import LEASE_SECONDS, has_flock, shared_lock
from parallel_trainer.support.text import counted, listing
from parallel_trainer.sweeps.reporter import Reporter
from parallel_trainer.sweeps.reuse import Sources
from parallel_trainer.training.fold.fold import Fold


def jobs_of(request: TrainRequest, experiment: Experiment, trials: Iterable[int]) -> list[Job]:
    splits = experiment.splits
    labels = range(1, splits.count + 1) if request.folds is None else request.folds
    chosen = {pick_fold(label, splits.count) for label in labels}
    folds = sorted(
        fold for fold in splits.folds if not fold.member and (FoldId(fold.number) if request.sweep else fold) in chosen
    )
    return [Job(trial, fold) for trial in trials for fold in folds]


def check_trials(request: TrainRequest, experiment: Experiment, trials: Iterable[int], warn: Warn) -> list[str]:
    """Refuse trials whose folds cannot be trained, and return what there is to say about the others."""
    for job in (Job(n, own) for n, fold in jobs_of(request, experiment, trials) for own in experiment.members(n, fold)):
        is_final = job.fold == ALL and experiment.folds_choose_length(job.trial)
        fold = experiment.bare_fold(*job, last_epoch=1 if is_final else None)
        check_fold(fold)
        if request.searches:
            _check_can_be_ranked(fold, prunes=experiment.checked.sweep.pruning is not None)
        if warning := experiment.check_warm_start(fold):
            warn(warning)
    return [note for number in trials for note in experiment.notes(number)]


def _check_can_be_ranked(fold: Fold, *, prunes: bool) -> None:
    """Halving and TPE decide by the scores between epochs."""
    config, targets = fold.config, fold.trial.source.description.targets
    if (prunes or len(fold.rows.inner)) and config.evaluation.every > config.train.epochs:
        raise InputError(
            "evaluation.every is above train.epochs, so no score could steer the search. Lower it.", "evaluation.every"
        )
    name = config.evaluation.rank_by or "loss"
    rows = fold.rows.inner if len(fold.rows.inner) else fold.rows.held_out
    is_of_classes = any(
        metric.title == name and metric.is_built_in and not metric.is_per_row for metric in config.metrics or []
    )
    if prunes and is_of_classes and targets.strata is not None and len(np.unique(targets.strata[rows])) < 2:
        raise InputError(
            f"Fold {fold.id} is scored on rows of one class, where {name} cannot rank trials at a rung. Set "
            "evaluation.rank_by to a mean over rows, such as loss or accuracy.",
            "evaluation.rank_by",
        )


class Scheduler(ExitStack):
    """From its first piece of work until it is closed, the run shows as running."""

    def __init__(
        self, request: TrainRequest, plan: Plan, executor: Executor, platform: dict[str, str], reporter: Reporter
    ) -> None:
        super().__init__()
        self.plan, self.reporter = plan, reporter
        self._request, self._executor, self._platform = request, executor, platform
        self._sources: Sources | None = None
        self._has_reused = False
        self.callback(forget_transformers, plan.folder)

    def add_trials(self, points: Points, trials: Iterable[int], after: str = "") -> None:
        known = self.plan.experiment
        experiment = extend_run(self.plan.folder, known, points, trials, self.reporter.warn, after)
        self.plan = replace(self.plan, experiment=experiment)
        new = sorted(experiment.trials.keys() - known.trials.keys())
        for note in check_trials(self._request, experiment, new, self.reporter.warn):
            self.reporter.say(note)

    def waiting(self, jobs: Sequence[Job], rung: int | None = None) -> list[Job]:
        """Return the jobs that are not finished, nor as far as `rung`."""
        waiting = [job for job in jobs if self._is_to_do(job, rung)]
        for job in waiting:
            self.plan.refuse_fewer_epochs(job)
        return waiting

    def begin(self) -> Sources:
        """Make the run ready to be trained, or refuse it."""
        if self._sources is None:
            folder, experiment = self.plan.folder, self.plan.experiment
            continue_run(folder, experiment, self._platform, accept_platform=self._request.accept_platform)
            self.reporter.keep_log(folder)
            with storing(folder.in_use_file):
                self.enter_context(shared_lock(folder.in_use_file))
            if not has_flock(folder.lock_file):
                text = (
                    f"This file system has no flock. A fold whose process has died is free after {LEASE_SECONDS:g} s."
                )
                self.reporter.say(text)
            self._sources = Sources(self._request, experiment, folder, self._platform)
        return self._sources

    def advance(self, jobs: Sequence[Job], rung: int | None = None) -> dict[Job, Outcome]:
        """Work on jobs that are `waiting`. One that needed no more than a copy has no outcome."""
        plan = replace(self.plan, rung=rung)
        trained = [
            own for job in jobs for own in (self.waiting(plan.members(job), rung) if plan.is_bag(job) else [job])
        ]
        outcomes = self._reuse(trained, self.begin())
        left = [job for job in trained if job not in outcomes and not self._is_at(job, rung)]
        outcomes |= self._run(left, plan, [job for job in jobs if plan.is_bag(job)])
        return {job: outcome for job, outcome in outcomes.items() if not job.fold.member}

    def _is_at(self, job: Job, rung: int | None) -> bool:
        return rung is not None and replace(self.plan, rung=rung).is_at_rung(job, self.plan.folder.fold(*job).history())

    def _is_to_do(self, job: Job, rung: int | None) -> bool:
        plan = self.plan
        refuse_foreign(plan.folder.fold(*job), plan.folder.record["experiment"])
        if self._is_at(job, rung):
            return plan.copied_result(job) is not None
        if not (damaged := damaged_files(plan.result_folder(job))):
            members = plan.members(job) if plan.is_bag(job) else []
            return plan.stored(job).status != "finished" or any(self._is_to_do(own, None) for own in members)
        is_repaired = plan.needs_training(job)
        fix = "Making that again." if is_repaired else "Without its checkpoint, only training anew would repair that."
        fix = KEPT_FIX if plan.result_folder(job).is_kept else fix
        self.reporter.emit(Notice(f"Missing or damaged: {listing(damaged)}. {fix}", warning=True, passing=True))
        return is_repaired

    def _reuse(self, jobs: Sequence[Job], sources: Sources) -> dict[Job, Outcome]:
        """Copy what other runs have of these jobs, and score the finished ones. Returns their outcomes."""
        self._copy(jobs, sources)
        finished = [job for job in jobs if self.plan.copied_result(job)]
        outcomes = self._run(finished, self.plan)
        differing = [job for job, outcome in outcomes.items() if outcome.result.status == "unfinished"]
        origins = {job: self.plan.folder.fold(*job).reused_from for job in jobs} if differing else {}
        for run in sorted({str(origins[job]) for job in differing}):
            text = (
                f"The models of {run} do not give their recorded results here, though the config, data and code are "
                "the same. Something else has changed, such as a file that a library reads. Training its folds again."
            )
            self.reporter.emit(Notice(text, warning=True, passing=True))
            sources.rejected.add(run)
            # Those that differ go last, so that after a crash the difference is found again.
            for job in sorted((job for job in jobs if origins[job] == run), key=differing.__contains__):
                with (folder := self.plan.folder.fold(*job)).locked(lambda held: None):
                    discard_copy(folder)
                outcomes.pop(job, None)
        return outcomes

    def _copy(self, jobs: Sequence[Job], sources: Sources) -> None:
        copied: dict[Path, list[tuple[int, bool]]] = {}  # each fold's trial, and whether it is finished
        for job in (job for job in jobs if not self.plan.last_epoch(job)):  # whose length is in no key
            if not _has_begun(folder := self.plan.folder.fold(*job)) and (copy := sources.copy_of(*job)):
                with suppress(FoldHeld, FileNotFoundError), folder.locked():  # the other run may just have been deleted
                    if not _has_begun(folder):
                        mark_as_of(folder, self.plan.folder.record["experiment"])
                        copy.write(folder)
                        copied.setdefault(copy.run, []).append((job.trial, copy.result is not None))
        for run, folds in copied.items():
            finished, trials = sum(is_finished for _, is_finished in folds), sorted({trial for trial, _ in folds})
            noun = "member" if any(job.fold.member for job in jobs) else "fold"
            counts = {f"finished {noun}": finished, "checkpoint": len(folds) - finished}
            what = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
            whose = f", for {'trials' if len(trials) > 1 else 'trial'} {listing(trials)}"
            whose = whose if len(self.plan.trials) > 1 else ""
            self.reporter.say(f"Reusing {what} from {run}{whose}. --fresh would train them again.")
            self._has_reused = True
        if not self._has_reused:
            for place in self._request.reuse:
                self.reporter.say(f"Nothing is reused from {place}: {sources.why_nothing_from(place)}.")

    def _run(self, jobs: list[Job], plan: Plan, bags: Sequence[Job] = ()) -> dict[Job, Outcome]:
        outcomes: dict[Job, Outcome] = {}
        if jobs:
            self.reporter.emit(
                Planned(len(jobs), len(plan.trials) > 1, plan.trials[1].config.evaluation.rank_by or "loss")
            )
        for job, outcome in with_bags(plan, bags, set(jobs), self._outcomes(jobs, plan) if jobs else ()):
            outcomes[job] = outcome
            if outcome.bad_input and (not self._request.sweep or self._refuses_all(outcomes)):
                raise InputError(outcome.result.error or "")
            is_paused = outcome.result.status == "unfinished" or job.fold.member
            event = plan.event(job, outcome.result.epochs, result=outcome.result)
            self.reporter.emit(Paused(job.trial, str(job.fold)) if is_paused else event)
        return outcomes

    def _refuses_all(self, outcomes: dict[Job, Outcome]) -> bool:
        trials = self.plan.trials if self._request.trial is None else {job.trial for job in outcomes}
        everything = len(trials) * len(jobs_of(self._request, self.plan.experiment, [1]))
        return sum(not job.fold.member for job in outcomes) >= everything and all(
            o.bad_input for o in outcomes.values()
        )

    def _outcomes(self, jobs: list[Job], plan: Plan) -> Iterator[tuple[Job, Outcome]]:
        """Folds that other commands hold come last, so that two sweeps share the work."""
        held = []
        for job, outcome in self._executor.train(plan, jobs):
            if outcome.held and (self._request.sweep or len(jobs) > 1):
                held.append(job)
            else:
                yield job, outcome
        if held:
            yield from self._executor.train(replace(plan, waits=True), sorted(held))


def _has_begun(folder: FoldFolder) -> bool:
    return (folder.result() or {}).get("status") == "finished" or Checkpoints(folder.path).exist()

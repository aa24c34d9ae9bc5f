"""A sweep whose scores decide what is trained: waves of trials, each thinned out at its rungs.

    wave 1 ── train to rung ── rank ── train the best to the next rung ── … ── to the end ──▶ TPE ──▶ wave 2 …

Every decision waits for all the scores that it concerns, so none depends on which fold ended first. A command always
starts from the first wave, and finds there is nothing to train until it comes to where the last one stopped.

With nested folds, each outer fold has a search of its own beside the one over all folds. They go in step, so that
they share the workers.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import xxhash

from parallel_trainer.config.trials import MAX_TRIALS, Points, Pruning, Search
from parallel_trainer.execution.plan import Job, Plan
from parallel_trainer.interface.events import format_metric, name_fold
from parallel_trainer.interface.results import HistoryLine
from parallel_trainer.storage.fold.folder import lacks_history
from parallel_trainer.storage.results.decisions import Decisions, Entry, SearchRecord, searched_trials
from parallel_trainer.storage.results.folds import folder_of, latest_score, logged_name, pruned_result, up_to
from parallel_trainer.storage.results.pooling import mean_of, mean_over_folds
from parallel_trainer.storage.results.summary import seed_groups
from parallel_trainer.support.errors import InputError, MachineError
from parallel_trainer.support.text import counted
from parallel_trainer.sweeps import tpe
from parallel_trainer.sweeps.scheduling import Scheduler
from parallel_trainer.sweeps.trials import recorded_points

Live = list[tuple[SearchRecord, list[Entry]]]
"""For each search, the entries of this wave that are still training."""


class AdaptiveSweep:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._folder = scheduler, scheduler.plan.folder
        self._sweep = self._plan.experiment.checked.sweep
        config, count = self._plan.trials[1].config, self._plan.experiment.splits.count
        self._metric = config.evaluation.rank_by or "loss"
        self._sign = -1 if config.higher_is_better(self._metric) else 1
        self._searches = [SearchRecord(None, count)]
        if config.split.nested:
            self._searches += [SearchRecord(outer, config.split.nested) for outer in range(1, count + 1)]
        self._decisions = Decisions(self._searches, self._sweep.count)
        self._has_trained = False

    @property
    def _plan(self) -> Plan:
        """Each wave adds to its trials."""
        return self._scheduler.plan

    def run(self) -> Decisions:
        if (most := searched_trials(self._folder)) > self._sweep.count:
            text = (
                f"These are the first {self._sweep.count} trials. The run's own summary stays that of all its {most}."
            )
            self._scheduler.reporter.say(text)
        if (search := self._sweep.tpe) is None:
            self._train_wave([list(self._plan.trials)] * len(self._searches))
        elif self._sweep.count * len(self._searches) > MAX_TRIALS:
            message = f"With a search in each outer fold, this is more than {MAX_TRIALS:,} trials. Lower search.trials."
            raise InputError(message, "search.trials")
        else:
            for first in range(0, search.trials, search.wave):
                self._train_wave(self._propose(search, range(first, min(first + search.wave, search.trials))))
        for own in self._searches:
            own.winner = next((entry.trials for entry in self._ranked(own.entries) if not entry.pruned_at), [])
        self._advance([Job(*place) for place in self._decisions.refits])
        self._decisions.complete = True
        if self._folder.is_writable:
            self._decisions.write(self._folder)
        return self._decisions

    def _propose(self, search: Search, draws: range) -> list[list[int]]:
        """Add a wave's trials to the run, and return each search's. Proposals that the run has recorded stand."""
        by_search = [
            [n for draw in draws for n in self._trials_of(search, at, draw)] for at in range(len(self._searches))
        ]
        numbers = sorted({number for own in by_search for number in own})
        told = [self._told(search, at, draws.start) for at in range(len(self._searches))]
        after = xxhash.xxh3_64_hexdigest(json.dumps(told).encode())
        points = recorded_points(self._folder)[: numbers[-1]]
        if any(
            entry.get("after", after) != after for entry in self._folder.record["trials"][numbers[0] - 1 : numbers[-1]]
        ):
            self._scheduler.reporter.warn(
                "Some trials were proposed from other scores than the run has now, as when a fold failed that has "
                "since finished. They stand, so a search with --fresh may try others."
            )
        if len(points) < numbers[-1]:
            self._scheduler.begin()
            points += self._wave_points(search, told, draws)[len(points) - numbers[0] + 1 :]
            self._scheduler.reporter.say(
                f"Wave {draws.start // search.wave + 1}: trials {numbers[0]} to {numbers[-1]}."
            )
        self._scheduler.add_trials(points, numbers, after)
        return by_search

    def _wave_points(self, search: Search, told: list[list[tpe.Told]], draws: range) -> Points:
        if not draws.start:
            return self._sweep.crossed([search.draw(index) for index in draws])
        by_search = [tpe.propose(search, own, draws.start, len(draws)) for own in told]
        return self._sweep.crossed([draw for together in zip(*by_search, strict=True) for draw in together])

    def _trials_of(self, search: Search, at: int, draw: int) -> range:
        """All searches share the first wave, and then take turns. So more draws never renumber a trial."""
        slot = draw if draw < search.wave else search.wave + (draw - search.wave) * len(self._searches) + at
        return range(slot * self._sweep.grid_size + 1, (slot + 1) * self._sweep.grid_size + 1)

    def _told(self, search: Search, at: int, draws: int) -> list[tpe.Told]:
        """A draw counts by its best point of the grid. One that failed is left out."""
        entries, told = {trial: entry for entry in self._searches[at].entries for trial in entry.trials}, []
        for trials in (self._trials_of(search, at, draw) for draw in range(draws)):
            if ranked := self._ranked([entries[trial] for trial in trials]):
                best = max(ranked, key=lambda entry: entry.pruned_at or float("inf"))
                draw = {key: self._folder.settings(trials[0])[key] for key in sorted(search.space)}
                told.append(tpe.Told(draw, self._sign * (best.score or 0), best.pruned_at))
        return told

    def _train_wave(self, by_search: list[list[int]]) -> None:
        live: Live = []
        for search, trials in zip(self._searches, by_search, strict=True):
            live.append((search, list(map(Entry, seed_groups(self._folder, trials)))))
            search.entries += live[-1][1]
        if pruning := self._sweep.pruning:
            configs = [self._plan.trials[trial].config for trials in by_search for trial in trials]
            for rung in pruning.rungs(max(config.train.epochs for config in configs), configs[0].evaluation.every):
                live = self._pass_rung(pruning, live, rung) if any(len(own) > 1 for _, own in live) else live
        self._advance(_jobs(live))
        for search, entries in live:
            for entry in entries:
                entry.score = self._final_score(_jobs([(search, [entry])]))

    def _final_score(self, jobs: list[Job]) -> float | None:
        """Where rows are set aside for a search, they alone steer it. A nested search has folds of its own."""
        results, split = list(map(self._plan.stored, jobs)), self._plan.trials[jobs[0].trial].config.split
        if split.nested or not split.inner:
            return mean_over_folds(self._folder, results, self._metric)
        histories = {job: folder_of(own).history() for job, own in zip(jobs, results, strict=True) if own.weights}
        return mean_of([self._score(job, histories) for job in jobs])

    def _pass_rung(self, pruning: Pruning, live: Live, rung: int) -> Live:
        histories = self._histories_at(_jobs([(search, own) for search, own in live if len(own) > 1]), rung)
        if all(self._has_ended_by(job, rung) for job in histories) and self._plan.trials[1].config.fit:
            return live  # only now is it known how long a fit is
        passed: Live = []
        for search, entries in live:
            if len(entries) > 1:
                for entry in entries:
                    entry.score = mean_of([self._score_at_rung(job, histories) for job in _jobs([(search, [entry])])])
                kept = self._ranked(entries)[: pruning.survivors(len(entries))]
                self._say_rung(search, rung, kept, len(entries))
                for entry in entries:
                    if entry not in kept:
                        self._drop(search, entry, rung)
                entries = [entry for entry in entries if entry in kept]
            passed.append((search, entries))
        return passed

    def _histories_at(self, jobs: list[Job], rung: int) -> dict[Job, Sequence[HistoryLine]]:
        """Train jobs to a rung, and return their lines up to it. A fold that fails on the way has none."""
        histories: dict[Job, Sequence[HistoryLine]] = {}
        while jobs:  # another command may just have taken a history back to its checkpoint
            failed = self._advance(jobs, rung)
            for job in jobs:
                folder = self._folder.fold(*job)
                if lines := up_to(history := folder.history(), rung):
                    histories[job] = lines
                elif (result := self._plan.stored(job)).status == "finished":
                    if lacks_history(folder, result.epochs):
                        raise InputError(
                            f"{folder.history_file} is cut short. Delete that fold's folder, to train it anew."
                        )
                    histories[job] = history
            jobs = [job for job in jobs if job not in histories and job not in failed]
        return histories

    def _score(self, job: Job, histories: Mapping[Job, Sequence[HistoryLine]]) -> float | None:
        of_best_epoch = self._plan.trials[job.trial].config.evaluation.report == "best"
        return latest_score(histories.get(job, ()), self._metric, of_best_epoch=of_best_epoch)

    def _score_at_rung(self, job: Job, histories: Mapping[Job, Sequence[HistoryLine]]) -> float | None:
        if not (self._plan.trials[job.trial].config.fit and (lines := histories.get(job))):
            return self._score(job, histories)
        return latest_score(lines, logged_name(lines[-1], self._metric) or "", of_best_epoch=False)

    def _drop(self, search: SearchRecord, entry: Entry, rung: int) -> None:
        """An entry that was complete by this rung is not pruned: it has its result."""
        jobs = _jobs([(search, [entry])])
        stored = [self._plan.stored(job) for job in jobs]
        if all(self._has_ended_by(job, rung) for job in jobs):
            entry.score = self._final_score(jobs)
            return
        entry.pruned_at = rung
        for job, own in zip(jobs, stored, strict=True):
            if self._has_trained and (result := pruned_result(self._folder, *job, rung, own)).status == "pruned":
                self._scheduler.reporter.emit(self._plan.event(job, result.epochs, result=result))

    def _has_ended_by(self, job: Job, rung: int) -> bool:
        """A fold that stops early at the very rung has not: a crash may have come before its result."""
        is_at_rung = replace(self._plan, rung=rung).is_at_rung(job, self._folder.fold(*job).history())
        return not is_at_rung and self._plan.stored(job).status == "finished"

    def _ranked(self, entries: list[Entry]) -> list[Entry]:
        """Return those that have a score, the best first. Of equals, the earlier trial wins."""
        scored = [entry for entry in entries if entry.score is not None]
        return sorted(scored, key=lambda entry: (self._sign * (entry.score or 0), entry.trials))

    def _advance(self, jobs: list[Job], rung: int | None = None) -> set[Job]:
        """Return the jobs that failed."""
        if not (waiting := self._scheduler.waiting(jobs, rung)):
            return set()
        self._scheduler.begin()
        self._decisions.write(self._folder)
        self._has_trained, outcomes = True, self._scheduler.advance(waiting, rung)
        for job, outcome in sorted(outcomes.items()):
            if outcome.by_machine:
                raise MachineError(
                    f"The search needs the score of {name_fold(*job, True)}, which another machine might give. "
                    f"Run the same command again once this is fixed:\n{outcome.result.error}"
                )
        return {job for job, outcome in outcomes.items() if outcome.result.status == "failed"}

    def _say_rung(self, search: SearchRecord, rung: int, kept: list[Entry], count: int) -> None:
        if self._has_trained and kept:
            inside = f" inside fold {search.outer}" if search.outer else ""
            self._scheduler.reporter.say(
                f"After epoch {rung}{inside}, {len(kept)} of {counted(count, 'setting')} go on. "
                f"Trial {kept[0].trials[0]} leads, with {self._metric} {format_metric(kept[0].score)}."
            )


def _jobs(live: Live) -> list[Job]:
    return [Job(*place) for search, entries in live for place in search.places(entries)]

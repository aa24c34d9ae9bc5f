"""A bagged fold: the mean of several members, each trained as a fold of its own, and stopped on its own inner rows.

Members have their own folders, and are all that is trained, stacked, resumed or reused. The bag's folder follows from
theirs, so whatever reads a run finds an ordinary fold there: its predictions, its history and its result.
"""

import functools
import hashlib
import itertools
import operator
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from parallel_trainer.data.row_hashes import Seen
from parallel_trainer.execution.plan import Job, Outcome, Plan
from parallel_trainer.interface.results import FoldResult, HistoryLine, MetricValues
from parallel_trainer.storage.files.arrays import read_arrays, write_arrays
from parallel_trainer.storage.files.atomic import write_bytes
from parallel_trainer.storage.files.tensors import Weights, read_seen, write_weights
from parallel_trainer.storage.fold.folder import mark_as_of
from parallel_trainer.storage.results.folds import blank_result, store_result
from parallel_trainer.storage.results.pooling import mean_of
from parallel_trainer.support.errors import StorageError, picklable_error
from parallel_trainer.training.loop.evaluate import Evaluation, MeanEvaluation, Scores
from parallel_trainer.training.types.shards import Subset


def with_bags(
    plan: Plan, jobs: Collection[Job], training: Collection[Job], ended: Iterable[tuple[Job, Outcome]]
) -> Iterator[tuple[Job, Outcome]]:
    """Pass on what has `ended`, and add each bag among `jobs` once none of its members is still `training`."""
    left = {job: {own for own in plan.members(job) if own in training} for job in jobs if plan.is_bag(job)}
    failures: dict[Job, Outcome] = {}
    yield from ((job, _combined(plan, job)) for job, members in left.items() if not members)
    for job, outcome in ended:
        yield job, outcome
        bag = Job(job.trial, job.fold.bag)
        if job in left.get(bag, ()):
            left[bag].remove(job)
            if outcome.result.status == "failed":
                failures.setdefault(bag, outcome)
            if not left[bag]:
                yield bag, _combined(plan, bag, failures.get(bag))


def bag_result(members: Sequence[FoldResult], scores: Scores) -> FoldResult:
    """Its epoch is the median of the members', and its fingerprint the SHA-256 of theirs, one to a line."""
    return replace(
        members[0],
        member=None,
        epochs=max(own.epochs for own in members),
        reported_epoch=statistics.median_high(own.reported_epoch or 0 for own in members),
        best_epoch=statistics.median_high(own.best_epoch or 0 for own in members) or None,
        stopped_early=all(own.stopped_early for own in members),
        fingerprint=_together(own.fingerprint for own in members),
        initial_fingerprint=_together(own.initial_fingerprint for own in members),
        metrics=scores.held_out.metrics if scores.held_out else None,
        test_metrics=(scores.test and scores.test.metrics) or None,
    )


def _combined(plan: Plan, job: Job, failure: Outcome | None = None) -> Outcome:
    folder, members = plan.folder.fold(*job), plan.members(job)
    with folder.locked(lambda held: None):
        if plan.folder.exists():
            mark_as_of(folder, plan.folder.record["experiment"])
        results = list(map(plan.stored, members))
        histories = [plan.folder.fold(*own).history() for own in members]
        reports_best = plan.trials[job.trial].config.evaluation.report == "best"
        folder.write_history(_history(histories, [own.status == "finished" for own in results], reports_best))
        if failure is None and any(own.status != "finished" for own in results):
            return Outcome(replace(blank_result(*job), epochs=min(len(own) and own[-1]["epoch"] for own in histories)))
        if failure is None:
            try:
                store_result(folder, _write_files(plan, job, results))
                return Outcome(plan.stored(job))
            except Exception as error:  # of a metric
                if plan.debug or isinstance(error, StorageError):
                    raise
                failure = Outcome.failed(job, str(picklable_error(error)))
        failure = failure._replace(result=replace(failure.result, member=None))
        if not failure.held:
            store_result(folder, failure.result)
        return failure


def _write_files(plan: Plan, job: Job, results: Sequence[FoldResult]) -> FoldResult:
    folder, members = plan.folder.fold(*job), [plan.folder.fold(*own) for own in plan.members(job)]
    fold, means = plan.experiment.bare_fold(*job), []
    folder.result_file.unlink(missing_ok=True)
    for subset, path in ((Subset.HELD_OUT, folder.predictions), (Subset.TEST, folder.test_predictions)):
        mean, arrays = MeanEvaluation(), None
        for member, result in zip(members, results, strict=True):
            if (member.path / path.name).exists():
                arrays = read_arrays(member.path / path.name)
                metrics = (result.metrics if subset == Subset.HELD_OUT else result.test_metrics) or {}
                mean.add(
                    fold, subset, Evaluation(arrays["rows"], arrays.get("outputs"), arrays.get("targets"), metrics)
                )
        means.append(scored := mean.evaluation())
        if arrays and scored:
            write_arrays(path, arrays | {"outputs": scored.outputs})
    seen = functools.reduce(operator.or_, (read_seen(member.weights) or Seen() for member in members))
    write_weights(folder.weights, Weights({}, seen=seen.as_text()))
    write_bytes(folder.preprocessing, members[0].preprocessing.read_bytes())  # for what the targets are
    return bag_result(results, Scores(*means))


def _history(
    histories: Sequence[list[HistoryLine]], have_ended: Sequence[bool], reports_best: bool
) -> list[HistoryLine]:
    """Return a line for each epoch that all members have passed, or ended before.

    Its `validation` is the mean of what the members would report if they ended there.
    """
    reached = [max((line["epoch"] for line in own), default=0) for own in histories]
    last = min((epoch for epoch, ended in zip(reached, have_ended, strict=True) if not ended), default=max(reached))
    lines: list[HistoryLine] = []
    for epoch in sorted({line["epoch"] for own in histories for line in own if line["epoch"] <= last}):
        so_far = [
            own if ended and epoch >= most else list(itertools.takewhile(lambda line: line["epoch"] <= epoch, own))  # noqa: B023
            for own, most, ended in zip(histories, reached, have_ended, strict=True)
        ]
        running = [own[-1] for own, most in zip(so_far, reached, strict=True) if most >= epoch]
        scored = [[line for line in own if line["validation"] and (line["best"] or not reports_best)] for own in so_far]
        is_scored = all(scored) and any(line["validation"] for line in running)
        lines.append(
            {
                **running[0],
                "epoch": epoch,
                "train": _means([line["train"] for line in running]),
                "validation": _means([own[-1]["validation"] or {} for own in scored]) if is_scored else None,
                "best": any(line["best"] for line in running),
                "fingerprint": _together(own[-1]["fingerprint"] for own in so_far),
            }
        )
    return lines


def _means(each: Sequence[MetricValues]) -> MetricValues:
    return {name: mean_of([own.get(name) for own in each]) for name in each[0]}


def _together(fingerprints: Iterable[str | None]) -> str:
    return hashlib.sha256("".join(f"{own}\n" for own in fingerprints).encode()).hexdigest()

"""`replay`: trains a run's finished folds again from its record, in a temporary folder, and compares."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from parallel_trainer.audit.diff import differing_keys, parting
from parallel_trainer.data.folds import ALL, FoldId, pick_fold
from parallel_trainer.execution.bags import with_bags
from parallel_trainer.execution.local import LocalExecutor, local_resources
from parallel_trainer.execution.plan import Executor, Job, Outcome, Plan
from parallel_trainer.experiment.reopen import RecordedRun
from parallel_trainer.interface.audit import Replay, ReplayedFold
from parallel_trainer.interface.events import Emit, Event, Message, Notice, Paused, Planned, name_fold
from parallel_trainer.interface.requests import GpuChoice, ModelRequest
from parallel_trainer.interface.results import FoldResult, RunResult
from parallel_trainer.storage.files.arrays import read_arrays
from parallel_trainer.storage.files.atomic import read_json
from parallel_trainer.storage.files.tensors import read_weights
from parallel_trainer.storage.fold.folder import FoldFolder
from parallel_trainer.storage.results.decisions import read_decisions
from parallel_trainer.storage.results.folds import common_epochs, folder_of, pruned_result, stored_results
from parallel_trainer.storage.results.summary import chosen_trial
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.provenance import changed_surroundings, is_portable
from parallel_trainer.storage.run.record import differences
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.types.fingerprint import fingerprint

_IF_MOVED = "If it has moved, give its place with --data PATH."


def replay_run(request: ModelRequest, threads: int | None, gpus: GpuChoice, expected: str | None, emit: Emit) -> Replay:
    """The run's folder is only read."""
    recorded = RecordedRun(request, emit, copies_only=True)
    run = recorded.folder
    resources = local_resources(gpus, is_portable(run.record["platform"]))
    stored, epochs = _finished_folds(run, request)
    searched = _searched_folds(run, request)
    pruned = {_job_of(result): result for result in searched if result.status == "pruned"}
    stored = {_job_of(r): folder_of(r) for r in searched if r.status == "finished"} if searched else stored
    jobs = list(stored)
    if platform := differences(run.record["platform"], resources.platform):
        emit(Notice(f"The platform is not the run's ({'; '.join(platform)}), so the bits may differ.", warning=True))
    if changes := recorded.changes():
        emit(Notice(changes, warning=True))
    trials = sorted({1, *(job.trial for job in [*jobs, *pruned])})
    experiment = recorded.experiment({trial: epochs.get(trial) for trial in trials}, _IF_MOVED)
    unwarned = {job: iter(stored.get(job, run.fold(*job)).history()) for job in [*jobs, *pruned]}

    def follow(message: Message) -> None:
        """Warn of a difference at once: the rest of a long replay may not be worth the wait."""
        emit(message)
        if isinstance(message, Event) and message.history:
            job = Job(message.trial, FoldId.parse(message.label))
            if job not in unwarned:  # a member
                unwarned[job] = iter(run.fold(*job).history())
            if differing_keys(next(unwarned[job], {}), message.history):
                unwarned[job] = iter(())
                name = name_fold(*job, len(run.trial_numbers) > 1)
                emit(Notice(f"Epoch {message.epoch} of {name} is not the recorded one.", warning=True))

    executor = LocalExecutor(resources, threads, follow)
    with tempfile.TemporaryDirectory("-replay") as scratch, closing(executor):
        plan = Plan(experiment, RunFolder(Path(scratch)), final_epochs=_final_epochs(run, stored))
        results: dict[Job, FoldResult] = {}
        paused = dict(_replay_pruned(run, plan, executor, pruned, emit))
        for job, outcome in _trained(plan, executor, jobs, emit):
            results[job] = outcome.result
            emit(plan.event(job, outcome.result.epochs, result=outcome.result))
        folds = [_compare(job, stored[job], plan.folder.fold(*job), results[job]) for job in jobs]
        for job, fold in zip(jobs, folds, strict=True):
            for own in plan.members(job) if plan.is_bag(job) else ():
                changed = _changed_files(run.fold(*own), plan.folder.fold(*own))
                fold.differences.extend(f"member {own.fold.member}: {name}" for name in changed)
    outer, nested = ([results[job] for job in jobs if bool(job.fold.nested) == kind] for kind in (False, True))
    whole = RunResult(run.path, outer, [], nested_folds=nested)
    for job in _misstated(run, results, whole.fingerprint):
        folds[jobs.index(job)].differences.append("summary.json: fingerprint")
    if searched:
        finished = dict(zip(jobs, folds, strict=True))
        folds = [(paused if result.status == "pruned" else finished)[_job_of(result)] for result in searched]
        prints = [replace(result, fingerprint=fold.fingerprint) for result, fold in zip(searched, folds, strict=True)]
        whole = RunResult(run.path, prints, [])
    if is_portable(run.record["platform"]) and any(fold.differences for fold in folds):
        platform += changed_surroundings(run.record)
    return Replay(run.path, whole.fingerprint, folds, platform, expected)


def _trained(plan: Plan, executor: Executor, jobs: list[Job], emit: Emit) -> Iterator[tuple[Job, Outcome]]:
    members = [own for job in jobs for own in plan.members(job)]
    emit(Planned(len(members), len(plan.experiment.checked.points) > 1))
    for job, outcome in with_bags(plan, jobs, set(members), executor.train(plan, members)):
        if job.fold.member:
            emit(Paused(job.trial, str(job.fold)))
        else:
            yield job, outcome


def _final_epochs(run: RunFolder, stored: Mapping[Job, FoldFolder]) -> dict[int, int]:
    """A final model that has no best epoch of its own, though its config chooses one, had its length from the folds."""
    results = {job.trial: folder.result() or {} for job, folder in stored.items() if job.fold == ALL}
    return {n: own["epochs"] for n, own in results.items() if run.config(n).chooses_epoch and not own.get("best_epoch")}


def _job_of(result: FoldResult) -> Job:
    return Job(result.trial, FoldId.parse(result.label))


def _searched_folds(run: RunFolder, request: ModelRequest) -> list[FoldResult]:
    """Return the folds of a whole search, in the order of its fingerprint."""
    if (request.trial, request.fold) != (None, None) or (decisions := read_decisions(run)) is None:
        return []
    return [r for results in decisions.results(run) for r in results if r.status in ("finished", "pruned")]


def _replay_pruned(
    run: RunFolder, plan: Plan, executor: Executor, pruned: Mapping[Job, FoldResult], emit: Emit
) -> Iterator[tuple[Job, ReplayedFold]]:
    for rung in sorted({result.epochs for result in pruned.values()}):
        jobs = [job for job, result in pruned.items() if result.epochs == rung]
        for job, _ in _trained(replace(plan, rung=rung), executor, jobs, emit):
            emit(Paused(job.trial, str(job.fold)))
            replayed, known = plan.folder.fold(*job), pruned[job].fingerprint
            parted = parting(run.fold(*job), replayed, to_the_end=False)
            got = pruned_result(plan.folder, *job, rung, plan.stored(job)).fingerprint
            found = [f"epoch {rung}"] if got != known else []
            found = [f"epoch {parted[0]}: {listing(parted[1])}"] if parted else found
            yield job, ReplayedFold(job.trial, str(job.fold), rung, known, got, parted[0] if parted else None, found)


def _misstated(run: RunFolder, results: Mapping[Job, FoldResult], together: str | None) -> list[Job]:
    """Return the folds that summary.json gives another fingerprint. It may be older than a fold's last epochs."""
    path = run.path / "summary.json"
    summary = read_json(path) if path.exists() else {}
    entries = [*summary.get("folds", ()), *summary.get("nested_folds", ())]
    stated = {(e["trial"], e["fold"], e["nested_fold"], e["status"], e["epochs"]): e["fingerprint"] for e in entries}
    keys = {job: (r.trial, r.fold, r.nested_fold, r.status, r.epochs) for job, r in results.items()}
    wrong = [job for job, key in keys.items() if key in stated and stated[key] != results[job].fingerprint]
    covers_these = stated.keys() == set(keys.values())
    return wrong or (list(results) if covers_these and summary.get("fingerprint") != together else [])


def _finished_folds(run: RunFolder, request: ModelRequest) -> tuple[dict[Job, FoldFolder], dict[int, int]]:
    """Return where their results lie, and the epochs of each trial whose experiment leaves them open."""
    trials = run.trial_numbers if request.trial is None else [chosen_trial(run, request.trial)]
    wanted = None if request.fold is None else pick_fold(request.fold, run.splits().count)
    folders = {
        _job_of(result): folder_of(result)
        for trial in trials
        for result in stored_results(run, [trial], wanted)
        if result.status == "finished"
    }
    if not folders:
        which = "no finished fold" if wanted is None else f"not finished fold {wanted}"
        raise InputError(f"{run.path} has {which}, so there is nothing to compare with. Train it first.")
    lengths = {trial: common_epochs(run, [trial], wanted) for trial in {job.trial for job in folders}}
    return folders, {trial: epochs for trial, epochs in lengths.items() if epochs}


def _compare(job: Job, recorded: FoldFolder, replayed: FoldFolder, result: FoldResult) -> ReplayedFold:
    stored = recorded.result() or {}
    fold = ReplayedFold(
        job.trial, str(job.fold), result.epochs, stored.get("fingerprint"), result.fingerprint, None, []
    )
    if result.status != "finished":
        return replace(fold, differences=[f"training failed: {result.error}"])
    found = []
    if parted := parting(recorded, replayed, to_the_end=True):
        found.append(f"epoch {parted[0]}: {listing(parted[1])}" if parted[0] else "the initial weights")
    # Files of weights also say what a warm start had seen, which the run's copy of that does not. A skops file
    # holds addresses in memory.
    keys = [
        key for key in differing_keys(stored, replayed.result() or {}) if not key.endswith((".safetensors", ".skops"))
    ]
    if keys:
        found.append(f"result.json: {listing(keys)}")
    if files := list(_changed_files(recorded, replayed)):
        found.append(f"{counted(files, 'file')}: {listing(files)}")
    return replace(fold, first_epoch=parted[0] if parted else None, differences=found)


def _changed_files(a: FoldFolder, b: FoldFolder) -> Iterator[str]:
    """By their values: the same values need not be stored in the same bytes."""
    for ours, theirs in ((a.weights, b.weights), (a.best_weights, b.best_weights)):
        if len({fingerprint(read_weights(path)) for path in (ours, theirs) if path.exists()}) > 1:
            yield ours.name
    for ours, theirs in ((a.predictions, b.predictions), (a.test_predictions, b.test_predictions)):
        outputs = [read_arrays(path).get("outputs") if path.exists() else None for path in (ours, theirs)]
        if fingerprint({}, outputs[0]) != fingerprint({}, outputs[1]):
            yield ours.name

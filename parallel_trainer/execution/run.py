"""`train` and `sweep`: prepare the experiment, train the folds that are not finished, and sum up."""

from collections.abc import Iterator
from dataclasses import replace

from parallel_trainer import user_code
from parallel_trainer.data.splitting.folds import FoldId, Splits, pick_fold
from parallel_trainer.engine.distributed.transport import Ranks
from parallel_trainer.engine.portable_kernels import pin_portable_kernels
from parallel_trainer.environment import is_portable, launched_ranks
from parallel_trainer.errors import InputError, TrainerError, picklable_error
from parallel_trainer.execution import torchrun
from parallel_trainer.execution.dask_cluster import DaskExecutor
from parallel_trainer.execution.local import LocalExecutor
from parallel_trainer.execution.plan import Executor, Job, Outcome, Plan
from parallel_trainer.execution.reporter import Reporter
from parallel_trainer.execution.resources import local_resources
from parallel_trainer.experiment.assumptions import summarise_data
from parallel_trainer.experiment.open_run import continue_run, open_run
from parallel_trainer.experiment.prepare import Experiment, check_fold, prepare
from parallel_trainer.interface.events import Emit, Notice, Planned
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.interface.results import RunResult
from parallel_trainer.locks import LEASE_SECONDS, has_flock
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.storage.fold_integrity import KEPT_CURE, damaged_files, refuse_foreign
from parallel_trainer.storage.out_of_fold import write_out_of_fold
from parallel_trainer.storage.run_length import drop_replaced_results, mixed_lengths_note
from parallel_trainer.storage.summary import summarise, write_summary
from parallel_trainer.text import counted, listing


def run_experiment(request: TrainRequest, emit: Emit) -> RunResult:
    """Raises `InputError` if the input is at fault. A fold that fails otherwise is part of the result."""
    rank, ranks = launched_ranks()
    reporter = Reporter(emit if rank == 0 else lambda message: None)
    try:
        if request.portable and not is_portable():
            raise InputError(
                "train.portable must be set up before torch and NumPy load, so it cannot train in the caller's "
                "process. Leave debug=True out, or use --debug on the command line."
            )
        if request.scheduler is not None:
            return _run_on_dask(request, reporter)
        if ranks > 1:
            with torchrun.joined_ranks() as joined:
                return _run_on_ranks(request, reporter, joined)
        return _run_here(request, reporter)
    except TrainerError as error:
        shown = request.config.located(error) if isinstance(error, InputError) else error
        if reporter.folder is not None:
            reporter.folder.log(str(shown))
        raise shown from None


def _run_here(request: TrainRequest, reporter: Reporter) -> RunResult:
    resources = local_resources(request.gpus)  # first, so that a refusal does not wait for the data
    experiment = prepare(request.config, request.objects, reporter.warn, resources.gpus.first)
    return _run(request, experiment, LocalExecutor(resources, request.threads, reporter.emit), reporter)


def _run_on_dask(request: TrainRequest, reporter: Reporter) -> RunResult:
    pin_portable_kernels()
    experiment = prepare(request.config, request.objects, reporter.warn)
    with DaskExecutor(request, reporter.emit) as executor:
        return _run(request, experiment, executor, reporter)


def _run_on_ranks(request: TrainRequest, reporter: Reporter, ranks: Ranks) -> RunResult:
    """Every rank returns rank 0's result, or raises its error."""
    experiment, resources = torchrun.prepare_on_every_rank(ranks, request, reporter.warn)
    if ranks.rank:
        return torchrun.serve_rank_0(ranks, experiment)
    try:
        result = _run(request, experiment, LocalExecutor(resources, request.threads, reporter.emit), reporter)
    except Exception as error:
        torchrun.release_ranks(ranks, picklable_error(error))
        raise
    torchrun.release_ranks(ranks, result)
    return result


def _run(request: TrainRequest, experiment: Experiment, executor: Executor, reporter: Reporter) -> RunResult:
    platform = executor.platform()
    jobs = [Job(trial, fold) for trial in request.trials for fold in _folds(request, experiment.splits)]
    for job in jobs:
        check_fold(experiment.bare_fold(*job))
    reporter.say(summarise_data(experiment.trials[request.trials[0]]))
    for number in request.trials:
        for note in experiment.notes(number):
            reporter.say(note)
    # From a loader of their own: callbacks are outside the experiment, and so outside its hash.
    loader = PartLoader(experiment.loader.folder, request.objects)
    parts = experiment.trials[1].config.callbacks
    with user_code.paused():
        reporter.callbacks = [loader.function(part, f"callbacks.{index}") for index, part in enumerate(parts)]

    folder = open_run(experiment, request, platform, reporter.emit)
    if folder.is_writable:
        reporter.keep_warnings(folder)
    plan = Plan(experiment, folder, request.debug)
    waiting = [job for job in jobs if _is_to_do(plan, job, reporter.emit)]
    for job in waiting:
        plan.refuse_fewer_epochs(job)
    results = {job: plan.stored(job) for job in jobs}
    if waiting:
        continue_run(folder, experiment, platform, accept_platform=request.accept_platform)
        reporter.keep_log(folder)
        if not has_flock(folder.lock_file):
            reporter.say(
                f"This file system has no flock. A fold whose process has died is free after {LEASE_SECONDS:g} s."
            )
    done = f"; {len(jobs) - len(waiting)} of {counted(jobs, 'fold')} already finished" * (len(waiting) < len(jobs))
    reporter.say(f"Run {folder.record['number']}: {folder.path}{done}.")

    if waiting:
        reporter.emit(Planned(len(waiting), len(plan.trials) > 1))
        refusals = 0
        for job, outcome in _outcomes(executor, plan, waiting, waits=request.sweep):
            results[job], refusals = outcome.result, refusals + outcome.bad_input
            if outcome.bad_input and (not request.sweep or refusals == len(jobs)):
                raise InputError(outcome.result.error or "")
            reporter.emit(plan.event(job, outcome.result.epochs, result=outcome.result))
    if folder.is_writable:
        with folder.locked():
            for trial in folder.trial_numbers:
                write_out_of_fold(folder, trial, experiment.splits.count)
            drop_replaced_results(folder)
            write_summary(folder)
    if lengths := mixed_lengths_note(folder):
        reporter.say(lengths)
    return summarise(folder, list(results.values()))


def _is_to_do(plan: Plan, job: Job, emit: Emit) -> bool:
    refuse_foreign(plan.folder.fold(*job), plan.folder.record["experiment"])
    if not (damaged := damaged_files(plan.result_folder(job))):
        return plan.stored(job).status != "finished"
    is_mended = plan.needs_training(job)
    cure = "Making that again." if is_mended else "Without its checkpoint, only training anew would mend that."
    cure = KEPT_CURE if plan.result_folder(job).is_kept else cure
    emit(Notice(f"Missing or damaged: {listing(damaged)}. {cure}", warning=True, passing=True))
    return is_mended


def _outcomes(executor: Executor, plan: Plan, jobs: list[Job], *, waits: bool) -> Iterator[tuple[Job, Outcome]]:
    """Folds that other commands hold come last, so that two sweeps share the work."""
    held = []
    for job, outcome in executor.train(plan, jobs):
        if outcome.held and waits:
            held.append(job)
        else:
            yield job, outcome
    if held:
        yield from executor.train(replace(plan, waits=True), sorted(held))


def _folds(request: TrainRequest, splits: Splits) -> list[FoldId]:
    labels = range(1, splits.count + 1) if request.folds is None else request.folds
    chosen = {pick_fold(label, splits.count) for label in labels}
    return sorted(fold for fold in splits.folds if (FoldId(fold.number) if request.sweep else fold) in chosen)

"""`train` and `sweep`: prepare the experiment, train the folds that are not finished, and sum up."""

from contextlib import closing

from parallel_trainer import exact
from parallel_trainer.checks.assumptions import summarise_data
from parallel_trainer.engine.distributed.transport import Ranks
from parallel_trainer.execution import torchrun
from parallel_trainer.execution.dask_cluster import DaskExecutor
from parallel_trainer.execution.local import LocalExecutor, local_resources
from parallel_trainer.execution.plan import Executor, Job, Plan, default_tracing
from parallel_trainer.experiment.experiment import Experiment, prepare
from parallel_trainer.experiment.opening import open_run
from parallel_trainer.interface.events import Emit, wants_model
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.interface.results import FoldResult, RunResult
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.storage.results.folds import drop_replaced_results, mixed_lengths_note
from parallel_trainer.storage.results.out_of_fold import (
    write_folds,
    write_mean_out_of_fold,
    write_nested_out_of_fold,
    write_out_of_fold,
)
from parallel_trainer.storage.results.search_score import with_search_score, write_summary
from parallel_trainer.storage.results.submission import write_submission
from parallel_trainer.storage.results.summary import best_trial_note, summarise, summarise_search
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support import user_code
from parallel_trainer.support.environment import launched_ranks
from parallel_trainer.support.errors import InputError, TrainerError, picklable_error
from parallel_trainer.support.text import counted, listing
from parallel_trainer.sweeps import tpe
from parallel_trainer.sweeps.final_model import choose_final_epochs
from parallel_trainer.sweeps.reporter import ModelCopies, Reporter
from parallel_trainer.sweeps.scheduling import Scheduler, check_trials, jobs_of
from parallel_trainer.sweeps.search import AdaptiveSweep
from parallel_trainer.sweeps.trials import requested_trials
from parallel_trainer.training.fold.fold import Tracing


def run_experiment(request: TrainRequest, emit: Emit) -> RunResult:
    """Raises `InputError` if the input is at fault. A fold that fails otherwise is part of the result."""
    rank, ranks = launched_ranks()
    reporter = Reporter(emit if rank == 0 else lambda message: None)
    try:
        if request.scheduler is not None:
            return _run_on_dask(request, reporter)
        if ranks > 1 and request.config.trials[0].fit:
            raise InputError("A fit is one process, so torchrun cannot spread it. Use sweep, or --scheduler.", "fit")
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
    resources = local_resources(request.gpus, request.portable)  # first, so that a refusal does not wait for the data
    experiment = prepare(request.config, request.objects, reporter.warn, resources.gpus.first, debug=request.debug)
    with closing(LocalExecutor(resources, request.threads, reporter.emit)) as executor:
        return _run(request, experiment, executor, reporter)


def _run_on_dask(request: TrainRequest, reporter: Reporter) -> RunResult:
    exact.switch(request.portable)
    experiment = prepare(request.config, request.objects, reporter.warn, on_gpus=request.gpus is not None)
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
    platform, sweep = executor.platform(), experiment.checked.sweep
    trials, points = list(experiment.trials), experiment.checked.points
    if request.trial is not None:
        trials, points = requested_trials(request, experiment)
        if request.trial == "best":
            reporter.say(best_trial_note(trials[0], points[trials[0] - 1]))
        if len(trials) > 1:
            reporter.say(f"The mean of trials {listing(trials, limit=100)} is the model, so each of them is trained.")
        trials = sorted(trials)
    elif sweep.tpe:
        tpe.check_installed()
    prepared = [number for number in trials if number in experiment.trials] or [1]
    refusals = [refusal for number in prepared if (refusal := experiment.findings[number].refusal)]
    if len(refusals) == len(prepared) and not sweep.tpe and not (request.out and RunFolder(request.out).exists()):
        raise InputError(*refusals[0])  # otherwise other trials go on, or finished folds are reported
    for note in [
        summarise_data(experiment.trials[prepared[0]]),
        *check_trials(request, experiment, prepared, reporter.warn),
    ]:
        reporter.say(note)
    # From a loader of their own: callbacks are outside the experiment, and so outside its hash.
    loader = PartLoader(experiment.loader.folder, request.objects)
    parts = experiment.trials[1].config.callbacks
    with user_code.paused():
        reporter.callbacks = [loader.function(part, f"callbacks.{index}") for index, part in enumerate(parts)]
    sends_models = request.caller_wants_models or any(map(wants_model, reporter.callbacks))

    folder = open_run(experiment, request, platform, reporter.emit)
    if folder.is_writable:
        reporter.keep_warnings(folder)
    tracing: Tracing = "never" if request.debug else default_tracing()
    plan = Plan(experiment, folder, request.debug, tracing, sends_models=sends_models)
    with Scheduler(request, plan, executor, platform, reporter) as scheduler:
        if sends_models:
            reporter.copies = ModelCopies(lambda: scheduler.plan, request.caller_wants_models)
        if request.searches:
            reporter.say(f"Run {folder.record['number']}: {folder.path}.")
            decisions = AdaptiveSweep(scheduler).run()
            _write_summaries(folder, experiment, reporter)
            return with_search_score(folder, summarise_search(folder, decisions))
        scheduler.add_trials(points, trials)
        results = _train(scheduler, jobs_of(request, experiment, trials))
        _write_summaries(folder, experiment, reporter)
    if lengths := mixed_lengths_note(folder):
        reporter.say(lengths)
    return with_search_score(folder, summarise(folder, results))


def _train(scheduler: Scheduler, jobs: list[Job]) -> list[FoldResult]:
    choose_final_epochs(scheduler, jobs)
    folder, waiting = scheduler.plan.folder, scheduler.waiting(jobs)
    results = {job: scheduler.plan.stored(job) for job in jobs}
    if waiting:
        scheduler.begin()
    done = (
        f"; {len(jobs) - len(waiting)} of {counted(jobs, 'fold')} already finished" if len(waiting) < len(jobs) else ""
    )
    scheduler.reporter.say(f"Run {folder.record['number']}: {folder.path}{done}.")
    outcomes = scheduler.advance(waiting) if waiting else {}
    return list((results | {job: outcome.result for job, outcome in outcomes.items()}).values())


def _write_summaries(folder: RunFolder, experiment: Experiment, reporter: Reporter) -> None:
    if folder.is_writable:
        with folder.locked():
            for trial in folder.trial_numbers:
                write_out_of_fold(folder, trial, experiment.splits.count)
            write_mean_out_of_fold(folder, experiment.splits.count)
            if experiment.trials[1].config.split.nested:
                write_nested_out_of_fold(folder, experiment.splits.count)
            test = experiment.trials[1].test_source
            if test and not test.description.has_targets:
                reporter.say(write_submission(folder, experiment.splits.count))
            if not (path := folder.path / "folds.csv").exists():
                data = experiment.trials[1].source.description
                write_folds(path, folder.splits(), data.group_names, data.ids, experiment.trials[1].config.data.id)
            drop_replaced_results(folder)
            write_summary(folder)

"""`train` and `sweep`: prepare the experiment, train the folds that are not finished, and sum up."""

import functools
from collections.abc import Iterable

from parallel_trainer.data.folds import ALL, FoldId, Splits
from parallel_trainer.engine.portable import settle_kernels
from parallel_trainer.environment import is_portable, launched_ranks
from parallel_trainer.errors import InputError, TrainerError, counted
from parallel_trainer.experiment.audience import Audience
from parallel_trainer.experiment.cluster import Cluster
from parallel_trainer.experiment.dispatch import train_jobs
from parallel_trainer.experiment.events import Emit, Planned
from parallel_trainer.experiment.jobs import Outcome
from parallel_trainer.experiment.launch import run_on_ranks
from parallel_trainer.experiment.out_of_fold import write_out_of_fold
from parallel_trainer.experiment.plan import Job, Plan
from parallel_trainer.experiment.preparation import Experiment, check_fold, prepare, summarise_data
from parallel_trainer.experiment.recording import continue_run, open_run, refuse_fewer_epochs
from parallel_trainer.experiment.requests import FoldLabel, TrainRequest
from parallel_trainer.experiment.results import RunResult
from parallel_trainer.experiment.setting import Setting, local_setting
from parallel_trainer.experiment.summary import summarise, write_summary
from parallel_trainer.parts.library import Library


def run_experiment(request: TrainRequest, emit: Emit) -> RunResult:
    """Raises `InputError` if the input is at fault. A fold that fails otherwise is part of the result."""
    audience = Audience(emit if launched_ranks()[0] == 0 else lambda message: None)
    try:
        return _place(request, audience)
    except TrainerError as error:
        shown = request.config.located(error) if isinstance(error, InputError) else error
        if audience.folder is not None:
            audience.folder.log(str(shown))
        raise shown from None


def _place(request: TrainRequest, audience: Audience) -> RunResult:
    """Run on this machine, on torchrun's ranks, or on a cluster."""
    if request.portable and not is_portable():
        raise InputError(
            "train.portable must be set up before torch and NumPy load, so it cannot train in the caller's process. "
            "Leave debug=True out, or use --debug on the command line."
        )
    prepared = functools.partial(prepare, request.config, request.objects, audience.warn)
    run = functools.partial(_run, request, audience)
    if request.scheduler is not None:
        settle_kernels()
        experiment = prepared()
        with Cluster(request, audience.emit) as cluster:
            return run(experiment, Setting(cluster.platform()), cluster)

    def set_up() -> tuple[Experiment, Setting]:
        setting = local_setting(request.gpus)  # first, so that a refusal does not wait for the data
        return prepared(), setting

    return run_on_ranks(request, set_up, run) if launched_ranks()[1] > 1 else run(*set_up())


def _run(
    request: TrainRequest, audience: Audience, experiment: Experiment, setting: Setting, cluster: Cluster | None = None
) -> RunResult:
    jobs = [Job(trial, fold) for trial in request.trials for fold in _folds(request, experiment.splits)]
    for job in jobs:
        check_fold(experiment.outline(*job))
    audience.say(summarise_data(experiment.trials[request.trials[0]]))
    # From a library of their own: callbacks are outside the experiment, and so outside its hash.
    library = Library(experiment.library.folder, request.objects)
    parts = experiment.trials[1].config.callbacks
    audience.callbacks = [library.function(part, f"callbacks.{index}") for index, part in enumerate(parts)]

    folder = open_run(experiment, request, setting.platform, audience.say, audience.warn)
    refuse_fewer_epochs(folder, experiment)
    plan = Plan(experiment, folder, request.debug)
    results = {job: plan.stored(job) for job in jobs}
    waiting = [job for job in jobs if results[job].status != "finished"]
    if waiting:
        continue_run(folder, experiment, setting.platform, accept_platform=request.accept_platform)
        audience.keep_log(folder)
    done = f"; {len(jobs) - len(waiting)} of {counted(jobs, 'fold')} already finished" * (len(waiting) < len(jobs))
    audience.say(f"Run {folder.record['number']}: {folder.path}{done}.")

    refusals = 0
    outcomes: Iterable[tuple[Job, Outcome]] = ()
    if waiting:
        audience.emit(Planned(len(waiting), len(plan.trials) > 1))
        here = functools.partial(train_jobs, threads=request.threads, setting=setting, emit=audience.emit)
        outcomes = (cluster.train if cluster else here)(plan, waiting)
    for job, outcome in outcomes:
        results[job], refusals = outcome.result, refusals + outcome.bad_input
        if outcome.bad_input and (not request.sweep or refusals == len(jobs)):
            raise InputError(outcome.result.error or "")
        audience.emit(plan.event(job, outcome.result.epochs, result=outcome.result))
    with folder.locked():
        for trial in request.trials:
            write_out_of_fold(folder, trial, experiment.splits.count)
        write_summary(folder)
    return summarise(folder, list(results.values()))


def _folds(request: TrainRequest, splits: Splits) -> list[FoldId]:
    labels = range(1, splits.count + 1) if request.folds is None else request.folds
    chosen = {pick_fold(label, splits.count) for label in labels}
    return sorted(fold for fold in splits.folds if (FoldId(fold.number) if request.sweep else fold) in chosen)


def pick_fold(label: FoldLabel, count: int) -> FoldId:
    if label == "all":
        return ALL
    if type(label) is not int or not 1 <= label <= count:
        raise InputError(f"There is no fold {label}: folds are numbered 1 to {count}.")
    return FoldId(label)

"""`train` and `sweep`: prepare the experiment, train the folds that are not finished, and sum up."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

from parallel_trainer.data.folds import ALL, FoldId, Splits
from parallel_trainer.engine.template import Template
from parallel_trainer.errors import InputError, TrainerError, counted
from parallel_trainer.experiment.audience import Audience
from parallel_trainer.experiment.events import Emit, Planned
from parallel_trainer.experiment.jobs import Outcome, run_fold
from parallel_trainer.experiment.out_of_fold import write_out_of_fold
from parallel_trainer.experiment.plan import Job, LocalHost, Plan
from parallel_trainer.experiment.pool import Pool
from parallel_trainer.experiment.preparation import check_fold, prepare, summarise_data
from parallel_trainer.experiment.recording import continue_run, open_run, refuse_fewer_epochs
from parallel_trainer.experiment.requests import FoldLabel, TrainRequest
from parallel_trainer.experiment.results import RunResult
from parallel_trainer.experiment.signals import StopRequest
from parallel_trainer.experiment.summary import summarise, write_summary
from parallel_trainer.parts.library import Library


def run_experiment(request: TrainRequest, emit: Emit) -> RunResult:
    """Raises `InputError` if the input is at fault. A fold that fails otherwise is part of the result."""
    audience = Audience(emit)
    try:
        return _run(request, audience)
    except TrainerError as error:
        shown = request.config.located(error) if isinstance(error, InputError) else error
        if audience.folder is not None:
            audience.folder.log(str(shown))
        raise shown from None


def _run(request: TrainRequest, audience: Audience) -> RunResult:
    experiment = prepare(request.config, request.objects, audience.warn)
    jobs = [Job(trial, fold) for trial in request.trials for fold in _folds(request, experiment.splits)]
    for job in jobs:
        check_fold(experiment.outline(*job))
    audience.say(summarise_data(experiment.trials[request.trials[0]]))
    # From a library of their own: callbacks are outside the experiment, and so outside its hash.
    library = Library(experiment.library.folder, request.objects)
    parts = experiment.trials[1].config.callbacks
    audience.callbacks = [library.function(part, f"callbacks.{index}") for index, part in enumerate(parts)]

    folder = open_run(experiment, request, audience.say)
    refuse_fewer_epochs(folder, experiment)
    plan = Plan(experiment, folder, request.debug)
    results = {job: plan.stored(job) for job in jobs}
    waiting = [job for job in jobs if results[job].status != "finished"]
    if waiting:
        continue_run(folder, experiment, accept_platform=request.accept_platform)
        audience.keep_log(folder)
    done = f"; {len(jobs) - len(waiting)} of {counted(jobs, 'fold')} already finished" * (len(waiting) < len(jobs))
    audience.say(f"Run {folder.record['number']}: {folder.path}{done}.")

    refusals = 0
    for job, outcome in _train(plan, waiting, request, audience):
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


def _train(plan: Plan, jobs: list[Job], request: TrainRequest, audience: Audience) -> Iterator[tuple[Job, Outcome]]:
    if not jobs:
        return
    appetites = {job: sum(map(len, next(plan.experiment.outline(*job).rounds(1)))) for job in jobs}
    threads = 1 if request.debug else min(request.threads, sum(appetites.values()))
    if threads < request.threads and not request.debug:
        audience.say(
            f"Using {threads} of {request.threads} workers: a round has {counted(max(appetites.values()), 'shard')}. "
            "A smaller train.shard_size or a larger train.batches_per_round would feed more."
        )
    audience.emit(Planned(len(jobs), len(plan.trials) > 1))
    stop = StopRequest()
    with ExitStack() as stack:
        if not request.debug:
            stack.enter_context(stop)
        template = stack.enter_context(closing(Template(plan))) if threads > 1 else None
        if template is not None and len(jobs) > 1:
            yield from Pool(plan, appetites, threads, template, stop, audience.emit).run()
        else:
            for job in jobs:
                yield job, run_fold(plan, job, LocalHost(threads, stop, audience.emit), template)

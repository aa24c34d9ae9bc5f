"""What a Dask task does in its fresh interpreter."""

import os
import pickle
import sys
from contextlib import closing, suppress

from parallel_trainer.data.folds import FoldId
from parallel_trainer.execution.local import LocalExecutor, local_resources
from parallel_trainer.execution.plan import Job, Plan
from parallel_trainer.experiment.experiment import prepare
from parallel_trainer.experiment.opening import Matcher, continue_run, extend_run, follow_late_files
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import GpuChoice
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError


def worker_platform(gpus: GpuChoice, portable: bool, emit: Emit) -> dict[str, str]:
    return local_resources(gpus, portable).platform


def train_fold(
    shared: tuple[str, list[str], bytes], trial: int, fold: str, emit: Emit
) -> tuple[FoldResult, bool, bool]:
    """Train one fold for a client, as if in its working folder."""
    working_folder, paths, payload = shared
    with suppress(OSError):
        os.chdir(working_folder)
    sys.path += [path for path in paths if path not in sys.path]
    request, (path, points, _), rung, sends_models, final_epochs = pickle.loads(payload)
    folder, job, machine = RunFolder(path), Job(trial, FoldId.parse(fold)), os.uname().nodename
    if not folder.exists():
        raise InputError(f"{machine} cannot see {path}. Give --out a folder that all machines share, by one path.")
    resources = local_resources(request.gpus, request.portable)
    experiment = prepare(request.config, request.objects, lambda warning: None, on_gpus=request.gpus is not None)
    if changes := "; ".join(Matcher(experiment).changes_since(folder)):
        raise InputError(f"{machine} finds another experiment: {changes}. Leave its files alone while a sweep runs.")
    follow_late_files(folder, experiment)
    continue_run(folder, experiment, resources.platform, accept_platform=request.accept_platform)
    experiment = extend_run(folder, experiment, points, [trial], lambda warning: None)
    # It waits, since a worker that Dask has given up for lost may still be saving the fold.
    plan = Plan(experiment, folder, rung=rung, waits=True, sends_models=sends_models, final_epochs=final_epochs)
    with closing(LocalExecutor(resources, request.threads, emit)) as executor:
        ((_, outcome),) = executor.train(plan, [job])
    return outcome.result, outcome.bad_input, outcome.by_machine

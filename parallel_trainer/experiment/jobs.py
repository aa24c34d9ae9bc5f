"""One job: hold its fold, put it on an engine, and turn a failure into an outcome."""

from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from parallel_trainer.engine.devices import explained
from parallel_trainer.engine.distributed import DistributedEngine
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.engine.ranks import Ranks
from parallel_trainer.engine.template import Template
from parallel_trainer.errors import InputError, Stopped, StorageError, portable
from parallel_trainer.experiment.fold_run import FoldRun
from parallel_trainer.experiment.plan import FoldHost, Job, Plan
from parallel_trainer.experiment.results import FoldResult
from parallel_trainer.experiment.stored import blank_result, store_result


class Outcome(NamedTuple):
    result: FoldResult
    bad_input: bool = False


def run_fold(
    plan: Plan,
    job: Job,
    host: FoldHost,
    template: Template | None,
    *,
    isolate: bool = False,
    ranks: Ranks | None = None,
) -> Outcome:
    """Train a fold. Its failure is an outcome; only a stop or a full disk, which concern every fold, is raised."""
    folder = plan.folder.fold(*job)
    with ExitStack() as held:
        locked = False
        try:
            held.enter_context(folder.locked())
            locked = True
            if (stored := plan.stored(job)).status == "finished":  # by another command, while this one queued
                return Outcome(stored)
            fold = plan.experiment.fold(*job)
            engine = (
                DistributedEngine(fold, host, ranks) if ranks else LocalEngine(fold, host, template, isolate=isolate)
            )
            with engine:
                return Outcome(FoldRun(plan, fold, engine.network, engine, host).run())
        except (Stopped, StorageError):
            raise
        except Exception as raised:
            error = explained(raised)
            if plan.debug and not isinstance(error, InputError):
                raise
            bad_input = isinstance(error, InputError)
            text = str(plan.experiment.checked.located(error) if isinstance(error, InputError) else portable(error))
            failed = replace(blank_result(*job), status="failed", error=text)
            if locked and (folder.result() or {}).get("status") != "finished":  # keep a shorter run's result
                store_result(folder, failed)
            return Outcome(failed, bad_input)

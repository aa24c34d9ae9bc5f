"""A run under torchrun: the ranks check that they are alike, rank 0 trains and writes, and the others serve it."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from parallel_trainer.engine.distributed.engine import serve
from parallel_trainer.engine.distributed.transport import RankLost, Ranks
from parallel_trainer.execution.local import Resources, local_resources
from parallel_trainer.execution.plan import Briefing
from parallel_trainer.experiment.experiment import Experiment, prepare
from parallel_trainer.interface.requests import TrainRequest
from parallel_trainer.interface.results import RunResult
from parallel_trainer.processes.signals import STOP_SIGNALS
from parallel_trainer.storage.run.code import copy_late_imports
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.record import differences
from parallel_trainer.support.errors import InputError, TrainerError, picklable_error
from parallel_trainer.support.text import counted

# torchrun ends every rank as soon as one fails, and rank 0 has the message to print.
_EXIT_DELAY_SECONDS = 1.0


@contextmanager
def joined_ranks() -> Iterator[Ranks]:
    ranks = Ranks()
    try:
        yield ranks
    except TrainerError:
        time.sleep(_EXIT_DELAY_SECONDS if ranks.rank else 0)
        raise
    finally:
        ranks.close()


def prepare_on_every_rank(
    ranks: Ranks, request: TrainRequest, warn: Callable[[str], None]
) -> tuple[Experiment, Resources]:
    """Raises on every rank if any could not prepare, or has other data, code, settings or hardware."""
    found: dict[str, Any] | TrainerError
    try:
        resources = local_resources(request.gpus, request.portable)
        device = _own_gpu(resources)
        experiment = prepare(request.config, request.objects, warn, device)
        found = experiment.identity.run_key | resources.platform
    except Exception as error:
        found = picklable_error(error)
    if ranks.rank:
        ranks.send_objects({0: found})
        (refusal,) = ranks.recv_objects([0])
    else:
        refusal = _first_mismatch([found, *ranks.recv_objects(ranks.others)])
        ranks.send_objects(dict.fromkeys(ranks.others, refusal))
    if refusal is not None:
        raise refusal
    ranks.timeout_seconds = request.config.trials[0].workers.timeout_seconds
    if device is not None:
        ranks.use_gpu(device)
    return experiment, resources._replace(ranks=ranks)


def serve_rank_0(ranks: Ranks, experiment: Experiment) -> RunResult:
    """Compute shards until rank 0 calls `release_ranks`. Return its result, or raise its error."""
    # A cluster's SIGTERM reaches every rank. Rank 0 acts on it, and needs the others to end its round.
    earlier = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    try:
        while isinstance(outcome := serve(ranks, experiment.trials), Briefing):
            if (folder := RunFolder(outcome.folder)).exists():  # this machine may not see it
                copy_late_imports(folder)
            experiment = experiment.with_trials(outcome.points, outcome.trials, lambda warning: None)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if isinstance(outcome, TrainerError):
        raise outcome
    return outcome


def release_ranks(ranks: Ranks, outcome: RunResult | TrainerError) -> None:
    if not isinstance(outcome, RankLost):  # or the rest may be anywhere in a round, and will see this one go
        with suppress(RankLost):
            ranks.send_objects(dict.fromkeys(ranks.others, outcome))


def _own_gpu(resources: Resources) -> str | None:
    here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), resources.gpus.devices
    if 0 < len(gpus) < here:
        raise InputError(
            f"torchrun started {here} ranks on this machine, but --gpus gives {counted(gpus, 'GPU')}, "
            "and NCCL needs one for each. Lower --nproc-per-node."
        )
    return gpus[int(os.environ.get("LOCAL_RANK", 0))] if gpus else None


def _first_mismatch(by_rank: list[Any]) -> TrainerError | None:
    for rank, found in enumerate(by_rank):
        if isinstance(found, TrainerError):
            found.args = (f"On rank {rank}: {found}",) if rank else found.args
            return found
        if changes := differences(by_rank[0], found):
            return InputError(
                f"From rank 0 to rank {rank}, {'; '.join(changes)}.\nGive every rank the same config, data, code "
                "and packages, on one kind of machine. For CPUs of several kinds, set train.portable."
            )
    return None

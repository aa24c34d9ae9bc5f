"""A run under torchrun: the ranks check that they are alike, rank 0 trains and writes, and the others serve it."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from parallel_trainer.engine.distributed import serve
from parallel_trainer.engine.ranks import RankLost, Ranks
from parallel_trainer.errors import InputError, TrainerError, counted, portable
from parallel_trainer.experiment.identity import differences, identity_of
from parallel_trainer.experiment.preparation import Experiment
from parallel_trainer.experiment.requests import TrainRequest
from parallel_trainer.experiment.setting import Setting
from parallel_trainer.experiment.signals import STOP_SIGNALS

Result = TypeVar("Result")

# torchrun ends every rank as soon as one fails, and rank 0 has the message to print.
_COURTESY_SECONDS = 1.0


class _Farewell(NamedTuple):
    outcome: Any  # the run's result, or its error


def run_on_ranks(
    request: TrainRequest,
    set_up: Callable[[], tuple[Experiment, Setting]],
    lead: Callable[[Experiment, Setting], Result],
) -> Result:
    """Every rank calls `set_up`, rank 0 calls `lead`, and every rank returns its result or raises its error."""
    ranks = Ranks()
    try:
        experiment, setting = _agree(ranks, set_up)
        ranks.patience_seconds = request.config.trials[0].workers.timeout_seconds
        if setting.gpus.devices:
            ranks.use_gpu(setting.gpus.devices[int(os.environ.get("LOCAL_RANK", 0))])
        if ranks.rank:
            return _follow(ranks, experiment)
        return _lead(ranks, lambda: lead(experiment, setting._replace(ranks=ranks)))
    except TrainerError:
        time.sleep(_COURTESY_SECONDS if ranks.rank else 0)
        raise
    finally:
        ranks.close()


def _agree(ranks: Ranks, set_up: Callable[[], tuple[Experiment, Setting]]) -> tuple[Experiment, Setting]:
    """Set up, and raise on every rank if any could not, or has other data, code, settings or hardware."""
    card: dict[str, Any] | TrainerError
    try:
        experiment, setting = set_up()
        _check_gpus(setting)
        card = identity_of(experiment) | setting.platform
    except Exception as error:
        card = portable(error)
    if ranks.rank:
        ranks.tell({0: card})
        (refusal,) = ranks.hear([0])
    else:
        refusal = _judge([card, *ranks.hear(ranks.others)])
        ranks.tell(dict.fromkeys(ranks.others, refusal))
    if refusal is not None:
        raise refusal
    return experiment, setting


def _check_gpus(setting: Setting) -> None:
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if 0 < len(setting.gpus.devices) < here:
        raise InputError(
            f"torchrun started {here} ranks on this machine, but --gpus gives {counted(setting.gpus.devices, 'GPU')}, "
            "and NCCL needs one for each. Lower --nproc-per-node."
        )


def _judge(cards: list[Any]) -> TrainerError | None:
    for rank, card in enumerate(cards):
        if isinstance(card, TrainerError):
            card.args = (f"On rank {rank}: {card}",) if rank else card.args
            return card
        if changes := differences(cards[0], card):
            return InputError(
                f"From rank 0 to rank {rank}, {'; '.join(changes)}.\nGive every rank the same config, data, code "
                "and packages, on one kind of machine. For CPUs of several kinds, set train.portable."
            )
    return None


def _lead(ranks: Ranks, lead: Callable[[], Result]) -> Result:
    outcome: Any = None
    try:
        outcome = lead()
    except Exception as error:
        outcome = portable(error)
        raise
    finally:
        if not isinstance(outcome, RankLost):  # or the rest may be anywhere in a round, and will see this one go
            with suppress(RankLost):
                ranks.tell(dict.fromkeys(ranks.others, _Farewell(outcome)))
    return outcome


def _follow(ranks: Ranks, experiment: Experiment) -> Any:
    # A cluster's SIGTERM reaches every rank. Rank 0 acts on it, and needs the others to end its round.
    earlier = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    try:
        outcome = serve(ranks, experiment.trials).outcome
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if isinstance(outcome, TrainerError):
        raise outcome
    return outcome

"""Optuna's TPE proposes a wave of draws. A wave is a function of the scores before it, and of nothing else."""

import importlib.util
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from parallel_trainer.config.trials import Distribution, Search
from parallel_trainer.support.errors import missing_extra

_FEWEST_SCORES = 4  # with fewer, Optuna draws at random


class Told(NamedTuple):
    draw: dict[str, Any]
    loss: float  # the score, turned so that lower is better
    pruned_at: int | None


def check_installed() -> None:
    if importlib.util.find_spec("optuna") is None:
        raise missing_extra("search.method: tpe", "optuna", "search.method")


def propose(search: Search, told: Sequence[Told], first: int, count: int) -> list[dict[str, Any]]:
    """Return the draws from number `first` on. A shorter wave is the beginning of a longer one."""
    import optuna

    space = dict(sorted(search.space.items()))
    distributions = {key: _for_optuna(own) for key, own in space.items()}
    seed = int(random.Random(f"{search.seed}/{first}").random() * 2**32)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_FEWEST_SCORES, constant_liar=True)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    for draw, loss, pruned_at in told:
        params = {key: own.choice.index(draw[key]) if own.choice else draw[key] for key, own in space.items()}
        study.enqueue_trial(params)
        trial = study.ask(distributions)
        if pruned_at:
            trial.report(loss, pruned_at)
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            study.tell(trial, loss)
    asked = [study.ask(distributions).params for _ in range(count)]
    return [{key: _from_optuna(own, params[key]) for key, own in space.items()} for params in asked]


def _for_optuna(own: Distribution) -> Any:
    """A choice goes by its position, since it may be a list or a mapping."""
    from optuna import distributions

    if own.choice:
        return distributions.CategoricalDistribution(range(len(own.choice)))
    if own.integer:
        return distributions.IntDistribution(own.integer[0], own.integer[1])
    low, high = own.uniform or own.log_uniform or []
    return distributions.FloatDistribution(low, high, log=own.log_uniform is not None)


def _from_optuna(own: Distribution, value: Any) -> Any:
    return own.choice[value] if own.choice else int(value) if own.integer else own.rounded(value)

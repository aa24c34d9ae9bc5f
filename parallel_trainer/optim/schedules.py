"""The rates of each step. Built-in schedules are pure functions of the place in the run, and need no state."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from parallel_trainer.config.schedule import Schedule
from parallel_trainer.config.schema import Config
from parallel_trainer.interface.results import MetricValues
from parallel_trainer.optim.rules import Rates
from parallel_trainer.optim.torch_scheduler import TorchScheduler

_MOST_MOMENTUM = 0.999999


class _Place(NamedTuple):
    n: int  # steps taken
    e: int  # the epoch, from 1
    epochs: int
    share: float  # of the steps after the warm-up that have been taken
    gamma: float
    size: int


_FACTORS: dict[str, Callable[[_Place, Schedule], float]] = {
    "linear": lambda at, _: 1.0 - at.share,
    "cosine": lambda at, _: (1.0 + math.cos(math.pi * at.share)) / 2,
    "inv": lambda at, _: 1 / (1 + at.n * at.gamma),
    "step": lambda at, _: at.gamma ** (at.n // at.size),
    "estep": lambda at, _: at.gamma ** ((at.e - 1) // at.size),
    "expep": lambda at, _: at.gamma ** ((at.e - 1) / at.size),
    "poly": lambda at, _: max(0.0, 1 - at.n / at.size) ** at.gamma,
    "milestones": lambda at, own: at.gamma ** sum(at.e >= epoch for epoch in own.milestones or ()),
    "fractions": lambda at, own: at.gamma ** sum((at.e - 1) / at.epochs >= share for share in own.fractions or ()),
}


class RateSchedule:
    """`base` are the optimizer's own rates; `torch_class` is the scheduler class that the config names, if it does."""

    def __init__(self, config: Config, base: Rates, batches_per_epoch: int, torch_class: Any) -> None:
        self._config = config
        self._schedule = config.schedule
        self._listed = config.schedule.rates if config.schedule else []
        self._base = base._replace(lr=self._listed[0][1]) if self._listed else base
        self._total = config.train.epochs * batches_per_epoch
        self.scheduler = TorchScheduler(config, base, self._total, torch_class) if torch_class else None

    def rates(self, steps: int, epoch: int, regime: int) -> Rates:
        """Return the rates for the step after `steps`, when `regime` later regimes have been taken."""
        optimizer, stopping = self._config.optimizer, self._config.early_stopping
        lr, momentum, decay = self._base
        if self.scheduler:
            momentum = self.scheduler.rates.momentum
        for taken in stopping.regimes[:regime] if stopping else ():
            lr, momentum = taken.lr, momentum if taken.momentum is None else taken.momentum
        if optimizer.momentum_growth:
            momentum = min(_MOST_MOMENTUM, momentum * (1 + steps * optimizer.momentum_growth))
        if optimizer.decay_until_epoch is not None and epoch > optimizer.decay_until_epoch:
            decay = 0.0
        return Rates(self._scheduled(self._schedule, lr, steps, epoch) if self._schedule else lr, momentum, decay)

    @property
    def follows_scores(self) -> bool:
        return self.scheduler is not None and self.scheduler.follows_scores

    def empties_momentum(self, epoch: int) -> bool:
        """Whether a listed rate begins with this epoch. In a `sched_` name, only a new rate counts."""
        rates = self._listed
        same = self._schedule and self._schedule.name == "starts"
        return any(first == epoch and (same or lr != old) for (_, old), (first, lr) in itertools.pairwise(rates))

    def after(self, unit: str, validation: MetricValues | None = None, training: MetricValues | None = None) -> None:
        """Note the end of a "step", or of an "epoch" with its figures."""
        if self.scheduler:
            self.scheduler.after(unit, (validation or {}).get(self._config.evaluation.monitor))

    def skip(self, epochs: int) -> None:
        """Bring a scheduler to where it would be after some epochs."""
        for _ in range(epochs if self.scheduler or self._config.model.lightning else 0):
            for _ in range(self._total // self._config.train.epochs):
                self.after("step")
            self.after("epoch")

    def state_dict(self) -> dict[str, Tensor]:
        return self.scheduler.state_dict() if self.scheduler else {}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        if self.scheduler:
            self.scheduler.load_state_dict(tensors)

    def _scheduled(self, schedule: Schedule, lr: float, steps: int, epoch: int) -> float:
        warmup = round(schedule.warmup * self._total)
        if self.scheduler or self._listed:  # they give rates of their own, which a regime scales
            own = self.scheduler.rates.lr if self.scheduler else [r for e, r in self._listed if e <= epoch][-1]
            lr = own * (lr / self._base.lr if self._base.lr else 1.0)
        elif schedule.name in _FACTORS:
            share = min(1.0, max(0, steps - warmup) / max(1, self._total - warmup))
            gamma, size = 0.1 if schedule.gamma is None else schedule.gamma, schedule.step_size or self._total
            lr *= _FACTORS[schedule.name](_Place(steps, epoch, self._config.train.epochs, share, gamma, size), schedule)
        return lr * ((steps + 1) / warmup) if steps < warmup else lr

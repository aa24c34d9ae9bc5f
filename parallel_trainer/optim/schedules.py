"""The rates of each step, from a built-in schedule or from any `torch.optim.lr_scheduler`.

Built-in schedules are pure functions of the place in the run, and need no state.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import lr_scheduler

from parallel_trainer.config.optimization import RUN_LENGTHS, Schedule
from parallel_trainer.config.schema import Config
from parallel_trainer.interface.results import MetricValues
from parallel_trainer.optim.method import Rates
from parallel_trainer.optim.torch_adapter import rates_of
from parallel_trainer.optim.torch_state import pack, unpack
from parallel_trainer.support.elementary import half_cosine, power
from parallel_trainer.support.errors import InputError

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
    "cosine": lambda at, _: half_cosine(at.share),
    "inv": lambda at, _: 1 / (1 + at.n * at.gamma),
    "step": lambda at, _: power(at.gamma, at.n // at.size),
    "estep": lambda at, _: power(at.gamma, (at.e - 1) // at.size),
    "expep": lambda at, _: power(at.gamma, (at.e - 1) / at.size),
    "poly": lambda at, _: power(max(0.0, 1 - at.n / at.size), at.gamma),
    "milestones": lambda at, own: power(at.gamma, sum(at.e >= epoch for epoch in own.milestones or ())),
    "fractions": lambda at, own: power(at.gamma, sum((at.e - 1) / at.epochs >= share for share in own.fractions or ())),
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
        changes = config.optimizer.momentum_growth, config.optimizer.decay_until_epoch is not None
        self._is_constant = not (self._schedule or self.scheduler or any(changes))

    def rates(self, steps: int, epoch: int, regime: int) -> Rates:
        """Return the rates for the step after `steps`, when `regime` later regimes have been taken."""
        if self._is_constant and not regime:
            return self._base
        optimizer = self._config.optimizer
        lr, momentum, decay = self._base
        if self.scheduler:
            momentum = self.scheduler.rates.momentum
        for taken in self._config.regimes[:regime]:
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
        """Note the end of a "step", or of an "epoch" with its metrics."""
        if self.scheduler:
            self.scheduler.after(unit, (validation or {}).get(self._config.evaluation.monitor))

    def skip(self, epochs: int) -> None:
        """Bring a scheduler to where it would be after some epochs."""
        if not (self.scheduler or self._config.model.lightning):
            return
        for _ in range(epochs):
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


def follows_scores(config: Config, batches_per_epoch: int, factory: Any) -> bool:
    """Tell whether a scheduler follows a score. Only a function must be called for that, which takes a second."""
    if isinstance(factory, type):
        return issubclass(factory, lr_scheduler.ReduceLROnPlateau)
    return TorchScheduler(config, Rates(1.0, 0.9, 0.0), config.train.epochs * batches_per_epoch, factory).follows_scores


class TorchScheduler:
    """It drives a dummy optimizer, whose rates are then read off."""

    def __init__(self, config: Config, base: Rates, total_steps: int, factory: Any) -> None:
        assert config.schedule is not None
        self._name, self._epochs, self._total_steps = config.schedule.name, config.train.epochs, total_steps
        given = config.schedule.args or {}
        lengths = dict(zip(RUN_LENGTHS, (total_steps, config.train.epochs), strict=True))
        args = {name: lengths.get(value, value) if isinstance(value, str) else value for name, value in given.items()}
        self._build(factory, base, args)
        self.follows_scores = isinstance(self._scheduler, lr_scheduler.ReduceLROnPlateau)
        if self.follows_scores and "mode" not in args:
            mode, worst = (
                ("max", -math.inf) if config.higher_is_better(config.evaluation.monitor) else ("min", math.inf)
            )
            self._scheduler.mode, self._scheduler.mode_worse, self._scheduler.best = mode, worst, worst
        self._length = self._length_in_steps(args)
        self.unit = config.schedule.per or ("step" if self._length or "total_steps" in given.values() else "epoch")
        self._last_step = total_steps - 1 if "total_steps" in given.values() else None
        if isinstance(self._scheduler, lr_scheduler.OneCycleLR) and self.unit == "step":  # it raises past its end
            self._last_step = min(self._last_step or self._scheduler.total_steps, self._scheduler.total_steps)
        if self.follows_scores and self.unit == "step":
            raise InputError("This scheduler follows evaluation.monitor, so it steps per epoch.", "schedule.per")
        period = getattr(self._scheduler, "T_max", 0)
        if config.schedule.per is None and self.unit == "epoch" and period > 2 * self._epochs:
            raise InputError(
                f"The T_max of {self._name} is {period:,} and the run has {self._epochs} epochs, so it may count "
                "steps. Set schedule.per to step or epoch.",
                "schedule.per",
            )

    @property
    def rates(self) -> Rates:
        return rates_of(self._group)

    @property
    def warning(self) -> str | None:
        """Say so if the scheduler's length is far from the run's."""
        if self.unit != "step" or not self._length or isinstance(self._scheduler, lr_scheduler.CyclicLR):
            return None
        if abs(self._length - self._total_steps) <= max(self._epochs, self._total_steps / 10):
            return None
        return (
            f"{self._name} is given {self._length:,} steps, but a fold takes about {self._total_steps:,}. "
            "In schedule.args, write total_steps in place of the number."
        )

    def after(self, unit: str, score: float | None) -> None:
        # A regime may take more steps than the run has.
        if unit != self.unit or self._scheduler.last_epoch == self._last_step:
            return
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the dummy optimizer never stepped
            if not self.follows_scores:
                self._scheduler.step()
            elif score is not None:
                self._scheduler.step(score)

    def state_dict(self) -> dict[str, Tensor]:
        group = {key: value for key, value in self._group.items() if key != "params"}
        return pack([self._scheduler.state_dict(), group], "schedule")

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        state, group = unpack(tensors, torch.device("cpu"))
        self._scheduler.load_state_dict(state)
        self._group.update(group)

    def _build(self, factory: Any, base: Rates, args: dict[str, Any]) -> None:
        defaults = {"lr": base.lr, **({"momentum": base.momentum} if base.momentum else {})}
        optimizer = torch.optim.Optimizer([torch.zeros(1)], defaults)
        self._group = optimizer.param_groups[0]
        try:
            self._scheduler = factory(optimizer, **args)
        except (ValueError, TypeError) as error:
            keywords = ", ".join(args) or "none"
            raise InputError(
                f"{self._name} refused its args ({keywords}): {error}. Correct them.", "schedule"
            ) from None

    def _length_in_steps(self, args: dict[str, Any]) -> int | None:
        """Return the length of a scheduler that is made to step with each batch, unless that fits the epochs."""
        length: object
        if isinstance(self._scheduler, lr_scheduler.OneCycleLR):
            length = self._scheduler.total_steps
        elif isinstance(self._scheduler, lr_scheduler.CyclicLR):
            length = self._scheduler.total_size / 2
        else:
            length = args.get("num_training_steps", args.get("total_steps"))  # as Hugging Face's take it
        return int(length) if isinstance(length, int | float) and length > self._epochs + 1 else None

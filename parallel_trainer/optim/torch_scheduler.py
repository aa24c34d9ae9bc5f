"""Any `torch.optim.lr_scheduler`. It drives a dummy optimizer, whose rates are then read off."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import lr_scheduler

from parallel_trainer.config.schedule import RUN_LENGTHS
from parallel_trainer.config.schema import Config
from parallel_trainer.optim.rules import Rates
from parallel_trainer.optim.state_packing import pack, unpack
from parallel_trainer.optim.torch_adapter import rates_of
from parallel_trainer.support.errors import InputError


class TorchScheduler:
    def __init__(self, config: Config, base: Rates, total_steps: int, factory: Any) -> None:
        assert config.schedule is not None
        self._name, self._epochs, self._total_steps = config.schedule.name, config.train.epochs, total_steps
        given = config.schedule.args or {}
        lengths = dict(zip(RUN_LENGTHS, (total_steps, config.train.epochs), strict=True))
        args = {name: lengths.get(value, value) if isinstance(value, str) else value for name, value in given.items()}
        self._build(factory, base, args)
        self.follows_scores = isinstance(self._scheduler, lr_scheduler.ReduceLROnPlateau)
        if self.follows_scores and "mode" not in args:
            mode = "max" if config.higher_is_better(config.evaluation.monitor) else "min"
            if self._scheduler.mode != mode:
                self._build(factory, base, {**args, "mode": mode})
        self._length = self._length_in_steps(args)
        self._is_guessed = config.schedule.per is None
        self.unit = config.schedule.per or ("step" if self._length or "total_steps" in given.values() else "epoch")
        self._last_step = total_steps - 1 if "total_steps" in given.values() else None
        if isinstance(self._scheduler, lr_scheduler.OneCycleLR) and self.unit == "step":  # it raises past its end
            self._last_step = min(self._last_step or self._scheduler.total_steps, self._scheduler.total_steps)
        if self.follows_scores and self.unit == "step":
            raise InputError("This scheduler follows evaluation.monitor, so it steps per epoch.", "schedule.per")

    @property
    def rates(self) -> Rates:
        return rates_of(self._group)

    @property
    def is_found_to_count_steps(self) -> bool:
        return self._is_guessed and self._length is not None

    @property
    def warning(self) -> str | None:
        """Say so if the scheduler's length is far from the run's."""
        if self.unit == "step" and self._length and not isinstance(self._scheduler, lr_scheduler.CyclicLR):
            if abs(self._length - self._total_steps) > max(self._epochs, self._total_steps / 10):
                return (
                    f"{self._name} is given {self._length:,} steps, but a fold takes about {self._total_steps:,}. "
                    "In schedule.args, write total_steps in place of the number."
                )
        elif self._is_guessed and self.unit == "epoch" and getattr(self._scheduler, "T_max", 0) > 2 * self._epochs:
            return (
                f"{self._name} steps once an epoch, but its T_max is {self._scheduler.T_max:,} and the run has "
                f"{self._epochs} epochs. Set schedule.per to step or epoch."
            )
        return None

    def after(self, unit: str, figure: float | None) -> None:
        if self._scheduler.last_epoch == self._last_step:  # a regime may take more steps than the run has
            return
        if unit == self.unit and not (self.follows_scores and figure is None):
            with warnings.catch_warnings(
                action="ignore", category=UserWarning
            ):  # that the dummy optimizer never stepped
                self._scheduler.step(*[figure] * self.follows_scores)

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

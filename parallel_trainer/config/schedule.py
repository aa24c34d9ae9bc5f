"""The config's `schedule` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from parallel_trainer.config.effects import bits
from parallel_trainer.config.sections import Fraction, Named, Part, Section, is_reference
from parallel_trainer.support.text import suggest

# The keys that each schedule needs, and then those that it may have.
SCHEDULES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "fixed": ((), ()),
    "cosine": ((), ()),
    "linear": ((), ()),
    "inv": (("gamma",), ()),
    "step": (("gamma", "step_size"), ()),
    "estep": (("gamma", "step_size"), ()),
    "expep": (("gamma", "step_size"), ()),
    "poly": (("gamma",), ("step_size",)),
    "milestones": (("milestones",), ("gamma",)),
    "fractions": (("fractions",), ("gamma",)),
    "starts": (("starts",), ()),
}
RUN_LENGTHS = ("total_steps", "total_epochs")

_KEYS = ("gamma", "step_size", "milestones", "fractions", "starts", "args", "per")
_SPELT_OUT = re.compile(r"sched(_\d{1,9}x(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?)+")


class Start(Section):
    epoch: int = bits(ge=1, description="The first epoch at this rate.")
    lr: float = bits(gt=0, description="The rate.")


class Schedule(Named):
    name: str = bits(description="A built-in schedule, or a `torch.optim.lr_scheduler` class's path.")
    warmup: Fraction = bits(0.0, description="The fraction of all steps over which the rate first rises.")
    gamma: float | None = bits(None, ge=0, description="γ in the schedule's formula.")  # noqa: RUF001
    step_size: int | None = bits(None, ge=1, description="S in the schedule's formula: steps, or epochs.")
    milestones: list[Annotated[int, Field(ge=1)]] | None = bits(None, description="For `milestones`: epochs.")
    fractions: list[Fraction] | None = bits(None, description="For `fractions`: shares of `train.epochs`.")
    starts: list[Start] | None = bits(None, description="For `starts`: the rate from each epoch on.")
    args: dict[str, Any] | None = bits(
        None, description="For a path. The values `total_steps` and `total_epochs` stand for the run's length."
    )
    per: Literal["epoch", "step"] | None = bits(
        None, description="For a path: when it steps. Default: `step` if its length is in steps, or else `epoch`."
    )

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name in SCHEDULES or is_reference(name) or _SPELT_OUT.fullmatch(name):
            return name
        others = "Or list last epochs and rates, as in sched_20x1e-2_35x1e-3, or give a scheduler's path."
        raise ValueError(f'"{name}" is not a schedule. {suggest(name, SCHEDULES)} {others}')

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        needed, optional = SCHEDULES.get(self.name, ((), ("args", "per") if self.part else ()))
        for key in _KEYS:
            if key in needed and getattr(self, key) in (None, []):
                raise ValueError(f"{self.name} needs {key}. Set schedule.{key}.")
            if key not in needed + optional and getattr(self, key) is not None:
                raise ValueError(f"{key} has no effect on {self.name}. Remove it.")
        epochs = [epoch for epoch, _ in self.rates] + ([self.last_epoch + 1] if self.last_epoch is not None else [])
        if epochs and (epochs[0] != 1 or epochs != sorted(set(epochs)) or not self.rates[0][1]):
            raise ValueError("the epochs must rise, and the first rate must cover epoch 1 and be above 0.")
        return self

    @property
    def part(self) -> Part | None:
        return Part(name=self.name, args=self.args or {}) if is_reference(self.name) else None

    @property
    def rates(self) -> list[tuple[int, float]]:
        """For a schedule that lists its rates: each one's first epoch, and the rate."""
        ends = self._ends
        listed = [(end + 1, lr) for (end, _), (_, lr) in zip([(0, 0.0), *ends], ends, strict=False)]
        return listed or [(start.epoch, start.lr) for start in self.starts or []]

    @property
    def last_epoch(self) -> int | None:
        return self._ends[-1][0] if self._ends else None

    @property
    def uses_total(self) -> bool:
        """Whether the rate at some step depends on `train.epochs`."""
        by_name = self.name in ("cosine", "linear", "fractions") or (self.name == "poly" and not self.step_size)
        return by_name or self.warmup > 0 or any(value in RUN_LENGTHS for value in (self.args or {}).values())

    @property
    def _ends(self) -> list[tuple[int, float]]:
        entries = self.name.split("_")[1:] if _SPELT_OUT.fullmatch(self.name) else []
        return [(int(epoch), float(lr)) for epoch, lr in (entry.split("x") for entry in entries)]

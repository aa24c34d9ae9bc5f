"""The config's sections on how weights are updated, at what rate, and when training backs off or stops."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from parallel_trainer.config import built_in
from parallel_trainer.config.effects import bits
from parallel_trainer.config.keys import flatten, format_value, with_settings
from parallel_trainer.config.sections import Fraction, Named, Part, Section, is_reference
from parallel_trainer.support.text import listing, suggest

_OWN_SETTINGS = list(dict.fromkeys(key for settings in built_in.OPTIMIZERS.values() for key in settings))
_OF_THE_STEP = ("clip_value", "clip_norm", "constraint")


class Regime(Section):
    lr: float = bits(ge=0, description="Takes the place of `optimizer.lr`.")
    momentum: float | None = bits(None, ge=0, description="Default: unchanged.")


class EarlyStopping(Section):
    patience: int = bits(5, ge=1, description="Epochs without a new best before the fold backs off or stops.")
    min_delta: float = bits(0.0, ge=0, description="How much better a new best must be.")
    regimes: list[Regime] = bits([], description="Tried in turn, each from the best epoch, before the fold stops.")
    optimizer: Literal["rolled_back", "kept"] = bits(
        "rolled_back", description="`kept`: a new regime keeps the rejected epoch's optimizer state and step count."
    )


class Optimizer(Named):
    name: str = bits(
        "adamw",
        description=f"One of {listing(f'`{n}`' for n in built_in.OPTIMIZERS)}, or a `torch.optim` class's path.",
    )
    args: dict[str, Any] = bits({}, description="More keyword arguments, for an optimizer named by its path.")
    lr: float | None = bits(None, ge=0, description="The learning rate.")
    weight_decay: float | None = bits(None, ge=0, description="Decoupled for `adamw`, L2 for the other built-ins.")
    momentum: float | None = bits(None, ge=0, description="For `sgd` and `caffe_sgd`.")
    momentum_growth: float = bits(0.0, ge=0, description="After n steps, momentum is m·(1 + n·growth), up to 0.999999.")
    dampening: float | None = bits(None, ge=0, description="For `sgd`.")
    nesterov: bool | None = bits(None, description="For `sgd`.")
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] | None = bits(
        None, description="For `adam` and `adamw`."
    )
    amsgrad: bool | None = bits(None, description="For `adam` and `adamw`.")
    eps: float | None = bits(None, gt=0, description="For `adam`, `adamw` and `adadelta`.")
    rho: float | None = bits(None, ge=0, le=1, description="For `adadelta`.")
    max_iter: int | None = bits(None, ge=1, description="For `lbfgs` and `cg`: iterations on each batch.")
    history_size: int | None = bits(None, ge=1, description="For `lbfgs`.")
    line_search_fn: Literal["strong_wolfe"] | None = bits(None, description="For `lbfgs`.")
    average_from_epoch: int | None = bits(
        None, ge=1, description="Report the running mean of the weights, begun at this epoch's second step."
    )
    decay_until_epoch: int | None = bits(None, ge=0, description="The last epoch with weight decay.")
    caffe_biases: bool = bits(
        False,
        description="Unless `layers` says otherwise, a bias has twice its weight's gradient factor, and no decay.",
    )
    clip_value: float | None = bits(None, gt=0, description="Clamps each element of a batch's gradient.")
    clip_norm: float | None = bits(None, gt=0, description="Caps the gradient's norm, after `clip_value`.")
    constraint: Part | None = bits(None, stack="never", description="`f(model)`, run after each step.")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in built_in.OPTIMIZERS and not is_reference(name):
            advice = f"{suggest(name, built_in.OPTIMIZERS)} Name any other by its path, as in torch.optim:RMSprop."
            raise ValueError(f'"{name}" is not an optimizer. {advice}')
        return name

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.momentum_growth and not (self.momentum or self.args.get("momentum")):
            raise ValueError("momentum_growth needs a momentum above 0, and an optimizer that has one.")
        if self.part is not None:
            return self
        if self.args:
            raise ValueError(f"{self.name} is built in, and takes no args. Write them as keys of optimizer.")
        for owner, settings in built_in.OPTIMIZERS.items():
            for key in settings:
                if getattr(self, key) is not None and key not in built_in.OPTIMIZERS[self.name]:
                    raise ValueError(f"{self.name} has no {key}. Remove it, or set optimizer.name to {owner}.")
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum above 0 and no dampening.")
        return self

    @property
    def part(self) -> Part | None:
        """The class and its arguments, for an optimizer that is named by its path."""
        if self.name in built_in.OPTIMIZERS:
            return None
        return Part(name=self.name, args=self.model_dump(include=set(_OWN_SETTINGS), exclude_none=True) | self.args)

    @property
    def settings(self) -> dict[str, Any]:
        """A built-in optimizer's own settings, with defaults filled in."""
        given = self.model_dump(exclude_none=True)
        return {key: given.get(key, default) for key, default in built_in.OPTIMIZERS.get(self.name, {}).items()}

    @property
    def first_averaged_epoch(self) -> int | None:
        return self.average_from_epoch or (1 if self.name == "asgd" else None)

    @property
    def keys_of_the_rule(self) -> list[str]:
        """The keys that are set, apart from those that go with any optimizer."""
        return list(self.model_dump(exclude=set(_OF_THE_STEP), exclude_defaults=True))


class Phase(Section):
    name: str = bits(pattern=r"^\w+$", description="One word. Its loss is logged as `loss/<name>`.")
    layers: list[str] = bits(min_length=1, description="The layers or parameters that it trains; `*` is a wildcard.")
    loss: Part = bits(description="`f(model, inputs, target)`, which returns what any loss may.")
    optimizer: Optimizer = bits(Optimizer())
    every: int = bits(1, ge=1, description="It runs on every n-th batch, counted from the start of training.")

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        if self.optimizer.first_averaged_epoch:
            raise ValueError("a phase cannot average the whole model's weights. Use train.ema.")
        return self


class Init(Named):
    name: Literal["he", "nin", "gauss", "uniform"] = bits(description="`he`, `nin`, `gauss` or `uniform`.")
    std: float | None = bits(None, ge=0, description="For `gauss`: the weights' standard deviation.")
    bias: float = bits(0.0, description="For `gauss`: the biases' constant.")
    bound: float | None = bits(None, ge=0, description="For `uniform`: all parameters lie within ± this.")

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        for name, key in (("gauss", "std"), ("uniform", "bound")):
            if (self.name == name) != (getattr(self, key) is not None):
                raise ValueError(f"{name} needs {key}, and no other initialiser takes it.")
        if self.bias and self.name != "gauss":
            raise ValueError(f"{self.name} takes no bias. Remove it, or use gauss.")
        return self


class LayerRule(Section):
    name: str | None = bits(None, description="Picks layers or parameters by name; `*` is a wildcard.")
    type: str | None = bits(None, description="Picks layers by class, as in `Conv2d` or `*Norm*`.")
    index: int | None = bits(None, description="Picks one of the layers of that type: 1 is the first, -1 the last.")
    parameters: Literal["weight", "bias"] | None = bits(None, description="Picks weights or biases. Default: both.")
    lr_factor: float | None = bits(None, ge=0, description="Scales the whole step, decay included.")
    gradient_factor: float | None = bits(None, description="Scales the gradient, after clipping and before decay.")
    decay_factor: float | None = bits(None, ge=0, description="Scales `optimizer.weight_decay`.")
    train_from_epoch: int | None = bits(None, ge=1, stack="never", description="Frozen before this epoch.")
    init: Init | None = bits(None, description="An initialiser, applied after `model.init`.")
    optimizer: Optimizer | None = bits(
        None, stack="never", description="Their own. Its rate follows the schedule in proportion."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.index is not None and (self.type is None or self.index == 0):
            raise ValueError("index counts the layers of a type from 1, or from -1 at the end. Set both.")
        effects = ("lr_factor", "gradient_factor", "decay_factor", "train_from_epoch", "init", "optimizer")
        if all(getattr(self, key) is None for key in effects):
            raise ValueError(f"the rule does nothing. Give it one of: {listing(effects)}.")
        given = self.optimizer.model_dump(exclude_defaults=True).keys() if self.optimizer else set()
        if others := sorted(given - {"name", "args", *_OWN_SETTINGS}):
            raise ValueError(f"{others[0]} concerns the whole step. Move it from the rule to the main optimizer.")
        if self.optimizer and self.optimizer.name in ("asgd", *built_in.LINE_SEARCHES):
            raise ValueError(f"{self.optimizer.name} works on all the weights at once. Make it the main optimizer.")
        return self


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

_SCHEDULE_KEYS = ("gamma", "step_size", "milestones", "fractions", "starts", "args", "per")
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
        for key in _SCHEDULE_KEYS:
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


# Ready-made settings for Nesterov SGD that backs off through three regimes:
# lr, its decay, momentum, its growth, and the later regimes' (lr, momentum)
_STRATEGIES = {
    1: (0.01, 1e-7, 0.5, 2e-7, [(5e-3, 0.7), (1e-3, 0.9), (1e-4, 0.999)]),
    2: (0.5, 1e-6, 0.7, 6e-7, [(5e-3, 0.9), (1e-3, 0.95), (1e-4, 0.999)]),
    3: (0.1, 0.0, 0.9, 0.0, [(1e-2, 0.95), (5e-3, 0.995), (1e-3, 0.999)]),
}


def with_strategy(document: Any) -> Any:
    """Return a config with the settings that its `strategy` stands for. Raises ValueError if it sets others."""
    number = document.get("strategy") if isinstance(document, Mapping) else None
    if type(number) is not int or number not in _STRATEGIES:
        return document
    lr, decay, momentum, growth, regimes = _STRATEGIES[number]
    optimizer = {"name": "sgd", "nesterov": True, "lr": lr, "momentum": momentum, "momentum_growth": growth}
    settings = flatten({"optimizer": optimizer, **({"schedule": {"name": "inv", "gamma": decay}} if decay else {})})
    settings["early_stopping.regimes"] = [{"lr": rate, "momentum": later} for rate, later in regimes]
    given = flatten(document)
    for key, value in settings.items():
        own = given.get(key, given.get(key.removesuffix(".name")))
        if own not in (None, {}, value):
            raise ValueError(
                f"strategy {number} sets {key} to {format_value(value)}, but the config has {format_value(own)}. "
                "Remove that key, or remove strategy and list early_stopping.regimes yourself."
            )
    return with_settings(document, settings)

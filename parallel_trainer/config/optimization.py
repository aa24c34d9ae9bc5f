"""The config's sections on how weights are updated, and when training backs off or stops."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from parallel_trainer.config import built_in
from parallel_trainer.config.effects import bits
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

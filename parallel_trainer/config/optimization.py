"""The config's sections on how weights are updated."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from parallel_trainer.config import built_in
from parallel_trainer.config.sections import Fraction, Named, Part, Section
from parallel_trainer.errors import suggest


class EarlyStopping(Section):
    patience: int = Field(5, ge=1, description="Epochs without a new best before the fold stops.")
    min_delta: float = Field(0.0, ge=0, description="How much better a new best must be.")


class Optimizer(Named):
    name: str = Field("adamw", description="`sgd`, `adam`, `adamw` or `adadelta`, with PyTorch's defaults.")
    lr: float | None = Field(None, ge=0, description="The learning rate.")
    weight_decay: float | None = Field(None, ge=0, description="Decoupled for `adamw`, L2 for the others.")
    momentum: float | None = Field(None, ge=0, description="For `sgd`.")
    dampening: float | None = Field(None, ge=0, description="For `sgd`.")
    nesterov: bool | None = Field(None, description="For `sgd`.")
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] | None = Field(
        None, description="For `adam` and `adamw`."
    )
    amsgrad: bool | None = Field(None, description="For `adam` and `adamw`.")
    eps: float | None = Field(None, gt=0, description="For `adam`, `adamw` and `adadelta`.")
    rho: float | None = Field(None, ge=0, le=1, description="For `adadelta`.")
    clip_value: float | None = Field(None, gt=0, description="Clamps each element of a batch's gradient.")
    clip_norm: float | None = Field(None, gt=0, description="Caps the gradient's norm, after `clip_value`.")
    constraint: Part | None = Field(None, description="`f(model)`, run after each step.")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in built_in.OPTIMIZERS:
            raise ValueError(f'"{name}" is not an optimizer. {suggest(name, built_in.OPTIMIZERS)}')
        return name

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        for owner, settings in built_in.OPTIMIZERS.items():
            for key in settings:
                if getattr(self, key) is not None and key not in built_in.OPTIMIZERS[self.name]:
                    raise ValueError(f"{self.name} has no {key}. Remove it, or set optimizer.name to {owner}.")
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum above 0 and no dampening.")
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """This optimizer's own settings, with defaults filled in."""
        given = self.model_dump(exclude_none=True)
        return {key: given.get(key, default) for key, default in built_in.OPTIMIZERS[self.name].items()}


class Schedule(Named):
    name: Literal["fixed", "cosine", "linear"] = Field(
        description="`cosine` and `linear` fall from `optimizer.lr` to 0 over the run, step by step."
    )
    warmup: Fraction = Field(0.0, description="The fraction of all steps over which the rate first rises.")

    @property
    def uses_total(self) -> bool:
        return self.name != "fixed" or self.warmup > 0

"""What each setting affects. A field says so where it is declared, by being made with one of the functions below.

A run's name, resuming, reusing folds and stacking all follow from these declarations, and from no list of keys.
"""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

from parallel_trainer.config.keys import flatten


class Effect(StrEnum):
    BITS = "bits"
    """It can change a fold's weights, outputs or history. A fold is reused only if these are equal."""
    SCORING = "scoring"
    """It changes only what is reported of a trained model. It makes another run, which reuses the folds."""
    LOCATION = "location"
    """It says where values or rows are found, or how they are read. They count by their digests, and it does not."""
    OPERATION = "operation"
    """It changes how a run is carried out, and nothing in its results. It may differ when a run is resumed."""


InStack = Literal["same", "any", "never"]
"""Whether the folds of a stack must agree on a setting, may differ in it, or are kept out of stacks once it is set."""


def bits(default: Any = ..., *, stack: InStack | None = None, **options: Any) -> Any:
    """`options` are those of `pydantic.Field`. A section's `stack` holds for the fields within it that give none."""
    return _field(Effect.BITS, default, stack, options)


def scoring(default: Any = ..., **options: Any) -> Any:
    return _field(Effect.SCORING, default, "any", options)


def location(default: Any = ..., **options: Any) -> Any:
    return _field(Effect.LOCATION, default, "any", options)


def operation(default: Any = ..., *, stack: InStack = "any", **options: Any) -> Any:
    return _field(Effect.OPERATION, default, stack, options)


def _field(effect: Effect, default: Any, stack: InStack | None, options: dict[str, Any]) -> Any:
    return Field(default, json_schema_extra={"effect": effect, "stack": stack}, **options)


class Declaration(NamedTuple):
    effect: Effect = Effect.BITS
    stack: InStack = "same"

    def inside(self, name: str, field: FieldInfo) -> "Declaration":
        """Return the declaration of a field of this section. Only a section of `bits` holds fields of other effects."""
        own: Any = field.json_schema_extra
        if own is None:
            raise TypeError(f"{name} does not say what it affects. Declare it with a function of config/effects.py.")
        return Declaration(own["effect"] if self.effect == Effect.BITS else self.effect, own["stack"] or self.stack)


class Setting(NamedTuple):
    key: str
    value: Any
    effect: Effect
    stack: InStack


def settings_of(section: BaseModel, prefix: str = "", outer: Declaration | None = None) -> Iterator[Setting]:
    """Yield each value that is not its field's default, under its dotted key.

    Defaults are left out so that a later version can add a field without renaming the runs of this one.
    """
    for name, field in type(section).model_fields.items():
        key, value = prefix + name, getattr(section, name)
        if value == field.default:
            continue
        declared = (outer or Declaration()).inside(key, field)
        if isinstance(value, BaseModel):
            # A section of defaults, such as `early_stopping: {}`, still differs from none.
            yield from list(settings_of(value, f"{key}.", declared)) or [Setting(key, {}, *declared)]
        elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
            for index, item in enumerate(value):
                yield from settings_of(item, f"{key}.{index}.", declared)
        else:
            yield from (Setting(*entry, *declared) for entry in flatten(value, key).items())


def with_effect(section: BaseModel, effect: Effect) -> dict[str, Any]:
    return {setting.key: setting.value for setting in settings_of(section) if setting.effect == effect}


def fields_with(section: type[BaseModel], effect: Effect) -> set[str]:
    return {name for name, field in section.model_fields.items() if Declaration().inside(name, field).effect == effect}

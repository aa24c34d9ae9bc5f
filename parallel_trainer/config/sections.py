"""What every section of the config has in common, and how a part is named."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from parallel_trainer.config.effects import bits
from parallel_trainer.support.text import suggest

REFERENCE = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d][\w.]*)")

Fraction = Annotated[float, Field(ge=0, lt=1)]


def is_object(name: str) -> bool:
    """Tell whether a name, such as `<model>`, stands for a Python object handed to the API."""
    return name.startswith("<") and name.endswith(">")


def is_reference(name: str) -> bool:
    """Tell whether a name is `file.py:callable`, `package.module:callable` or an object."""
    return is_object(name) or bool(REFERENCE.fullmatch(name))


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Named(Section):
    """A section that may be written as its name alone."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Part(Named):
    built_in: ClassVar[Mapping[str, str]] = {}

    name: str = bits(description="A built-in name, `file.py:callable` or `package.module:callable`.")
    args: dict[str, Any] = bits({}, description="Keyword arguments.")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name in cls.built_in or is_reference(name):
            return name
        own = "Name your own code as file.py:callable or package.module:callable."
        if cls.built_in and not name.endswith(".py"):
            raise ValueError(f'"{name}" is not built in. {suggest(name, cls.built_in)} {own}')
        raise ValueError(f'"{name}" does not name a callable. {own}')

    @property
    def is_built_in(self) -> bool:
        return self.name in self.built_in
